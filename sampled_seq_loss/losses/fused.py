"""The tuned sampled loss, with a hand-written gradient for everything as large as `[N, S]`."""

import math

import tensorflow as tf

from sampled_seq_loss.base.gradients import WithBackward
from sampled_seq_loss.base.indexing import take
from sampled_seq_loss.base.tensors import drop, size_of
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.objectives import Scored, Softmax
from sampled_seq_loss.losses.products import Backward, candidate_products, read_rows
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.sampling.candidates import Candidates


def fused_losses(projection: Projection, objective: Softmax, removes_hits: bool) -> Scored:
    """Scores the labels against their candidates."""
    tokens, groups, candidates = objective.tokens, objective.groups, objective.candidates
    scorer, exclusion, runtime = projection.scorer, projection.exclusion, projection.runtime
    ids, drawn_at, label_at = candidates.distinct
    rows, bias = read_rows(projection, ids, tokens)
    with runtime.on_host():
        labels = (_CompiledLabels if runtime.compiled else _Labels)(tokens, candidates, label_at)
    excluded = None if exclusion is None else exclusion.among(candidates.ids, groups.of_token)

    @runtime.with_gradient
    def summarise(queries: tf.Tensor, keys: tf.Tensor, offsets: tf.Tensor) -> WithBackward:
        near = None
        if scorer.rounds:
            own = tf.reduce_sum(tokens.per_label(queries) * tf.gather(keys, label_at), 1)
            near = tf.stop_gradient(tokens.mean_over_labels(own))
        products, products_backward = candidate_products(
            projection, groups, queries, keys, drawn_at, near
        )
        label_products = labels.products(products, queries, keys)
        # Here and below, waiting for a matrix's other readers lets the next op overwrite it.
        with tf.control_dependencies([label_products]):
            logits, logits_backward = scorer.logits(
                products, offsets, corrections=objective.corrections, spread=groups.per_token
            )
        if removes_hits:
            logits = labels.drop_hits(logits)
        if excluded is not None:
            logits = drop(logits, excluded)
        summary, summary_backward = objective.summarise(logits)

        def backward(d_label: tf.Tensor, *d_summary: tf.Tensor) -> list[tf.Tensor]:
            d_products = logits_backward(summary_backward(*d_summary))
            d_offsets = groups.sum(d_products, runtime)
            with tf.control_dependencies([d_offsets]):
                return [*labels.backward(d_products, d_label, products_backward), d_offsets]

        return [label_products, *summary], backward

    offsets = scorer.offsets(bias)
    label_products, *summary = summarise(
        scorer.queries(tokens.hidden), scorer.keys(rows), take(offsets, drawn_at)
    )
    label_logits, _ = scorer.logits(label_products, take(offsets, label_at))
    losses = objective.losses(label_logits, summary)
    return Scored(losses, lambda: objective.estimates(label_logits, summary))


class _Labels:
    """The true classes' part of the scores.

    Frequent labels are usually among the candidates, so their products are already computed;
    only the others pay for one of their own.
    """

    def __init__(self, tokens: Tokens, candidates: Candidates, label_at: tf.Tensor) -> None:
        hits: tf.Tensor = candidates.hits
        self.runtime = tokens.runtime
        is_missed = tf.cast(hits >= size_of(candidates.ids, 1), tf.int32)
        self.hit, self.missed = tf.dynamic_partition(tf.range(tf.size(hits)), is_missed, 2)
        hit_by, self.missed_by = map(tokens.owners_of, (self.hit, self.missed))
        self.hit_places = tf.stack([hit_by, tf.gather(hits, self.hit)], 1)
        self.missed_at = tf.gather(label_at, self.missed)
        self.order = tf.math.invert_permutation(tf.concat([self.hit, self.missed], 0))

    def products(self, products: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """Each label's product with its token, given those with the candidates."""
        self.own = tf.gather(queries, self.missed_by), tf.gather(keys, self.missed_at)
        values = [tf.gather_nd(products, self.hit_places), tf.reduce_sum(tf.multiply(*self.own), 1)]
        return tf.gather(tf.concat(values, 0), self.order)

    def drop_hits(self, logits: tf.Tensor) -> tf.Tensor:
        """Takes each token's own labels out of its candidates."""
        dropped = tf.fill(tf.shape(self.hit), tf.constant(-math.inf, logits.dtype))
        return self.runtime.add_at(logits, self.hit_places, dropped)

    def backward(
        self,
        d_products: tf.Tensor,
        d_label: tf.Tensor,
        products_backward: Backward,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The gradients of the queries and the keys, through candidates and labels together."""
        d_products = self.runtime.add_at(d_products, self.hit_places, tf.gather(d_label, self.hit))
        d_queries, d_keys = products_backward(d_products)
        d_missed, (own_queries, own_keys) = tf.gather(d_label, self.missed)[:, None], self.own
        return (
            self.runtime.add_at(d_queries, self.missed_by[:, None], own_keys * d_missed),
            self.runtime.add_at(d_keys, self.missed_at[:, None], own_queries * d_missed),
        )


class _CompiledLabels:
    """`_Labels` under XLA, which fuses a comparison into its neighbours, but not a scatter."""

    def __init__(self, tokens: Tokens, candidates: Candidates, label_at: tf.Tensor) -> None:
        # Here every token has K places for labels.
        self.shape = [tf.size(tokens.rows), 1 if tokens.several is None else tokens.several.width]
        self.labels, self.label_at = (tf.reshape(x, self.shape) for x in (tokens.labels, label_at))
        self.runtime = tokens.runtime
        self.drawn = candidates.groups.per_token(candidates.ids)

    def products(self, products: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        self.queries, self.keys = queries[:, None], tf.gather(keys, self.label_at)  # [N, K, H]
        return tf.reshape(tf.reduce_sum(self.queries * self.keys, 2), [-1])

    def drop_hits(self, logits: tf.Tensor) -> tf.Tensor:
        return drop(logits, tf.reduce_any(tf.equal(self.drawn[:, None], self.labels[..., None]), 1))

    def backward(
        self, d_products: tf.Tensor, d_label: tf.Tensor, products_backward: Backward
    ) -> tuple[tf.Tensor, tf.Tensor]:
        d_queries, d_keys = products_backward(d_products)
        d_label = tf.reshape(d_label, self.shape)[..., None]
        return (
            d_queries + tf.reduce_sum(self.keys * d_label, 1),
            self.runtime.add_at(d_keys, self.label_at[..., None], self.queries * d_label),
        )
