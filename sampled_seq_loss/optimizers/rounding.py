"""Rounding to half precision that keeps small updates on average."""

import tensorflow as tf

from sampled_seq_loss.base.seeds import uniform

# For each type: the gap between its numbers from 1 to 2, and the power of two below which gaps
# stop shrinking. bfloat16's are cut off earlier, where float32 would flush them to zero.
HALF_TYPES = {tf.float16: (2.0**-10, 2.0**-14), tf.bfloat16: (2.0**-7, 2.0**-100)}
_EXPONENT_BITS = 0x7F800000


def round_stochastically(values: tf.Tensor, dtype: tf.DType, seed: tf.Tensor) -> tf.Tensor:
    """float32 `values` as one of their two neighbours in `dtype`, so that the mean is unchanged."""
    # Not by casting there and back, which XLA may leave out.
    relative_gap, least = HALF_TYPES[dtype]
    powers = tf.bitwise.bitwise_and(tf.bitcast(values, tf.int32), _EXPONENT_BITS)
    gaps = tf.maximum(tf.bitcast(powers, tf.float32), least) * relative_gap
    steps = values / gaps
    below = tf.floor(steps)
    goes_up = tf.cast(uniform(tf.shape(values), seed), tf.float32) < steps - below
    return tf.cast((below + tf.cast(goes_up, tf.float32)) * gaps, dtype)
