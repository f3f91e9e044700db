"""The exact loss, by the cheapest of three ways to the gradients that a tape is likely to want.

Forward takes one product of the queries and the table. The plain way back computes the logits
again, for four in all. `mean_keys` needs two for a frozen table, and `kept_terms` three for all
gradients. The choice affects only the cost: each way gives every gradient that is asked for.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from sampled_seq_loss.base.gradients import WithBackward, opaque_gradient
from sampled_seq_loss.base.private_apis import is_recorded
from sampled_seq_loss.base.types import Flag
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection import kept_terms
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.mean_keys import forward_with_mean_keys
from sampled_seq_loss.projection.softmax import Needs, Softmax, no_rider
from sampled_seq_loss.projection.spans import Span
from sampled_seq_loss.projection.targets import Penalties, Targets

_NO_PENALTIES = Penalties()


def exact_losses(
    tokens: Tokens,
    projection: Projection,
    penalties: Penalties = _NO_PENALTIES,
    *,
    summed: bool = False,
    wanted: Flag = True,
) -> tf.Tensor:
    """The `[N]` cross-entropies over the whole vocabulary, with their penalties.

    `summed` promises that only their sum with the tokens' weights is differentiated. If the scalar
    `wanted` is false, no block is computed and the result means nothing.
    """
    queries, spans = projection.scorer.queries(tokens.hidden), projection.spans()
    rows, offsets = [span.rows for span in spans], [span.offsets for span in spans]
    targets = Targets.of(tokens, projection, penalties)
    recorded = Needs(is_recorded([queries]), is_recorded(rows), is_recorded(offsets))
    # A tape records a Keras variable even if it is frozen.
    trains_rows = recorded.rows and getattr(projection.given.embeddings, "trainable", True)
    keeps_terms = trains_rows and summed and len(spans) == 1 and kept_terms.keeping_pays(projection)
    # A graph may be differentiated later, and drops what is not used by itself.
    needs = recorded if tf.executing_eagerly() else Needs()

    @opaque_gradient
    def run(queries: tf.Tensor, *parts: tf.Tensor) -> WithBackward:
        softmax = Softmax(queries, targets, projection, wanted)
        hidden_spans = [
            dataclasses.replace(span, rows=parts[index], offsets=parts[len(spans) + index])
            for index, span in enumerate(spans)
        ]
        if keeps_terms:
            weights = tf.stop_gradient(tokens.pick(tokens.weights))
            return _with_kept_terms(softmax, hidden_spans[0], weights)
        if recorded.queries and not trains_rows and not penalties.smoothing:
            return _with_mean_keys(softmax, hidden_spans, needs)
        return _plainly(softmax, hidden_spans, needs)

    return run(queries, *rows, *offsets)


def _plainly(softmax: Softmax, spans: Sequence[Span], needs: Needs) -> WithBackward:
    sums = softmax.no_sums()
    for span in spans:
        sums, _ = softmax.forward(softmax.walk(span), sums, no_rider, ())
    log_total = sums.total.result()
    return softmax.targets.losses(sums), lambda d: _recompute(softmax, spans, log_total, d, needs)


def _with_mean_keys(softmax: Softmax, spans: Sequence[Span], needs: Needs) -> WithBackward:
    sums, queries_backward = forward_with_mean_keys(softmax, spans)

    def backward(d_losses: tf.Tensor) -> list[tf.Tensor | None]:
        of_table = needs._replace(queries=False)
        _, *others = _recompute(softmax, spans, sums.total.result(), d_losses, of_table)
        return [queries_backward(d_losses), *others]

    return softmax.targets.losses(sums), backward


def _with_kept_terms(softmax: Softmax, span: Span, weights: tf.Tensor) -> WithBackward:
    """The gradient of the losses is a multiple of `weights`, and only that factor comes later."""
    weights = tf.math.divide_no_nan(weights, tf.reduce_max(tf.abs(weights)))  # No sum overflows.
    losses, ready = kept_terms.forward_and_backward(softmax, span, weights)

    def backward(d_losses: tf.Tensor) -> list[tf.Tensor]:
        factor = tf.reduce_sum(d_losses * weights) / tf.maximum(tf.reduce_sum(weights**2), 1)
        return [factor * gradient for gradient in ready]

    return losses, backward


def _recompute(
    softmax: Softmax, spans: Sequence[Span], log_total: tf.Tensor, d_losses: tf.Tensor, needs: Needs
) -> list[tf.Tensor | None]:
    """The gradients of the queries, of each span's rows, and of each span's offsets."""
    if not any(needs):
        return [None] * (1 + 2 * len(spans))
    parts = [softmax.backward(softmax.walk(span), log_total, d_losses, needs) for span in spans]
    d_queries, d_rows, d_offsets = zip(*parts, strict=True)
    return [tf.add_n(d_queries) if needs.queries else None, *d_rows, *d_offsets]
