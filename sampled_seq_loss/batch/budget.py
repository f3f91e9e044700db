"""`max_tokens`: which positions are packed, and what happens to a batch with too many tokens."""

import tensorflow as tf

from sampled_seq_loss.base.checks import require_positive_int
from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.types import Flag, Size


def check_max_tokens(max_tokens: int | None) -> None:
    """Requires None, or an int that TensorFlow's sizes can hold."""
    if max_tokens is None:
        return
    require_positive_int("max_tokens", max_tokens)
    if max_tokens > tf.int32.max:
        raise ValueError(f"`max_tokens` must be at most {tf.int32.max}. Received: {max_tokens}.")


def within_budget(real: tf.Tensor, max_tokens: int | None) -> tuple[tf.Tensor, Flag]:
    """The first `max_tokens` real tokens of `[B, T]`, and the later ones, which fail."""
    if max_tokens is None:
        return real, False
    ones = tf.cast(real, tf.int32)
    numbers = tf.reshape(tf.cumsum(tf.reshape(ones, [-1])), tf.shape(real))
    too_many = fail_if(
        real & (numbers > int(max_tokens)),
        f"A batch must have at most `max_tokens`={max_tokens} real tokens. "
        "Received: {count}, too many from row {row}, step {step} on.",
        count=tf.reduce_sum(ones),
    )
    return real & ~too_many, too_many


def choose_places(
    real: tf.Tensor, num_steps: Size, max_tokens: int | None, runtime: Runtime
) -> tf.Tensor:
    """`[N, 2]` ascending places in `[B, T]`: the real ones, all in the first `num_steps` steps.

    Under XLA N is static, so the first places of padding fill them up.
    """
    if not runtime.compiled:
        return tf.cast(tf.where(real), tf.int32)
    real = real[:, :num_steps]
    positions, width = tf.range(tf.size(real)), tf.shape(real)[1]
    if max_tokens is not None:
        size = tf.minimum(int(max_tokens), tf.size(real))
        is_real = tf.reshape(tf.cast(real, tf.int32), [-1])
        reals = tf.cumsum(is_real)
        fillers, room = positions + 1 - reals, size - tf.reduce_sum(is_real)
        numbers = tf.where((is_real > 0) | (fillers <= room), reals + tf.minimum(fillers, room), 0)
        positions = tf.scatter_nd(numbers[:, None], positions, [size + 1])[1:]
    return tf.stack([positions // width, positions % width], 1)
