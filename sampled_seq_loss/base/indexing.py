"""Gathers whose gradients are dense, for intermediate results, and keys for searches."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from sampled_seq_loss.base.gradients import custom_gradient
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Gradient, Size


@custom_gradient
def with_dense_gradient(values: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
    """`values`, with any sparse gradient made dense. TensorFlow would do so with a warning."""

    def backward(upstream: Gradient) -> tf.Tensor:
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
            return tf.scatter_nd(tf.expand_dims(indices, -1), upstream, tf.shape(values))

        return tf.gather(values, indices), backward

    return gather(values)


def row_numbers(ids: tf.Tensor, table: tf.Tensor | tf.Variable) -> tf.Tensor:
    """`ids` in a type that can count the table's numbers, as a GPU's kernels use it for that."""
    return tf.cast(ids, tf.int64) if table.shape.num_elements() > tf.int32.max else ids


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


def flags_at(places: tf.Tensor, flags: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
    """A tensor that is true wherever a true one of `flags` falls. A GPU cannot scatter int32."""
    return tf.scatter_nd(places, tf.cast(flags, tf.float32), tf.cast(shape, places.dtype)) > 0


def count_true(flags: tf.Tensor) -> tf.Tensor:
    """The int64 counts along the last axis, of at most 2**24. A GPU cannot sum int32."""
    return tf.cast(tf.reduce_sum(tf.cast(flags, tf.float32), -1), tf.int64)


def starts_run(ascending: tf.Tensor) -> tf.Tensor:
    """Marks the first of each run of equal values."""
    return tf.not_equal(ascending, tf.concat([ascending[:1] - 1, ascending[:-1]], 0))


def pair_keys(owners: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """One int64 for each pair of int32, in the pairs' order."""
    # Any odd factor above the range of the ids keeps the keys apart, in a hash table too.
    return tf.cast(owners, tf.int64) * (2**32 + 15485863) + tf.cast(ids, tf.int64)
