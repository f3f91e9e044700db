"""The tuned sampled loss, with a hand-written gradient for everything as large as `[N, S]`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import size_of
from sampled_seq_loss.base.gradients import custom_gradient, opaque_gradient
from sampled_seq_loss.base.indexing import add_at, take
from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.batch.packing import Tokens
from sampled_seq_loss.losses.objectives import Softmax
from sampled_seq_loss.losses.products import Backward, candidate_products
from sampled_seq_loss.projection.exclusion import Exclusion
from sampled_seq_loss.projection.logits import Scoring, drop
from sampled_seq_loss.projection.table import Table


def fused_losses(
    table: Table, scoring: Scoring, exclusion: Exclusion | None, objective: Softmax
) -> tf.Tensor:
    """The `[N]` sampled losses."""
    tokens, groups, candidates = objective.tokens, objective.groups, objective.candidates
    with tf.control_dependencies([tokens.hidden]):  # See `allow_shared_reads`.
        fetched = table.fetch(candidates.ids, tokens.labels, tokens.hidden.dtype)
    rows, bias, drawn_at, label_at = fetched
    labels: _Labels | _CompiledLabels
    if in_xla():
        labels = _CompiledLabels(tokens, label_at, groups.per_token(candidates.ids))
    else:
        labels = _Labels(tokens, label_at, candidates.hits, size_of(candidates.ids, 1))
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
            logits = products + groups.per_token(offsets + objective.corrections)
        if not objective.keeps_hits:
            logits = labels.drop_hits(logits)
        if excluded is not None:
            logits = drop(logits, excluded)
        summary, summary_backward = objective.summarise(logits)

        def backward(d_label: tf.Tensor, *d_summary: tf.Tensor) -> Any:
            d_logits = summary_backward(*d_summary)
            d_offsets = groups.sum(d_logits)
            with tf.control_dependencies([d_offsets]):
                gradients = labels.backward(d_logits, d_label, products_backward)
            return *gradients, d_offsets

        return [label_products, *summary], backward

    offsets = scoring.offsets(bias)
    label_products, *summary = score(
        scoring.queries(tokens.hidden), scoring.keys(rows), take(offsets, drawn_at)
    )
    return objective.losses(label_products + take(offsets, label_at), summary)


class _Labels:
    """The true classes' part of the scores.

    Frequent labels are usually among the candidates, so their products are already computed;
    only the others pay for one of their own.
    """

    def __init__(
        self, tokens: Tokens, label_at: tf.Tensor, hits: tf.Tensor, num_sampled: Any
    ) -> None:
        self.hits, is_missed = hits, tf.cast(hits >= num_sampled, tf.int32)
        self.hit, self.missed = tf.dynamic_partition(tf.range(tf.size(hits)), is_missed, 2)
        width = 1 if tokens.shares is None else size_of(tokens.shares, 1)
        self.hit_places = tf.stack([self.hit // width, tf.gather(hits, self.hit)], 1)
        self.missed_by, self.missed_at = self.missed // width, tf.gather(label_at, self.missed)

    def products(self, products: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """Each label's product with its token, given those with the candidates."""
        self.own = tf.gather(queries, self.missed_by), tf.gather(keys, self.missed_at)
        values = [tf.gather_nd(products, self.hit_places), tf.reduce_sum(tf.multiply(*self.own), 1)]
        places = tf.concat([self.hit, self.missed], 0)[:, None]
        return tf.scatter_nd(places, tf.concat(values, 0), tf.shape(self.hits))

    def drop_hits(self, logits: tf.Tensor) -> tf.Tensor:
        """Takes each token's own labels out of its candidates."""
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
            add_at(d_queries, self.missed_by[:, None], own_keys * d_missed),
            add_at(d_keys, self.missed_at[:, None], own_queries * d_missed),
        )


class _CompiledLabels:
    """`_Labels` under XLA, which fuses a comparison into its neighbours, but not a scatter."""

    def __init__(self, tokens: Tokens, label_at: tf.Tensor, drawn: tf.Tensor) -> None:
        self.tokens, self.label_at, self.drawn = tokens, tokens.by_token(label_at), drawn

    def products(self, products: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        self.queries, self.keys = queries[:, None], tf.gather(keys, self.label_at)  # [N, K, H]
        return tf.reshape(tf.reduce_sum(self.queries * self.keys, 2), [-1])

    def drop_hits(self, logits: tf.Tensor) -> tf.Tensor:
        labels = self.tokens.by_token(self.tokens.labels)
        return drop(logits, tf.reduce_any(tf.equal(self.drawn[:, None], labels[..., None]), 1))

    def backward(
        self, d_products: tf.Tensor, d_label: tf.Tensor, products_backward: Backward
    ) -> tuple[tf.Tensor, tf.Tensor]:
        d_queries, d_keys = products_backward(d_products)
        d_label = self.tokens.by_token(d_label)[..., None]
        return (
            d_queries + tf.reduce_sum(self.keys * d_label, 1),
            add_at(d_keys, self.label_at[..., None], self.queries * d_label),
        )
