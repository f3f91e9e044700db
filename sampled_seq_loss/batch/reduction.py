"""From per-token losses to the result that the caller asked for."""

from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import as_scalar, one_of, poison, refuse
from sampled_seq_loss.batch.packing import Tokens

_MEANS = ("mean", "mean_nonzero", "mean_over_sequences")
_REDUCTIONS = (*_MEANS, "sum", "per_sequence", "none")
# As a `reduction`, for the library's own callers: the result is `(losses, tokens)`.
UNREDUCED: Any = object()


def reduce(losses: tf.Tensor, tokens: Tokens, reduction: str, normalizer: Any) -> Any:
    """Weights the `[N]` losses and reduces them."""
    if reduction is UNREDUCED:
        return losses, tokens
    one_of("reduction", reduction, _REDUCTIONS)
    if normalizer is not None and reduction not in _MEANS:
        raise ValueError(
            f"`normalizer` replaces a mean's denominator, so `reduction` must be one of "
            f"{list(_MEANS)}. Received: {reduction!r}."
        )
    if reduction == "none":
        return tokens.like_input(tokens.unpack(losses))
    total = tf.reduce_sum(tokens.unpack(losses), 1 if reduction == "per_sequence" else None)
    if reduction not in _MEANS:
        return total
    return total / _denominator(tokens, reduction, normalizer)


def legacy_mean(
    losses: tf.Tensor, tokens: Tokens, shares: tf.Tensor, axis: int | None = None
) -> tf.Tensor:
    """The weighted sum along `axis` over that of the `[B, T]` `shares`, or 0 if that is 0."""
    denominator = tf.reduce_sum(tf.cast(shares, losses.dtype), axis)
    return tf.reduce_sum(tokens.unpack(losses), axis) * tf.math.reciprocal_no_nan(denominator)


def _denominator(tokens: Tokens, reduction: str, normalizer: Any) -> tf.Tensor:
    """A positive number: 1 for a batch of nothing but padding, whose total is 0."""
    dtype = tokens.weights.dtype
    count = tf.cast(tf.math.count_nonzero(tokens.weights), dtype)
    if normalizer is not None:
        value = as_scalar("normalizer", normalizer, dtype)
        message = "`normalizer` must be positive and finite. Received: {value}."
    elif reduction == "mean":
        value = tf.reduce_sum(tokens.weights)
        message = (
            'With reduction="mean", `weights` must have a positive sum. Received: a sum of '
            '{value}. For weights of both signs use "mean_nonzero".'
        )
    else:
        value = count if reduction == "mean_nonzero" else tf.cast(tokens.batch_size, dtype)
        return tf.maximum(value, 1)
    usable = (value > 0) & tf.math.is_finite(value)
    bad = refuse(~usable & (count > 0), message, value=value)
    return poison(tf.where(usable, value, 1), bad)
