"""The two ways in which the library runs, and the ops that differ between them.

In plain TensorFlow a size may depend on the data. Under XLA every size is static. The code that
reads a call's arguments asks `current_runtime()` and hands the answer down. That also keeps a
gradient right when a tape traces it later, outside the compiled function.
"""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from sampled_seq_loss.base.devices import on_cpu
from sampled_seq_loss.base.gradients import WithBackward, custom_gradient, opaque_gradient
from sampled_seq_loss.base.indexing import starts_run
from sampled_seq_loss.base.private_apis import in_xla, wants_determinism
from sampled_seq_loss.base.tensors import size_of


class Runtime:
    """Plain TensorFlow, eager or traced."""

    compiled = False
    multiplies_halves = False  # Whether half-precision matrices can give a float32 product.

    @property
    def prefers_large_ops(self) -> bool:
        """Whether few large ops of known sizes beat many that fit a cache or skip some work."""
        return not on_cpu()

    @property
    def scatters_on_host(self) -> bool:
        """Whether a scatter copies its whole target to the host and back."""
        return wants_determinism() and not on_cpu()

    def on_host(self) -> contextlib.AbstractContextManager[object]:
        """A scope for work on ids and flags. No tensor of hidden states or rows may be used in it.

        On a GPU each small op costs a launch, and each size that depends on the data a wait.
        """
        return tf.device("/device:CPU:0")

    def with_gradient(self, function: Callable[..., WithBackward]) -> Callable[..., tf.Tensor]:
        """`custom_gradient` for a function that may hold a loop."""
        return custom_gradient(function)

    def distinct(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The distinct `ids` in the order of first appearance, and where each id is among them."""
        unique, positions = tf.unique(ids)
        return unique, positions

    def without_spares(self, unique: tf.Tensor, size: int) -> tf.Tensor:
        """The ids from `distinct`, for a scatter into `size` rows."""
        return unique

    def count_below(self, ascending: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """For each of `values`, how many entries of the non-empty `ascending` are smaller."""
        counts = tf.searchsorted(ascending, tf.reshape(values, [-1]))
        return tf.reshape(counts, tf.shape(values))

    def add_at(self, values: tf.Tensor, places: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
        """`tf.tensor_scatter_nd_add`, without its copy of `values`."""
        return tf.raw_ops.ScatterNdNonAliasingAdd(input=values, indices=places, updates=updates)

    def column_sums(self, matrix: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
        """The rows' weighted sum. `tf.reduce_sum` on the CPU takes twice this product's time."""
        weights = tf.ones(tf.shape(matrix)[:1], matrix.dtype) if weights is None else weights
        return tf.matmul(weights[None], matrix)[0]

    def allow_shared_reads(self, table: tf.Variable | tf.Tensor) -> None:
        """Call this after an access to a variable's rows, for the sake of Keras's `Embedding`.

        That layer reads its whole table, which costs nothing while TensorFlow shares the memory.
        It copies instead after any access by rows, until this undoes it; and also during an access
        that meets such a reader, so ours wait for the forward pass.
        """
        is_local = not isinstance(table, tf.distribute.DistributedValues)
        if isinstance(table, tf.Variable) and is_local and hasattr(table, "handle"):
            tf.raw_ops.DisableCopyOnRead(resource=table.handle)


class _Xla(Runtime):
    """Inside a function that XLA compiles."""

    compiled = multiplies_halves = prefers_large_ops = True
    scatters_on_host = False

    def on_host(self) -> contextlib.AbstractContextManager[object]:
        """A compiled program has one device."""
        return contextlib.nullcontext()

    def with_gradient(self, function: Callable[..., WithBackward]) -> Callable[..., tf.Tensor]:
        """XLA cannot hand a loop's history to a tape outside the compiled function."""
        return opaque_gradient(function)

    def distinct(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """They ascend, and keep the size of `ids`.

        The spare entries repeat the smallest id, and no position points to them.
        """
        order = tf.argsort(ids)
        ascending = tf.gather(ids, order)
        ranks = tf.cumsum(tf.cast(starts_run(ascending), tf.int32)) - 1
        unique = tf.math.unsorted_segment_max(ascending, ranks, tf.size(ids))
        positions = tf.scatter_nd(order[:, None], ranks, tf.shape(ids))
        return tf.maximum(unique, ascending[:1]), positions

    def without_spares(self, unique: tf.Tensor, size: int) -> tf.Tensor:
        """XLA skips the ids that are out of range."""
        is_spare = tf.equal(unique, unique[:1]) & (tf.range(tf.size(unique)) > 0)
        return tf.where(is_spare, tf.cast(size, unique.dtype), unique)

    def count_below(self, ascending: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """XLA turns `tf.searchsorted` into a comparison of every pair, so this bisects."""
        size = size_of(ascending, 0)

        def halve(stride: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            further = counts + stride
            below = tf.gather(ascending, tf.minimum(further, size) - 1) < values
            found = tf.where(below & (further <= size), further, counts)
            return stride // 2, tf.ensure_shape(found, counts.shape)

        # A loop, since the time to compile the steps one after another grows far faster than they.
        bits = size.bit_length() if isinstance(size, int) else 31
        start = tf.constant(1 << max(bits - 1, 0)), tf.zeros_like(values, tf.int32)
        return tf.while_loop(lambda stride, _: stride > 0, halve, start)[1]

    def add_at(self, values: tf.Tensor, places: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(values, places, updates)

    def column_sums(self, matrix: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
        return tf.reduce_sum(matrix if weights is None else matrix * weights[:, None], 0)

    def allow_shared_reads(self, table: tf.Variable | tf.Tensor) -> None:
        """XLA manages the memory itself."""


def current_runtime() -> Runtime:
    """The runtime of the code that is running, or being traced."""
    return _Xla() if in_xla() else Runtime()
