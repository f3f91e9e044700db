"""Keras's three kinds of gradient clipping, keeping sparse gradients sparse."""

import tensorflow as tf

from sampled_seq_loss.base.merging import map_values, values_of
from sampled_seq_loss.base.types import Gradient


def clip(
    gradients: list[Gradient], norm: float | None, global_norm: float | None, value: float | None
) -> list[Gradient]:
    """Clips by whichever limit is set. A sparse gradient must have each row once."""
    if norm:
        return [_within_norm([gradient], norm)[0] for gradient in gradients]
    if global_norm:
        return _within_norm(gradients, global_norm)
    if value:
        return map_values(lambda x: tf.clip_by_value(x, -value, value), gradients)
    return gradients


def _within_norm(gradients: list[Gradient], limit: float) -> list[Gradient]:
    # TensorFlow's own functions want one type for all, and pass over each gradient twice more.
    halves = [
        tf.cast(x, tf.float64) for x in map_values(tf.nn.l2_loss, [*map(values_of, gradients)])
    ]
    norm = tf.sqrt(2 * tf.add_n(halves))
    # An infinite norm gives NaN, as in Keras, and not a plausible gradient of zero.
    scale = limit / tf.maximum(norm, limit) + (norm - norm)
    return map_values(lambda x: x * tf.cast(scale, x.dtype), gradients)
