"""From per-token losses to the result that the caller asked for."""

import dataclasses
from typing import get_args

import tensorflow as tf

from sampled_seq_loss.base.checks import as_scalar, one_of
from sampled_seq_loss.base.guards import any_fault, fail_if, nan_where
from sampled_seq_loss.base.names import LOSS_NAMES, ArgumentNames
from sampled_seq_loss.base.types import DenseOrRagged, Reduction, ScalarLike
from sampled_seq_loss.batch.tokens import Tokens

_MEANS = ("mean", "mean_nonzero", "mean_over_sequences")


@dataclasses.dataclass(frozen=True)
class Unreduced:
    """A `reduction` for the library's own callers of a public loss: it returns `(losses, tokens)`.

    It travels as a public argument so that a user's override of `SampledSoftmax.loss` passes it on.
    """

    names: ArgumentNames  # Those that the user of that caller knows.
    summed: bool = False  # A promise that the losses get no use but in their weighted sum or mean.


def names_for(reduction: Reduction | Unreduced) -> ArgumentNames:
    """The argument names for the errors of a call with this `reduction`."""
    return reduction.names if isinstance(reduction, Unreduced) else LOSS_NAMES


def is_sum(reduction: Reduction | Unreduced) -> bool:
    """Whether the result is a multiple of the weighted sum of all losses."""
    return reduction.summed if isinstance(reduction, Unreduced) else reduction in ("sum", *_MEANS)


def reduce(
    losses: tf.Tensor,
    tokens: Tokens,
    reduction: Reduction | Unreduced,
    normalizer: ScalarLike | None = None,
) -> DenseOrRagged:
    """Weights the `[N]` losses and reduces them."""
    if isinstance(reduction, Unreduced):
        return losses, tokens
    one_of("reduction", reduction, get_args(Reduction))
    if normalizer is not None and reduction not in _MEANS:
        raise ValueError(
            f"`normalizer` replaces a mean's denominator, so `reduction` must be one of "
            f"{list(_MEANS)}. Received: {reduction!r}."
        )
    if reduction == "none":
        return tokens.like_input(tokens.unpack(losses))
    if reduction == "per_sequence":
        return tf.reduce_sum(tokens.unpack(losses), 1)
    total = tokens.weighted_sum(losses)
    if reduction not in _MEANS:
        return total
    with tokens.runtime.on_host():
        denominator = _denominator(tokens, reduction, normalizer)
    return total / denominator


def legacy_mean(
    losses: tf.Tensor, tokens: Tokens, shares: tf.Tensor, axis: int | None = None
) -> tf.Tensor:
    """The weighted sum along `axis` over that of the `[B, T]` `shares`, or 0 if that is 0."""
    denominator = tf.reduce_sum(tf.cast(shares, losses.dtype), axis)
    return tf.reduce_sum(tokens.unpack(losses), axis) * tf.math.reciprocal_no_nan(denominator)


def _denominator(tokens: Tokens, reduction: Reduction, normalizer: ScalarLike | None) -> tf.Tensor:
    """A positive number: 1 for a batch of nothing but padding, whose total is 0."""
    dtype, names = tokens.weights.dtype, tokens.source.names
    if normalizer is not None:
        value = as_scalar("normalizer", normalizer, dtype)
        message = "`normalizer` must be positive and finite. Received: {value}."
    elif reduction == "mean":
        value = tf.reduce_sum(tokens.weights)
        message = (
            f'With reduction="mean", {names.weights} must have a positive sum. Received: a sum of '
            f"{{value}}.{names.signed_weights_advice}"
        )
    else:
        nonzero = reduction == "mean_nonzero"
        count = tf.math.count_nonzero(tokens.weights) if nonzero else tokens.batch_size
        return tf.maximum(tf.cast(count, dtype), 1)
    usable = (value > 0) & tf.math.is_finite(value)
    bad = fail_if(~usable & tf.reduce_any(tf.not_equal(tokens.weights, 0)), message, value=value)
    return nan_where(tf.where(usable, value, 1), any_fault(bad))
