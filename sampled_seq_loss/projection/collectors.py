"""Collects what a walk computes for each class, a block at a time, into one tensor."""

from typing import TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.projection.blocks import Block, Walk

Collected: TypeAlias = tf.Tensor | tf.TensorArray


class Collector:
    """Keeps the blocks in a list. Writing into a tensor would copy all of it."""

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


class Accumulator(Collector):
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


def collector_for(runtime: Runtime) -> Collector:
    """The fastest one there."""
    return _InPlace() if runtime.compiled else Collector()
