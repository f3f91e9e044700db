"""The exact loss, one block of classes at a time, forward and backward."""

import dataclasses
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.gradients import WithBackward, opaque_gradient
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Flag
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import Block, Walk
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.projection.spans import Span


class _Summary(NamedTuple):
    """What the loss needs of one span's logits, or the gradients of that."""

    log_mass: tf.Tensor  # [N]
    label_logits: tf.Tensor  # [L], 0 for a label in another span
    logit_sums: tf.Tensor  # [N], 0 without smoothing


def exact_losses(
    tokens: Tokens, projection: Projection, smoothing: float = 0.0, wanted: Flag = True
) -> tf.Tensor:
    """The `[N]` cross-entropies over the whole vocabulary.

    If the scalar `wanted` is false, no block is computed and the result means nothing.
    """
    queries = projection.scorer.queries(tokens.hidden)
    softmax = _Softmax(tokens, projection, bool(smoothing), wanted)
    summaries = [softmax.summarise(queries, span) for span in projection.spans()]
    log_masses, label_logits, logit_sums = zip(*summaries, strict=True)

    target = tokens.mean_over_labels(tf.add_n(label_logits))
    if smoothing:
        excluded = 0 if projection.exclusion is None else projection.exclusion.count()
        allowed = tf.maximum(projection.table.vocab_size - excluded, 1)
        target += smoothing * (tf.add_n(logit_sums) / tf.cast(allowed, target.dtype) - target)
    return tf.reduce_logsumexp(tf.stack(log_masses), 0) - target


@dataclasses.dataclass(frozen=True)
class _Softmax:
    """The sums of the softmax over a span, with a gradient that computes the logits again."""

    tokens: Tokens
    projection: Projection
    smooths: bool
    wanted: Flag

    def summarise(self, queries: tf.Tensor, span: Span) -> _Summary:
        @opaque_gradient
        def run(queries: tf.Tensor, rows: tf.Tensor, offsets: tf.Tensor) -> WithBackward:
            # XLA would cast the queries for each block.
            operand = self.projection.scorer.operand(queries)
            walk = self.projection.walk(Span(rows, offsets, span.first), operand)
            summary = [tf.stop_gradient(part) for part in self._forward(walk)]
            return summary, lambda *upstream: self._backward(walk, summary[0], _Summary(*upstream))

        return _Summary(*run(queries, span.rows, span.offsets))

    def _forward(self, walk: Walk) -> _Summary:
        def add_block(
            block: Block, sums: tuple[LogSumExp, tf.Tensor, tf.Tensor]
        ) -> tuple[LogSumExp, tf.Tensor, tf.Tensor]:
            total, label_logits, logit_sums = sums
            places, inside = self._find_labels(walk, block)
            label_logits += tf.where(inside, tf.gather_nd(block.logits, places), 0)
            if self.smooths:
                logit_sums += tf.reduce_sum(block.zero_dropped(block.logits), 1)
            # Waiting for the other readers lets the exponential overwrite the logits.
            with tf.control_dependencies([label_logits, logit_sums]):
                return total.add(block.logits), label_logits, logit_sums

        dtype = walk.scorer.dtype
        total = LogSumExp.empty(size_of(walk.queries, 0), dtype)
        start = total, tf.zeros_like(self.tokens.labels, dtype), total.mass
        total, label_logits, logit_sums = walk.fold(add_block, start, self.wanted)
        return _Summary(total.result(), label_logits, logit_sums)

    def _backward(self, walk: Walk, log_mass: tf.Tensor, upstream: _Summary) -> list[tf.Tensor]:
        """The gradients of the queries, the rows and the offsets."""
        span, scorer, runtime = walk.span, walk.scorer, self.projection.runtime
        collector = _Scattered() if runtime.compiled else _Concatenated()

        def add_block(block: Block, sums: list[_Collected]) -> list[_Collected]:
            d_queries, d_rows, d_offsets = sums
            d_logits = tf.exp(block.logits - log_mass[:, None]) * upstream.log_mass[:, None]
            if self.smooths:
                d_logits = block.zero_dropped(d_logits + upstream.logit_sums[:, None])
            d_logits = self._add_at_labels(walk, block, d_logits, upstream.label_logits)
            d_products = block.logits_backward(d_logits)
            with tf.GradientTape() as tape:
                tape.watch(block.rows)
                keys = scorer.keys(block.rows)
            more_d_queries, d_keys = scorer.backpropagate(d_products, walk.queries, block.keys)
            d_block_rows = tf.cast(tape.gradient(keys, block.rows, d_keys), span.rows.dtype)
            return [
                d_queries + more_d_queries,
                collector.write(d_rows, block, d_block_rows),
                collector.write(d_offsets, block, runtime.column_sums(d_products)),
            ]

        by_class = span.rows, span.offsets
        blanks = [collector.blank(like, walk) for like in by_class]
        start = [tf.zeros_like(walk.queries, scorer.dtype), *blanks]
        d_queries, *collected = walk.fold(add_block, start, self.wanted)
        return [d_queries, *map(collector.whole, collected, by_class)]

    def _find_labels(self, walk: Walk, block: Block) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each label is among the block's logits, and whether it is there at all."""
        columns = self.tokens.labels - (walk.span.first + block.start)
        inside = (columns >= block.repeats) & (columns < block.width)
        return tf.stack([self.tokens.owners(), tf.where(inside, columns, 0)], 1), inside

    def _add_at_labels(
        self, walk: Walk, block: Block, matrix: tf.Tensor, values: tf.Tensor
    ) -> tf.Tensor:
        (places, inside), runtime = self._find_labels(walk, block), self.projection.runtime
        values = tf.where(inside, values, 0)
        if not runtime.compiled or self.tokens.several is not None:
            return runtime.add_at(matrix, places, values)
        # XLA fuses a comparison into its neighbours, but not a scatter.
        return matrix + tf.where(tf.equal(places[:, 1:], tf.range(block.width)), values[:, None], 0)


_Collected: TypeAlias = tf.Tensor | tf.TensorArray


class _Concatenated:
    """Collects the blocks of a gradient in a list. Writing into a tensor would copy all of it."""

    def blank(self, like: tf.Tensor, walk: Walk) -> _Collected:
        shape = [None, *like.shape[1:]]
        return tf.TensorArray(like.dtype, walk.count, infer_shape=False, element_shape=shape)

    def write(self, gradient: _Collected, block: Block, values: tf.Tensor) -> _Collected:
        return gradient.write(block.index, values[block.repeats :])

    def whole(self, gradient: _Collected, like: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(gradient.concat(), like.shape)


class _Scattered:
    """Collects them in place, which XLA can."""

    def blank(self, like: tf.Tensor, walk: Walk) -> _Collected:
        return tf.zeros_like(like)

    def write(self, gradient: _Collected, block: Block, values: tf.Tensor) -> _Collected:
        # XLA skips the places past the end.
        places = tf.where(block.is_repeat, size_of(gradient, 0), block.columns)
        return tf.tensor_scatter_nd_update(gradient, places[:, None], values)

    def whole(self, gradient: _Collected, like: tf.Tensor) -> tf.Tensor:
        return gradient
