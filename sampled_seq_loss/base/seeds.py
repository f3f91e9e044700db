"""Random numbers that are the same with and without XLA."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_integer
from sampled_seq_loss.base.replicas import count_replicas, replica_id
from sampled_seq_loss.base.types import SeedLike, Size, TensorLike

# Odd and large, so that replicas with neighbouring seeds do not meet.
_REPLICA_STRIDE = 0x9E3779B97F4A7C15 - 2**64


def next_seed(seed: SeedLike | None) -> tf.Tensor:
    """The `[2]` int64 seed of this call on this replica."""
    if seed is None or is_integer(seed):
        op_seed = None if seed is None else int(seed)
        pair = tf.random.uniform([2], 0, tf.int64.max, tf.int64, seed=op_seed)
    elif isinstance(seed, keras.random.SeedGenerator):
        pair = seed.next()
    else:
        pair = as_tensor("seed", seed)
        if not pair.dtype.is_integer or not pair.shape.is_compatible_with([2]):
            raise TypeError(
                "`seed` must be None, an int, a keras.random.SeedGenerator or a [2] integer "
                f"tensor. Received: {pair.dtype.name} of shape {pair.shape}."
            )
    pair = tf.cast(pair, tf.int64)
    return (
        pair + tf.cast(replica_id(), tf.int64) * _REPLICA_STRIDE if count_replicas() > 1 else pair
    )


def other_seed(seed: TensorLike, number: Size = 1) -> tf.Tensor:
    """For each `number` above 0, a seed independent of `seed` and of any replica's."""
    stride = tf.constant([_REPLICA_STRIDE, 0], tf.int64)
    return tf.cast(seed, tf.int64) + tf.cast(number, tf.int64) * stride


def uniform(shape: Sequence[Size] | tf.Tensor, seed: TensorLike) -> tf.Tensor:
    """Float64 numbers strictly between 0 and 1."""
    # Philox gives the same bits under XLA, but XLA makes other floats from them.
    key, counter = (tf.bitcast(x, tf.uint64) for x in tf.split(tf.cast(seed, tf.int64), 2))
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape,
        key=key,
        # The low word counts the numbers drawn, so the seed takes the high one.
        counter=tf.concat([tf.zeros([1], tf.uint64), counter], 0),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.uint32,
    )
    return (tf.cast(bits, tf.float64) + 0.5) / 2**32
