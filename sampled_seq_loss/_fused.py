"""The tuned sampled loss, with a hand-written gradient for everything as large as `[N, S]`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss._candidates import Candidates
from sampled_seq_loss._checks import size_of
from sampled_seq_loss._exclusion import Exclusion
from sampled_seq_loss._gradients import custom_gradient, opaque_gradient
from sampled_seq_loss._groups import Groups
from sampled_seq_loss._indexing import add_at, take
from sampled_seq_loss._internals import in_xla
from sampled_seq_loss._packing import Tokens
from sampled_seq_loss._products import Backward, candidate_products
from sampled_seq_loss._scoring import Scoring, drop, exponentiate
from sampled_seq_loss._table import Table


def fused_losses(
    tokens: Tokens,
    table: Table,
    scoring: Scoring,
    exclusion: Exclusion | None,
    groups: Groups,
    candidates: Candidates,
) -> tf.Tensor:
    """The `[N]` sampled losses."""
    with tf.control_dependencies([tokens.hidden]):  # See `allow_shared_reads`.
        fetched = table.fetch(candidates.ids, tokens.labels, tokens.hidden.dtype)
    rows, bias, drawn_at, label_at = fetched
    log_weights = tf.math.log(candidates.weights)
    labels: _Labels | _CompiledLabels
    if in_xla():
        labels = _CompiledLabels(label_at, groups.per_token(candidates.ids), tokens.labels)
    else:
        labels = _Labels(label_at, candidates.hits, size_of(candidates.ids, 1))
    excluded = None if exclusion is None else exclusion.among(candidates.ids, groups.of_token)

    # XLA cannot hand a loop's history to a tape outside the compiled function.
    with_gradient = opaque_gradient if in_xla() else custom_gradient

    @with_gradient
    def score(
        queries: tf.Tensor, keys: tf.Tensor, offsets: tf.Tensor
    ) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        products, products_backward = candidate_products(scoring, groups, queries, keys, drawn_at)
        label_products = labels.products(products, queries, keys)
        # Here and below, waiting for a matrix's other readers lets the next op overwrite it.
        with tf.control_dependencies([label_products]):
            logits = labels.drop_hits(products + groups.per_token(offsets + log_weights))
        if excluded is not None:
            logits = drop(logits, excluded)
        smoothing_terms = []
        if scoring.smoothing:
            live = logits > logits.dtype.min
            weights = tf.where(live, groups.per_token(candidates.weights), 0)
            uncorrected = tf.where(live, logits - groups.per_token(log_weights), 0)
            smoothing_terms = [tf.reduce_sum(x, 1) for x in (weights * uncorrected, weights)]
        masses, peak = exponentiate(logits)
        mass = tf.reduce_sum(masses, 1)

        def backward(d_label: tf.Tensor, d_log_mass: tf.Tensor, *d_terms: tf.Tensor) -> Any:
            d_logits = masses * tf.math.divide_no_nan(d_log_mass, mass)[:, None]
            if scoring.smoothing:
                d_logits += weights * d_terms[0][:, None]
            d_offsets = groups.sum(d_logits)
            with tf.control_dependencies([d_offsets]):
                gradients = labels.backward(d_logits, d_label, products_backward)
            return *gradients, d_offsets

        # Any live candidate makes the mass at least 1. Without one, the peak is very negative.
        return [
            label_products,
            peak + tf.math.log(tf.maximum(mass, 0.5)),
            *smoothing_terms,
        ], backward

    offsets = scoring.offsets(bias)
    label_products, log_mass, *smoothing_terms = score(
        scoring.queries(tokens.hidden), scoring.keys(rows), take(offsets, drawn_at)
    )
    label_logit = label_products + take(offsets, label_at)
    corrected = label_logit - tf.math.log(candidates.label_counts)
    losses = tf.math.softplus(log_mass - corrected)
    if not scoring.smoothing:
        return losses

    # The smoothing term is `log Z - mean(logits)`. Its target is not the label, so the label
    # joins the estimate of Z only as often as it would be drawn; always adding it, at weight
    # 1 / Q, would smooth rare words many times too much.
    weighted_logits, weight = smoothing_terms
    # Below the label's share of the mean logit, raising that logit would lower the loss for ever.
    drawn_share = tf.clip_by_value(candidates.label_counts, 1 / (1 + tf.stop_gradient(weight)), 1)
    without_label = tf.where(weight > 0, log_mass, 0)
    log_total = drawn_share * (corrected + losses) + (1 - drawn_share) * without_label
    mean_logit = (label_logit + weighted_logits) / (1 + weight)
    return losses + scoring.smoothing * (log_total - mean_logit - losses)


class _Labels:
    """The true classes' part of the scores.

    Frequent labels are usually among the candidates, so their products are already computed;
    only the other tokens pay for one of their own.
    """

    def __init__(self, label_at: tf.Tensor, hits: tf.Tensor, num_sampled: Any) -> None:
        self.hits, is_missed = hits, tf.cast(hits >= num_sampled, tf.int32)
        self.hit, self.missed = tf.dynamic_partition(tf.range(tf.size(hits)), is_missed, 2)
        self.hit_places = tf.stack([self.hit, tf.gather(hits, self.hit)], 1)
        self.missed_at = tf.gather(label_at, self.missed)

    def products(self, products: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """Each token's product with its label, given those with the candidates."""
        self.own = tf.gather(queries, self.missed), tf.gather(keys, self.missed_at)
        values = [tf.gather_nd(products, self.hit_places), tf.reduce_sum(tf.multiply(*self.own), 1)]
        tokens = tf.concat([self.hit, self.missed], 0)[:, None]
        return tf.scatter_nd(tokens, tf.concat(values, 0), tf.shape(self.hits))

    def drop_hits(self, logits: tf.Tensor) -> tf.Tensor:
        """Takes each token's own label out of its candidates."""
        return add_at(logits, self.hit_places, drop(tf.zeros_like(self.hit, logits.dtype), True))

    def backward(
        self,
        d_products: tf.Tensor,
        d_label: tf.Tensor,
        products_backward: Backward,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The gradients of the queries and the keys, through candidates and labels together."""
        d_products = add_at(d_products, self.hit_places, tf.gather(d_label, self.hit))
        d_queries, d_keys = products_backward(d_products)
        d_missed, (own_queries, own_keys) = tf.gather(d_label, self.missed)[:, None], self.own
        return (
            add_at(d_queries, self.missed[:, None], own_keys * d_missed),
            add_at(d_keys, self.missed_at[:, None], own_queries * d_missed),
        )


class _CompiledLabels:
    """`_Labels` under XLA, which fuses a comparison into its neighbours, but not a scatter."""

    def __init__(self, label_at: tf.Tensor, drawn: tf.Tensor, labels: tf.Tensor) -> None:
        self.label_at, self.drawn, self.labels = label_at, drawn, labels

    def products(self, products: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        self.queries, self.keys = queries, tf.gather(keys, self.label_at)
        return tf.reduce_sum(self.queries * self.keys, 1)

    def drop_hits(self, logits: tf.Tensor) -> tf.Tensor:
        return drop(logits, tf.equal(self.drawn, self.labels[:, None]))

    def backward(
        self, d_products: tf.Tensor, d_label: tf.Tensor, products_backward: Backward
    ) -> tuple[tf.Tensor, tf.Tensor]:
        d_queries, d_keys = products_backward(d_products)
        return (
            d_queries + self.keys * d_label[:, None],
            add_at(d_keys, self.label_at[:, None], self.queries * d_label[:, None]),
        )
