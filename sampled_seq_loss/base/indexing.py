"""Gathers, searches and duplicate handling that work with and without XLA."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import size_of
from sampled_seq_loss.base.gradients import custom_gradient
from sampled_seq_loss.base.private_apis import in_xla


@custom_gradient
def with_dense_gradient(values: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
    """`values`, with any sparse gradient made dense. TensorFlow would do so with a warning."""

    def backward(upstream: Any) -> tf.Tensor:
        if not isinstance(upstream, tf.IndexedSlices):
            return upstream
        return tf.scatter_nd(tf.cast(upstream.indices, tf.int32)[:, None], upstream.values, shape)

    shape = tf.shape(values)
    return values, backward


def take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather` with a dense gradient, for intermediate results."""

    @custom_gradient
    def gather(values: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            return tf.scatter_nd(indices[..., None], upstream, tf.shape(values))

        return tf.gather(values, indices), backward

    return gather(values)


def after_zeros(rows: tf.Tensor) -> tf.Tensor:
    """`rows` behind one row of zeros, so that a gather counts them from 1 and 0 means none."""
    rest = [size_of(rows, axis) for axis in range(1, rows.shape.rank)]
    return tf.concat([tf.zeros([1, *rest], rows.dtype), rows], 0)


def select(rows: tf.Tensor, indices: tf.Tensor, used: tf.Tensor) -> tf.Tensor:
    """`take` where the `used` indices do not repeat, and the others need no gradient.

    Its gradient gathers, which beats scattering.
    """

    @custom_gradient
    def gather(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            numbers = tf.where(used, tf.range(tf.size(indices)) + 1, 0)
            sources = tf.scatter_nd(indices[:, None], numbers, tf.shape(rows)[:1])
            return tf.gather(after_zeros(upstream), sources)

        return tf.gather(rows, indices), backward

    return gather(rows)


def add_at(values: tf.Tensor, places: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
    """`tf.tensor_scatter_nd_add`, without the copy of `values` that it makes outside XLA."""
    if in_xla():
        return tf.tensor_scatter_nd_add(values, places, updates)
    return tf.raw_ops.ScatterNdNonAliasingAdd(input=values, indices=places, updates=updates)


def allow_shared_reads(table: Any) -> None:
    """Call this after an access to a variable's rows, for the sake of Keras's `Embedding`.

    That layer reads its whole table, which costs nothing while TensorFlow shares the memory. It
    copies instead after any access by rows, until this undoes it; and also during an access that
    meets such a reader, so ours wait for the forward pass.
    """
    is_local = not isinstance(table, tf.distribute.DistributedValues)
    if isinstance(table, tf.Variable) and is_local and hasattr(table, "handle") and not in_xla():
        tf.raw_ops.DisableCopyOnRead(resource=table.handle)


def distinct(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The distinct `ids`, and where each of `ids` stands among them.

    Outside XLA they are in the order of first appearance. Under XLA they ascend, and keep the
    size of `ids`: the spare entries repeat the smallest id, and no position points to them.
    """
    if not in_xla():
        unique, positions = tf.unique(ids)
        return unique, positions
    order = tf.argsort(ids)
    ascending = tf.gather(ids, order)
    ranks = tf.cumsum(tf.cast(starts_run(ascending), tf.int32)) - 1
    unique = tf.math.unsorted_segment_max(ascending, ranks, tf.size(ids))
    return tf.maximum(unique, ascending[:1]), tf.scatter_nd(order[:, None], ranks, tf.shape(ids))


def first_columns(
    ids: tf.Tensor, wanted: tf.Tensor, rows: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Where each of the `[G, S]` int32 `ids` first stands in its row.

    Also where each of `wanted` first stands in the row that `rows` names, or S if nowhere.
    """
    width, size = size_of(ids, 1), tf.size(ids)
    places, divisor = tf.range(size), tf.maximum(width, 1)
    owners = tf.cast(tf.concat([places // divisor, rows], 0), tf.int64)
    # Any odd factor above the range of the ids keeps the keys apart, in a hash table too.
    keys = owners * (2**32 + 15485863) + tf.cast(
        tf.concat([tf.reshape(ids, [-1]), wanted], 0), tf.int64
    )
    kinds = distinct(keys)[1]
    # The minimum of nothing is the largest int32.
    firsts = tf.math.unsorted_segment_min(places % divisor, kinds[:size], tf.size(keys))
    own, others = tf.split(tf.minimum(tf.gather(firsts, kinds), width), [size, tf.size(wanted)])
    return tf.ensure_shape(tf.reshape(own, tf.shape(ids)), ids.shape), others


def without_spares(unique: tf.Tensor, size: int) -> tf.Tensor:
    """The ids from `distinct`, for a scatter into `size` rows. XLA skips those out of range."""
    if not in_xla():
        return unique
    is_spare = tf.equal(unique, unique[:1]) & (tf.range(tf.size(unique)) > 0)
    return tf.where(is_spare, tf.cast(size, unique.dtype), unique)


def starts_run(ascending: tf.Tensor) -> tf.Tensor:
    """Marks the first of each run of equal values."""
    return tf.not_equal(ascending, tf.concat([ascending[:1] - 1, ascending[:-1]], 0))


def count_below(ascending: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """For each of `values`, how many entries of the non-empty vector `ascending` are smaller."""
    if not in_xla():
        counts = tf.searchsorted(ascending, tf.reshape(values, [-1]))
        return tf.reshape(counts, tf.shape(values))
    # XLA turns `tf.searchsorted` into a comparison of every pair, so bisect instead.
    size = size_of(ascending, 0)
    counts = tf.zeros_like(values, tf.int32)
    for bit in reversed(range(size.bit_length() if isinstance(size, int) else 31)):
        further = counts + (1 << bit)
        below = tf.gather(ascending, tf.minimum(further, size) - 1) < values
        counts = tf.where(below & (further <= size), further, counts)
    return counts
