"""Reads and writes the part of a variable that a gradient covers."""

import tensorflow as tf

from sampled_seq_loss.base.runtime import current_runtime


class Whole:
    """All of a variable, for a dense gradient."""

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return variable.value()

    def write(self, variable: tf.Variable, values: tf.Tensor) -> None:
        variable.assign(values)

    def subtract(self, variable: tf.Variable, values: tf.Tensor) -> None:
        variable.assign_sub(values)

    replace = write


class Rows:
    """The rows of a sparse gradient that `merge_rows` has merged."""

    def __init__(self, gradient: tf.IndexedSlices, num_rows: int) -> None:
        with tf.control_dependencies([gradient.values]):  # See `Runtime.allow_shared_reads`.
            self._ids = tf.identity(gradient.indices)
        self._runtime = current_runtime()
        self._written = self._runtime.without_spares(self._ids, num_rows)

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return variable.sparse_read(self._ids)

    def write(self, variable: tf.Variable, values: tf.Tensor) -> None:
        variable.scatter_update(tf.IndexedSlices(values, self._written))

    def subtract(self, variable: tf.Variable, values: tf.Tensor) -> None:
        variable.scatter_sub(tf.IndexedSlices(values, self._written))
        self._runtime.allow_shared_reads(variable)

    def replace(self, variable: tf.Variable, values: tf.Tensor) -> None:
        """`write` for a variable of the model."""
        self.write(variable, values)
        self._runtime.allow_shared_reads(variable)
