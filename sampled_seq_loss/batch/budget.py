"""`max_tokens`: which positions XLA packs, and what happens to a batch with too many tokens."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import refuse, require_positive_int

# The key under which a compiled Keras step logs its number of tokens past the budget.
SURPLUS = "surplus_tokens"
_RULE = "A batch must have at most `max_tokens`={} real tokens."


def check_max_tokens(max_tokens: Any) -> None:
    """Requires None, or an int that TensorFlow's sizes can hold."""
    if max_tokens is None:
        return
    require_positive_int("max_tokens", max_tokens)
    if max_tokens > tf.int32.max:
        raise ValueError(f"`max_tokens` must be at most {tf.int32.max}. Received: {max_tokens}.")


def refuse_surplus(real: tf.Tensor, max_tokens: int) -> tf.Tensor:
    """Refuses the real tokens of `[B, T]` that come after the first `max_tokens`."""
    ones = tf.cast(real, tf.int32)
    numbers = tf.reshape(tf.cumsum(tf.reshape(ones, [-1])), tf.shape(real))
    return refuse(
        real & (numbers > int(max_tokens)),
        _RULE.format(max_tokens) + " Received: {count}, too many from row {row}, step {step} on.",
        count=tf.reduce_sum(ones),
    )


def static_places(real: tf.Tensor, max_tokens: int | None) -> tf.Tensor:
    """`[N, 2]` ascending places in `[B, T]`: the real ones, and the first padding up to N."""
    positions, num_steps = tf.range(tf.size(real)), tf.shape(real)[1]
    if max_tokens is not None:
        size = tf.minimum(int(max_tokens), tf.size(real))
        is_real = tf.reshape(tf.cast(real, tf.int32), [-1])
        reals = tf.cumsum(is_real)
        fillers, room = positions + 1 - reals, size - tf.reduce_sum(is_real)
        numbers = tf.where((is_real > 0) | (fillers <= room), reals + tf.minimum(fillers, room), 0)
        positions = tf.scatter_nd(numbers[:, None], positions, [size + 1])[1:]
    return tf.stack([positions // num_steps, positions % num_steps], 1)


class RaiseOnSurplus:
    """Wraps a Keras step function. XLA cannot raise an error, so this does once it has returned."""

    def __init__(self, function: Callable[..., dict[str, Any]], max_tokens: int) -> None:
        self.function, self.max_tokens = function, max_tokens

    def __call__(self, *args: Any) -> dict[str, Any]:
        logs = dict(self.function(*args))
        if surplus := int(logs.pop(SURPLUS, 0)):
            message = f"{_RULE.format(self.max_tokens)} Received: {self.max_tokens + surplus}."
            raise tf.errors.InvalidArgumentError(None, None, message)
        return logs
