"""The exact loss, by the cheapest of three ways to the gradients that a tape is likely to want.

Forward takes one product of the queries and the table. The plain way back computes the logits
again, for four in all. `mean_keys` needs two for a frozen table, and `kept_terms` three for all
gradients. The choice affects only the cost: each way gives every gradient that is asked for.
"""

from collections.abc import Sequence

import tensorflow as tf

from sampled_seq_loss.base.types import Flag
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection import kept_terms
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.mean_keys import forward_with_mean_keys
from sampled_seq_loss.projection.softmax import (
    Backward,
    Gradients,
    Needs,
    Softmax,
    no_rider,
    with_gradients,
)
from sampled_seq_loss.projection.spans import Span, on_each
from sampled_seq_loss.projection.targets import Penalties, Sums, Targets

_NO_PENALTIES = Penalties()


def exact_losses(
    tokens: Tokens,
    projection: Projection,
    penalties: Penalties = _NO_PENALTIES,
    *,
    summed: bool = False,
    wanted: Flag = True,
    targets: Targets | None = None,
) -> tf.Tensor:
    """The `[N]` cross-entropies over the whole vocabulary, with their penalties.

    `summed` promises that only their sum with the tokens' weights is differentiated. If the scalar
    `wanted` is false, no block is computed and the result means nothing. `targets` replace the
    tokens' labels.
    """
    queries, spans = projection.scorer.queries(tokens.hidden), projection.spans()
    recorded, constant = Needs.recorded(queries, spans), [x.without_gradient() for x in spans]
    # A tape records a Keras variable even if it is frozen.
    trains_rows = recorded.rows and getattr(projection.given.embeddings, "trainable", True)
    needs, targets = recorded.or_later(), targets or Targets.of(tokens, projection, penalties)
    softmax = Softmax(tf.stop_gradient(queries), targets, projection, wanted)
    softmax = softmax.for_training(constant) if any(recorded) else softmax
    if trains_rows and summed and kept_terms.keeping_pays(projection):
        weights = tf.stop_gradient(tokens.pick(tokens.weights))
        losses, backward = _with_kept_terms(softmax, constant[0], weights)
    elif recorded.queries and not trains_rows and not penalties.smoothing:
        losses, backward = _with_mean_keys(softmax, constant, needs)
    else:
        losses, backward = _plainly(softmax, constant, needs)
    return with_gradients(losses, queries, spans, backward)


def _plainly(softmax: Softmax, spans: Sequence[Span], needs: Needs) -> tuple[tf.Tensor, Backward]:
    sums = Sums.merged(on_each(spans, lambda x: softmax.forward(softmax.walk(x), no_rider, ())[0]))

    def backward(_: int, span: Span, d_losses: tf.Tensor) -> Gradients:
        return softmax.backward(softmax.walk(span), sums.total.result(), d_losses, needs)

    return softmax.targets.losses(sums), backward


def _with_mean_keys(
    softmax: Softmax, spans: Sequence[Span], needs: Needs
) -> tuple[tf.Tensor, Backward]:
    parts = on_each(spans, lambda span: forward_with_mean_keys(softmax, span))
    sums, of_table = Sums.merged([sums for sums, _ in parts]), needs._replace(queries=False)

    def backward(number: int, span: Span, d_losses: tf.Tensor) -> Gradients:
        log_total = sums.total.result()
        gradients = softmax.backward(softmax.walk(span), log_total, d_losses, of_table)
        return gradients._replace(queries=parts[number][1](log_total, d_losses))

    return softmax.targets.losses(sums), backward


def _with_kept_terms(
    softmax: Softmax, span: Span, weights: tf.Tensor
) -> tuple[tf.Tensor, Backward]:
    """The gradient of the losses is a multiple of `weights`, and only that factor comes later."""
    weights = tf.math.divide_no_nan(weights, tf.reduce_max(tf.abs(weights)))  # No sum overflows.
    losses, ready = kept_terms.forward_and_backward(softmax, span, weights)

    def backward(_: int, span: Span, d_losses: tf.Tensor) -> Gradients:
        factor = tf.reduce_sum(d_losses * weights) / tf.maximum(tf.reduce_sum(weights**2), 1)
        scaled = (factor * gradient for gradient in ready)
        return Gradients(*map(tf.cast, scaled, (d_losses.dtype, span.rows.dtype, d_losses.dtype)))

    return losses, backward
