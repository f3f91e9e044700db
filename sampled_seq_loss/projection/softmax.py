"""The passes of an exact softmax over a span: its sums forward, and its gradients backward."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.gradients import WithBackward, opaque_gradient
from sampled_seq_loss.base.private_apis import is_recorded
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Flag, Structure
from sampled_seq_loss.projection.blocks import Block, BlockSize, Walk
from sampled_seq_loss.projection.collectors import Collected, Collector, collector_for
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.projection.spans import Span, on_each
from sampled_seq_loss.projection.targets import Slopes, Sums, Targets


class Terms(NamedTuple):
    """A block's part of Z."""

    values: tf.Tensor  # [N, width], `exp(logit - after.peak)`
    before: LogSumExp
    after: LogSumExp

    @classmethod
    def of(cls, logits: tf.Tensor, before: LogSumExp) -> "Terms":
        """Those of a further block."""
        scaled, values = before.rescaled(logits)
        return cls(values, before, scaled.plus(values))

    def add_weighted(self, sums: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        """`[N]` sums of terms times numbers, with this block's. A dropped class adds nothing."""
        own = tf.reduce_sum(tf.math.multiply_no_nan(numbers, self.values), 1)
        return tf.math.multiply_no_nan(sums, tf.exp(self.before.peak - self.after.peak)) + own


def weighted_mean(totals: Sequence[LogSumExp], sums: Sequence[tf.Tensor]) -> tf.Tensor:
    """The `[N]` means under the softmax, from each span's Z and its `Terms.add_weighted`."""
    whole = LogSumExp.merged(totals)
    scaled = (
        tf.math.multiply_no_nan(x, tf.exp(y.peak - whole.peak))
        for x, y in zip(sums, totals, strict=True)
    )
    return tf.math.divide_no_nan(tf.add_n(list(scaled)), whole.mass)


# Carries a state of its own along a forward pass, and so shares the pass's logits.
Rider: TypeAlias = Callable[[Block, Terms, Structure], Structure]


class Gradients(NamedTuple):
    """Those of the queries and of one span. A part that is not needed is None."""

    queries: tf.Tensor | None
    rows: Collected | None
    offsets: Collected | None


class Needs(NamedTuple):
    """Which of the `Gradients` to compute."""

    queries: bool = True
    rows: bool = True
    offsets: bool = True

    @classmethod
    def recorded(cls, queries: tf.Tensor, spans: Sequence[Span]) -> "Needs":
        """Those that a tape follows now."""
        parts = [queries], [span.rows for span in spans], [span.offsets for span in spans]
        return cls(*map(is_recorded, parts))

    def or_later(self) -> "Needs":
        """A graph may be differentiated later, and drops what is not used by itself."""
        return self if tf.executing_eagerly() else Needs()


# From a span's number, the span, and the gradient of each value that all spans have made.
Backward: TypeAlias = Callable[..., Gradients]


@dataclasses.dataclass(frozen=True)
class Softmax:
    """N queries and their targets. No tape may follow the queries, nor any span that is walked."""

    queries: tf.Tensor
    targets: Targets
    projection: Projection
    wanted: Flag = True  # If false, no block is computed and the results mean nothing.
    near: tf.Tensor | None = None  # See `for_training`.

    def for_training(self, spans: Sequence[Span]) -> "Softmax":
        """The same, with the faster products of `Scorer.products_near` where there are any."""
        scorer, targets = self.projection.scorer, self.targets
        if not scorer.rounds:
            return self

        def label_products(span: Span) -> tf.Tensor:
            keys = scorer.keys(span.at(targets.ids)[0])
            return tf.reduce_sum(targets.per_label(self.queries) * keys, 1)

        products = tf.add_n(on_each(spans, label_products))
        sums = (targets.per_token(x * targets.shares, self.queries) for x in (products, 1))
        return dataclasses.replace(self, near=tf.math.divide_no_nan(*sums))

    def of_tokens(self, start: tf.Tensor, stop: tf.Tensor) -> "Softmax":
        """That of a range of the tokens. Its size depends on the data, so not under XLA."""
        return dataclasses.replace(
            self,
            queries=self.queries[start:stop],
            targets=self.targets.of_tokens(start, stop),
            projection=self.projection.of_tokens(start, stop),
            near=None if self.near is None else self.near[start:stop],
        )

    def walk(self, span: Span, block_size: BlockSize | None = None) -> Walk:
        """The pass over `span`."""
        queries = self.projection.scorer.operand(self.queries)  # Or XLA casts them for each block.
        return self.projection.walk(
            span, queries, block_size, near=self.near, labels=self.targets.ids
        )

    def no_total(self) -> LogSumExp:
        """Z before the first block."""
        return LogSumExp.empty(size_of(self.queries, 0), self.projection.scorer.dtype)

    def forward(
        self, walk: Walk, rider: Rider[Structure], state: Structure
    ) -> tuple[Sums, Structure]:
        """The sums of a span, and the rider's last state."""

        def add_block(block: Block, so_far: tuple[Sums, Structure]) -> tuple[Sums, Structure]:
            (total, label_logits, logit_sums), state = so_far
            label_logits += self.at_labels(block, block.logits)
            if self.targets.spread is not None:
                logit_sums += tf.reduce_sum(block.zero_dropped(block.logits), 1)
            # Here and below, waiting for a matrix's other readers lets the next op overwrite it.
            with tf.control_dependencies([label_logits, logit_sums]):
                terms = Terms.of(block.logits, total)
            with tf.control_dependencies([terms.after.mass]):
                state = rider(block, terms, state)
            return Sums(terms.after, label_logits, logit_sums), state

        total = self.no_total()
        sums = Sums(total, tf.zeros_like(self.targets.shares), total.mass)
        results = walk.fold(add_block, (sums, state), self.wanted)
        # See `opaque_gradient`.
        return tf.nest.map_structure(_without_gradient, results)

    def backward(
        self,
        walk: Walk,
        log_total: tf.Tensor,
        d_losses: tf.Tensor,
        needs: Needs,
        factors: tf.Tensor | None = None,
        origin: tf.Tensor | None = None,
    ) -> Gradients:
        """The gradients, from logits that it computes again.

        For `factors` see `with_targets`, and for `origin` see `backpropagate`.
        """
        slopes = self.targets.slopes(log_total, d_losses)

        def d_logits(block: Block) -> tf.Tensor:
            through_total = tf.exp(block.logits - log_total[:, None]) * slopes.log_total[:, None]
            return self.with_targets(block, through_total, slopes, factors)

        return self.gradients(walk, d_logits, needs, origin)

    def gradients(
        self,
        walk: Walk,
        d_logits_of: Callable[[Block], tf.Tensor],
        needs: Needs,
        origin: tf.Tensor | None = None,
    ) -> Gradients:
        """Those of anything whose gradient for each block's `logits` is known."""
        if not any(needs):
            return Gradients(None, None, None)

        def d_products(block: Block) -> tf.Tensor:
            return block.logits_backward(d_logits_of(block))

        collector, span = collector_for(self.projection.runtime), walk.span
        blanks = collector.blank(span.rows, walk), collector.blank(span.offsets, walk)
        d_queries, *by_class = self.backpropagate(
            walk, d_products, collector, blanks, needs, origin
        )
        d_rows, d_offsets = (
            None if part is None else collector.whole(part, like)
            for part, like in zip(by_class, (span.rows, span.offsets), strict=True)
        )
        return Gradients(d_queries, d_rows, d_offsets)

    def with_targets(
        self, block: Block, d_logits: tf.Tensor, slopes: Slopes, factors: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The gradient of a block's logits, given its part through Z.

        `factors` has one for each class of the span. It scales all but the labels' own part.
        """
        if slopes.logit_sums is not None:
            d_logits = block.zero_dropped(d_logits + slopes.logit_sums[:, None])
        if factors is not None:
            d_logits *= block.part_of(factors)
        return self.add_at_labels(block, d_logits, slopes.label_logits)

    def backpropagate(
        self,
        walk: Walk,
        d_products_of: Callable[[Block], tf.Tensor],
        collector: Collector,
        collected: tuple[Collected, Collected],
        needs: Needs,
        origin: tf.Tensor | None = None,
    ) -> Gradients:
        """Multiplies out the gradient of each block's products. `collected` gets the span's.

        For the queries' gradient, the keys are measured from the `[H]` `origin`.
        """
        scorer, runtime = walk.scorer, self.projection.runtime

        def add_block(block: Block, sums: list[Collected]) -> list[Collected]:
            (d_queries, d_rows, d_offsets), d_products = sums, d_products_of(block)
            if needs.queries:
                keys = block.keys if origin is None else tf.cast(block.keys, origin.dtype) - origin
                d_queries += scorer.spread_over(d_products, keys)
            if needs.rows:
                d_keys = scorer.spread_over(d_products, walk.queries, transpose_a=True)
                d_rows = collector.write(d_rows, block, block.rows_backward(d_keys))
            if needs.offsets:
                d_offsets = collector.write(d_offsets, block, runtime.column_sums(d_products))
            return [d_queries, d_rows, d_offsets]

        start = [tf.zeros_like(self.queries), *collected]
        results = walk.fold(add_block, start, self.wanted)
        return Gradients(*(x if need else None for x, need in zip(results, needs, strict=True)))

    def at_labels(self, block: Block, matrix: tf.Tensor) -> tf.Tensor:
        """The `[L]` entries of a matrix like the logits, with 0 for a label in another block."""
        places, inside = self._find_labels(block)
        return tf.where(inside, tf.gather_nd(matrix, places), 0)

    def add_at_labels(self, block: Block, matrix: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """A matrix like the logits, plus `[L]` values for the labels that are in the block."""
        (places, inside), runtime = self._find_labels(block), self.projection.runtime
        values = tf.where(inside, values, 0)
        if not (runtime.compiled or runtime.scatters_on_host) or not self.targets.one_each:
            return runtime.add_at(matrix, places, values)
        # XLA fuses a comparison into its neighbours, but not a scatter.
        is_label = tf.equal(places[:, 1:], block.places)
        return matrix + tf.where(is_label, values[:, None], 0)

    def _find_labels(self, block: Block) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each label is among the block's logits, and whether it is there at all."""
        columns, inside = block.labels
        return tf.stack([tf.cast(self.targets.owners, tf.int64), columns], 1), inside


def with_gradients(
    values: Structure,
    queries: tf.Tensor,
    spans: Sequence[Span],
    backward: Backward,
) -> Structure:
    """`values`, whose gradient `backward` computes on each span's device.

    Of the results, only the gradient of the queries comes back from there.
    """

    def attach(number: int, span: Span) -> Structure:
        def run(_: tf.Tensor, rows: tf.Tensor, offsets: tf.Tensor) -> WithBackward:
            hidden = dataclasses.replace(span, rows=rows, offsets=offsets)
            own = tf.nest.map_structure(tf.zeros_like, values) if number else values
            return own, functools.partial(backward, number, hidden)

        return opaque_gradient(run, span.device)(queries, span.rows, span.offsets)

    parts = [attach(number, span) for number, span in enumerate(spans)]
    return tf.nest.map_structure(lambda *x: sum(x[1:], x[0]), *parts)


def no_rider(block: Block, terms: Terms, state: Structure) -> Structure:
    """For a forward pass that needs nothing but its sums."""
    return state


def _without_gradient(value: Collected) -> Collected:
    return tf.stop_gradient(value) if isinstance(value, tf.Tensor) else value
