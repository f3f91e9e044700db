"""Collects what a walk computes for each class, a block at a time, into one tensor."""

import math
from typing import TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import size_of, sizes_of
from sampled_seq_loss.projection.blocks import Block, Walk

Collected: TypeAlias = tf.Tensor | tf.TensorArray

# Summing in place costs up to a tenth of the time, which pays only from this many numbers on.
SUMMED_FROM = 2**25


class Collector:
    """Keeps the blocks in a list. Eagerly, writing into a tensor would copy all of it."""

    def blank(self, like: tf.Tensor, walk: Walk) -> Collected:
        """Room for a `[C, ...]` result of the same type."""
        shape = [None, *like.shape[1:]]
        return tf.TensorArray(
            like.dtype, walk.count, clear_after_read=False, infer_shape=False, element_shape=shape
        )

    def write(self, collected: Collected, block: Block, values: tf.Tensor) -> Collected:
        """Stores a block's `[width, ...]` values."""
        return collected.write(block.index, tf.cast(values[block.repeats :], collected.dtype))

    def whole(self, collected: Collected, like: tf.Tensor) -> tf.Tensor:
        """The result, after the last block."""
        return tf.ensure_shape(collected.concat(), like.shape)


class _Accumulator(Collector):
    """Adds the blocks to those that an earlier walk stored, if there was one."""

    def __init__(self, has_earlier: tf.Tensor) -> None:
        self._has_earlier = has_earlier

    def blank(self, like: tf.Tensor, walk: Walk) -> Collected:
        """Half precision would lose the sums."""
        return super().blank(tf.cast(like[:0], walk.scorer.dtype), walk)

    def write(self, collected: Collected, block: Block, values: tf.Tensor) -> Collected:
        new = values[block.repeats :]
        total = tf.cond(self._has_earlier, lambda: new + collected.read(block.index), lambda: new)
        return collected.write(block.index, total)


class _InPlace(Collector):
    """XLA can write into a tensor."""

    def blank(self, like: tf.Tensor, walk: Walk) -> Collected:
        return tf.zeros_like(like)

    def write(self, collected: Collected, block: Block, values: tf.Tensor) -> Collected:
        # XLA skips the places past the end.
        places = tf.where(block.is_repeat, tf.cast(size_of(collected, 0), tf.int64), block.columns)
        return tf.tensor_scatter_nd_update(
            collected, places[:, None], tf.cast(values, collected.dtype)
        )

    def whole(self, collected: Collected, like: tf.Tensor) -> tf.Tensor:
        return collected


class _Summed(Collector):
    """A graph adds into a tensor that nothing else holds, and so needs no second copy of it."""

    def __init__(self, runtime: Runtime, dtype: tf.DType | None) -> None:
        self._runtime, self._dtype = runtime, dtype

    def blank(self, like: tf.Tensor, walk: Walk) -> Collected:
        # Grappler would keep plain zeros as a constant, which the first block would have to copy.
        never = tf.reduce_any(walk.queries[:1] > math.inf)
        return tf.fill(sizes_of(like), tf.cast(never, self._dtype or like.dtype))

    def write(self, collected: Collected, block: Block, values: tf.Tensor) -> Collected:
        new = tf.cast(values[block.repeats :], collected.dtype)
        return self._runtime.add_at(collected, block.columns[block.repeats :, None], new)

    def whole(self, collected: Collected, like: tf.Tensor) -> tf.Tensor:
        return collected


def collector_for(runtime: Runtime) -> Collector:
    """The best one there."""
    if runtime.compiled:
        return _InPlace()
    return (
        Collector()
        if tf.executing_eagerly() or runtime.prefers_large_ops
        else _Summed(runtime, None)
    )


def accumulator_for(
    runtime: Runtime, has_earlier: tf.Tensor, rows: tf.Tensor, dtype: tf.DType
) -> Collector:
    """For several walks over `rows` on the CPU, whose results are summed in `dtype`."""
    is_small = (rows.shape.num_elements() or math.inf) < SUMMED_FROM and rows.dtype == dtype
    if is_small or tf.executing_eagerly():
        return _Accumulator(has_earlier)
    return _Summed(runtime, dtype)
