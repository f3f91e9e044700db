"""The exact loss, one block of classes at a time, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.gradients import opaque_gradient
from sampled_seq_loss.base.indexing import add_at
from sampled_seq_loss.batch.packing import Tokens
from sampled_seq_loss.projection.blocks import Blocks, over_blocks
from sampled_seq_loss.projection.exclusion import Exclusion
from sampled_seq_loss.projection.logits import Scoring, column_sums, exponentiate
from sampled_seq_loss.projection.table import Table, first_ids

Triple = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


def exact_losses(
    tokens: Tokens, table: Table, scoring: Scoring, exclusion: Exclusion | None, wanted: Any = True
) -> tf.Tensor:
    """The `[N]` cross-entropies over the whole vocabulary.

    If the scalar `wanted` is false, no block is computed and the result means nothing.
    """
    dtype = tokens.hidden.dtype
    queries, offsets = scoring.queries(tokens.hidden), scoring.offsets(table.whole_bias(dtype))
    summaries = []
    for shard, first in zip(table.embeddings, first_ids(table.embeddings), strict=True):
        blocks = _Softmax(first, int(shard.shape[0]), tokens, scoring, exclusion, wanted)
        shard_offsets = offsets[first : first + blocks.size]
        summaries.append(blocks.summarise(queries, tf.convert_to_tensor(shard), shard_offsets))
    log_masses, label_logits, logit_sums = zip(*summaries, strict=True)

    target = tokens.mean_over_labels(tf.add_n(label_logits))
    if scoring.smoothing:
        allowed = table.vocab_size - (0 if exclusion is None else exclusion.count())
        mean_logit = tf.add_n(logit_sums) / tf.cast(tf.maximum(allowed, 1), dtype)
        target += scoring.smoothing * (mean_logit - target)
    return tf.reduce_logsumexp(tf.stack(log_masses), 0) - target


class _Softmax(Blocks):
    """The sums of the softmax over one shard."""

    def summarise(self, queries: tf.Tensor, rows: tf.Tensor, offsets: tf.Tensor) -> Triple:
        """Each token's log of the total mass, each label's logit, and each token's sum of logits.

        The second is 0 if the label is in another shard, and the third without smoothing.
        """

        @opaque_gradient
        def run(queries: tf.Tensor, *rest: tf.Tensor) -> tuple[Triple, Callable[..., Any]]:
            inputs = self.scoring.operand(queries), *rest  # XLA would cast them for each block.
            summary = tf.nest.map_structure(tf.stop_gradient, self._forward(*inputs))
            return summary, lambda *upstream: self._backward(inputs, summary[0], upstream)

        return run(queries, rows, offsets)

    def _forward(self, queries: tf.Tensor, rows: tf.Tensor, offsets: tf.Tensor) -> Triple:
        def add_block(block: tf.Tensor, *sums: tf.Tensor) -> tuple[tf.Tensor, ...]:
            peak, mass, label_logit, logit_sum = sums
            keys = self.scoring.keys(self.rows(block, rows, offsets.dtype))
            logits, dropped = self.logits(block, queries, keys, offsets)
            places, inside = self.label_places(block)
            label_logit += tf.where(inside, tf.gather_nd(logits, places), 0)
            if self.scoring.smoothing:
                logit_sum += tf.reduce_sum(tf.where(dropped, tf.zeros_like(logits), logits), 1)
            # Waiting for the other readers lets the exponential overwrite the logits.
            with tf.control_dependencies([label_logit, logit_sum]):
                masses, new_peak = exponentiate(logits, at_least=peak)
            mass = mass * tf.exp(peak - new_peak) + tf.reduce_sum(masses, 1)
            return new_peak, mass, label_logit, logit_sum

        zeros, per_label = (
            tf.zeros_like(x, offsets.dtype) for x in (self.tokens.rows, self.labels)
        )
        sums = over_blocks(
            self.visited, add_block, zeros + offsets.dtype.min, zeros, per_label, zeros
        )
        peak, mass, label_logit, logit_sum = sums
        # A shard whose every class is dropped has no mass; its log must stay finite.
        return peak + tf.math.log(tf.maximum(mass, 1)), label_logit, logit_sum

    def _backward(
        self, inputs: Sequence[tf.Tensor], log_mass: tf.Tensor, upstream: Sequence[tf.Tensor]
    ) -> Triple:
        queries, rows, offsets = inputs
        d_log_mass, d_label_logit, d_logit_sum = upstream

        def add_block(block: tf.Tensor, *sums: Any) -> tuple[Any, ...]:
            d_queries, d_rows, d_offsets = sums
            block_rows = self.rows(block, rows, offsets.dtype)
            with tf.GradientTape() as tape:
                tape.watch(block_rows)
                keys = self.scoring.keys(block_rows)
            logits, dropped = self.logits(block, queries, keys, offsets)
            d_logits = tf.exp(logits - log_mass[:, None]) * d_log_mass[:, None]
            if self.scoring.smoothing:
                d_logits += tf.cast(~dropped, offsets.dtype) * d_logit_sum[:, None]
            d_logits = self._add_at_labels(block, d_logits, d_label_logit)
            more_d_queries, d_keys = self.scoring.backpropagate(d_logits, queries, keys)
            d_block_rows = tf.cast(tape.gradient(keys, block_rows, d_keys), rows.dtype)
            return (
                d_queries + more_d_queries,
                self._write(d_rows, block, d_block_rows),
                self._write(d_offsets, block, column_sums(d_logits)),
            )

        start = tf.zeros_like(queries, offsets.dtype), self._blank(rows), self._blank(offsets)
        d_queries, d_rows, d_offsets = over_blocks(self.visited, add_block, *start)
        return d_queries, self._whole(d_rows, rows), self._whole(d_offsets, offsets)

    def _blank(self, like: tf.Tensor) -> Any:
        """Where a gradient is collected. Only XLA writes into a tensor without copying it."""
        return tf.zeros_like(like) if self.compiled else tf.TensorArray(like.dtype, self.count)

    def _write(self, gradient: Any, block: tf.Tensor, values: tf.Tensor) -> Any:
        if not self.compiled:
            return gradient.write(block, values)
        # XLA skips the ids past the end.
        return tf.tensor_scatter_nd_update(gradient, self.ids(block)[:, None], values)

    def _whole(self, gradient: Any, like: tf.Tensor) -> tf.Tensor:
        if not self.compiled:
            gradient = tf.reshape(gradient.stack(), [-1, *like.shape.as_list()[1:]])[: self.size]
        return tf.ensure_shape(gradient, [self.size, *like.shape.as_list()[1:]])

    def _add_at_labels(self, block: tf.Tensor, matrix: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        places, inside = self.label_places(block)
        values = tf.where(inside, values, 0)
        if not self.compiled or self.tokens.shares is not None:
            return add_at(matrix, places, values)
        # XLA fuses a comparison into its neighbours, but not a scatter.
        return matrix + tf.where(tf.equal(places[:, 1:], tf.range(self.width)), values[:, None], 0)
