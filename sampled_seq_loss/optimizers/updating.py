"""Reads and writes the part of a variable that a gradient covers."""

import tensorflow as tf

from sampled_seq_loss.base.indexing import row_numbers
from sampled_seq_loss.base.runtime import current_runtime


class Whole:
    """All of a variable, for a dense gradient.

    A model has hundreds of those, and a variable's own methods trace an extra op or two each.
    """

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)

    def write(self, variable: tf.Variable, values: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=values)

    def subtract(self, variable: tf.Variable, values: tf.Tensor) -> None:
        tf.raw_ops.AssignSubVariableOp(resource=variable.handle, value=values)

    replace = write


class Rows:
    """The rows of a sparse gradient that `merge_rows` has merged."""

    def __init__(self, gradient: tf.IndexedSlices, variable: tf.Variable) -> None:
        with tf.control_dependencies([gradient.values]):  # See `Runtime.allow_shared_reads`.
            self._ids = tf.identity(row_numbers(gradient.indices, variable))
        self._runtime = current_runtime()
        self._written = self._runtime.without_spares(self._ids, variable.shape[0])

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return variable.sparse_read(self._ids)

    def write(self, variable: tf.Variable, values: tf.Tensor) -> None:
        """`values` must follow from a `read` of the variable."""
        if not self._runtime.scatters_on_host:
            variable.scatter_update(tf.IndexedSlices(values, self._written))
            return
        # That read has given the variable memory of its own, which no other tensor sees change.
        with tf.control_dependencies([values]):
            self._runtime.allow_shared_reads(variable)
            ids = tf.cast(self._ids, tf.int32)
            variable.assign(tf.raw_ops.InplaceUpdate(x=Whole().read(variable), i=ids, v=values))

    def subtract(self, variable: tf.Variable, values: tf.Tensor) -> None:
        if self._runtime.scatters_on_host:
            self.write(variable, self.read(variable) - values)
        else:
            variable.scatter_sub(tf.IndexedSlices(values, self._written))
        self._runtime.allow_shared_reads(variable)

    def replace(self, variable: tf.Variable, values: tf.Tensor) -> None:
        """`write` for a variable of the model."""
        self.write(variable, values)
        self._runtime.allow_shared_reads(variable)
