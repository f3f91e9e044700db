"""The exact loss, one block of classes at a time, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from sampled_seq_loss._exclusion import Exclusion
from sampled_seq_loss._gradients import opaque_gradient
from sampled_seq_loss._indexing import add_at
from sampled_seq_loss._internals import in_xla
from sampled_seq_loss._packing import Tokens
from sampled_seq_loss._scoring import Scoring, column_sums, drop, exponentiate
from sampled_seq_loss._table import Table, first_ids

# A block has about this many logits, so that it stays in the processor's cache...
_BLOCK_LOGITS = 2**20
# ...but enough classes to keep the matrix product efficient, and few enough to copy cheaply.
_MIN_CLASSES, _MAX_CLASSES = 256, 8192
# A compiled program wants few, large products, of sizes that suit a GPU's matrix units.
_XLA_BLOCK_LOGITS, _XLA_MIN_CLASSES, _XLA_MAX_CLASSES, _XLA_MULTIPLE = 2**24, 1024, 2**15, 64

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
        blocks = _Blocks(first, int(shard.shape[0]), tokens, scoring, exclusion, wanted)
        shard_offsets = offsets[first : first + blocks.size]
        summaries.append(blocks.summarise(queries, tf.convert_to_tensor(shard), shard_offsets))
    log_masses, label_logits, logit_sums = zip(*summaries, strict=True)

    target = tokens.mean_over_labels(tf.add_n(label_logits))
    if scoring.smoothing:
        allowed = table.vocab_size - (0 if exclusion is None else exclusion.count())
        mean_logit = tf.add_n(logit_sums) / tf.cast(tf.maximum(allowed, 1), dtype)
        target += scoring.smoothing * (mean_logit - target)
    return tf.reduce_logsumexp(tf.stack(log_masses), 0) - target


def _block_width(size: int, num_tokens: tf.Tensor) -> tf.Tensor:
    """The classes in a block, such that the last block of `size` has few to spare."""
    logits, least, most, multiple = _BLOCK_LOGITS, _MIN_CLASSES, _MAX_CLASSES, 1
    if in_xla():
        logits, least, most = _XLA_BLOCK_LOGITS, _XLA_MIN_CLASSES, _XLA_MAX_CLASSES
        multiple = _XLA_MULTIPLE
    count = (size - 1) // tf.clip_by_value(logits // tf.maximum(num_tokens, 1), least, most) + 1
    return ((size - 1) // (count * multiple) + 1) * multiple


class _Blocks:
    """The classes of one shard, in equal blocks. The last is filled up with dropped classes."""

    def __init__(
        self,
        first: int,
        size: int,
        tokens: Tokens,
        scoring: Scoring,
        exclusion: Exclusion | None,
        wanted: Any,
    ) -> None:
        self.first, self.size, self.labels = first, size, tokens.labels - first
        self.tokens = tokens
        self.scoring, self.exclusion = scoring, exclusion
        self.compiled = in_xla()  # A tape outside a compiled function traces the gradient later.
        self.width = _block_width(size, tf.size(tokens.rows))
        self.count = (size - 1) // self.width + 1
        self.visited = self.count * tf.cast(wanted, tf.int32)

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
            keys = self.scoring.keys(self._rows(block, rows, offsets.dtype))
            logits, dropped = self._logits(block, queries, keys, offsets)
            places, inside = self._label_places(block)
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
        sums = self._loop(add_block, zeros + offsets.dtype.min, zeros, per_label, zeros)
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
            block_rows = self._rows(block, rows, offsets.dtype)
            with tf.GradientTape() as tape:
                tape.watch(block_rows)
                keys = self.scoring.keys(block_rows)
            logits, dropped = self._logits(block, queries, keys, offsets)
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
        d_queries, d_rows, d_offsets = self._loop(add_block, *start)
        return d_queries, self._whole(d_rows, rows), self._whole(d_offsets, offsets)

    def _blank(self, like: tf.Tensor) -> Any:
        """Where a gradient is collected. Only XLA writes into a tensor without copying it."""
        return tf.zeros_like(like) if self.compiled else tf.TensorArray(like.dtype, self.count)

    def _write(self, gradient: Any, block: tf.Tensor, values: tf.Tensor) -> Any:
        if not self.compiled:
            return gradient.write(block, values)
        # XLA skips the ids past the end.
        return tf.tensor_scatter_nd_update(gradient, self._ids(block)[:, None], values)

    def _whole(self, gradient: Any, like: tf.Tensor) -> tf.Tensor:
        if not self.compiled:
            gradient = tf.reshape(gradient.stack(), [-1, *like.shape.as_list()[1:]])[: self.size]
        return tf.ensure_shape(gradient, [self.size, *like.shape.as_list()[1:]])

    def _add_at_labels(self, block: tf.Tensor, matrix: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        places, inside = self._label_places(block)
        values = tf.where(inside, values, 0)
        if not self.compiled or self.tokens.shares is not None:
            return add_at(matrix, places, values)
        # XLA fuses a comparison into its neighbours, but not a scatter.
        return matrix + tf.where(tf.equal(places[:, 1:], tf.range(self.width)), values[:, None], 0)

    def _loop(self, add_block: Callable[..., tuple[Any, ...]], *sums: Any) -> Any:
        def body(block: tf.Tensor, sums: tuple[Any, ...]) -> tuple[tf.Tensor, tuple[Any, ...]]:
            updated = add_block(block, *sums)
            return block + 1, tuple(
                tf.ensure_shape(new, old.shape) if isinstance(old, tf.Tensor) else new
                for old, new in zip(sums, updated, strict=True)
            )

        start = (tf.constant(0), sums)
        return tf.while_loop(lambda i, _: i < self.visited, body, start, parallel_iterations=2)[1]

    def _ids(self, block: tf.Tensor) -> tf.Tensor:
        return block * self.width + tf.range(self.width)

    def _rows(self, block: tf.Tensor, values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tf.gather(values, tf.minimum(self._ids(block), self.size - 1)), dtype)

    def _logits(
        self, block: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor, offsets: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The block's logits, and which of them are dropped."""
        dropped = self._ids(block) >= self.size
        block_offsets = drop(self._rows(block, offsets, offsets.dtype), dropped)
        logits = self.scoring.product(queries, keys, transpose_b=True) + block_offsets
        if self.exclusion is None:
            return logits, dropped
        dropped |= self.exclusion.block(self.first + block * self.width, self.width)
        return drop(logits, dropped), dropped

    def _label_places(self, block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each token's label is among the block's logits, and whether it is there at all."""
        columns = self.labels - block * self.width
        inside = (columns >= 0) & (columns < self.width) & (self.labels < self.size)
        owners = self.tokens.per_label(tf.range(tf.size(self.tokens.rows)))
        return tf.stack([owners, tf.where(inside, columns, 0)], 1), inside
