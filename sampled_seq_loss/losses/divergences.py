"""The divergences between a student's softmax and a teacher's, a block of both at a time.

With the logits s and t, and their softmaxes q and p, the gradient for s is:

    forward          q - p
    reverse          q * (s - t - mean), with the mean of s - t under q
    jensen_shannon   q * (r - mean) / 2, with r = log(2q / (p + q)), and its mean under q
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.guards import any_fault, fail_if, nan_where
from sampled_seq_loss.base.types import Divergence
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.guiding import Guide, Sample
from sampled_seq_loss.projection.blocks import Block, BlockSize, Walk, fastest_block_size
from sampled_seq_loss.projection.collectors import Collected, collector_for
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.projection.softmax import (
    Gradients,
    Needs,
    Softmax,
    Terms,
    weighted_mean,
    with_gradients,
)
from sampled_seq_loss.projection.spans import Span, on_each
from sampled_seq_loss.projection.targets import Penalties, Targets
from sampled_seq_loss.projection.teachers import PackedTeacher
from sampled_seq_loss.sampling.drawing import Sampling

_LEAST_WIDTH = 256
# From a block's `[N, width]` logits of the student and of the teacher, to a matrix like them.
_OfBoth = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class _Compared(NamedTuple):
    """The result of the first pass."""

    own_total: tf.Tensor  # [N], the student's log Z
    other_total: tf.Tensor
    mean_gap: tf.Tensor  # [N], of t - s under p; or if reversed, of s - t under q
    squares: Sequence[tf.Tensor]  # For a `Guide`.


class _Pair(NamedTuple):
    """Both sides, in blocks that line up."""

    student: Softmax
    teacher: PackedTeacher

    def block_size(self) -> BlockSize:
        """A dozen matrices of a block are alive at once, so many tokens get narrower blocks."""
        projection = self.student.projection
        size = fastest_block_size(projection.runtime, projection.table.hidden_size).halved()
        return size._replace(least=min(size.least, _LEAST_WIDTH))

    def walks(self, span: Span) -> tuple[Walk, Callable[[Block], tf.Tensor]]:
        """The student's pass, and the function from one of its blocks to the teacher's logits."""
        other, dtype = self.teacher.walk(span, self.block_size()), self.student.queries.dtype
        walk = self.student.walk(span, self.block_size())
        return walk, lambda block: tf.cast(Block(other, block.index).logits, dtype)

    def compare(self, spans: Sequence[Span], reverse: bool, guide: Guide | None) -> _Compared:
        student, collector = self.student, collector_for(self.student.projection.runtime)
        walks = (
            lambda span: student.walk(span, self.block_size()),
            lambda span: self.teacher.walk(span, self.block_size()),
        )
        sizers = [] if guide is None else [*map(guide.sizer, walks)]

        def forward(span: Span) -> tuple[LogSumExp, LogSumExp, tf.Tensor, tf.Tensor | None]:
            walk, teachers_logits = self.walks(span)

            def add_teacher(
                block: Block, own: Terms, state: tuple[LogSumExp, tf.Tensor, Collected]
            ) -> tuple[LogSumExp, tf.Tensor, Collected]:
                (total, gaps, squares), logits = state, teachers_logits(block)
                gap = block.logits - logits if reverse else logits - block.logits
                with tf.control_dependencies([gap]):
                    other = Terms.of(logits, total)
                gaps = (own if reverse else other).add_weighted(gaps, gap)
                if sizers:
                    squares = collector.write(squares, block, sizers[0](own) + sizers[1](other))
                return other.after, gaps, squares

            blank = collector.blank(span.offsets, walk) if sizers else ()
            start = student.no_total(), student.no_total().mass, blank
            sums, (total, gaps, squares) = student.forward(walk, add_teacher, start)
            return (
                sums.total,
                total,
                gaps,
                collector.whole(squares, span.offsets) if sizers else None,
            )

        own, other, gaps, squares = zip(*on_each(spans, forward), strict=True)
        own_total, other_total = (LogSumExp.merged(parts).result() for parts in (own, other))
        return _Compared(
            own_total, other_total, weighted_mean(own if reverse else other, gaps), squares
        )

    def sums(self, spans: Sequence[Span], functions: Sequence[_OfBoth]) -> list[tf.Tensor]:
        """The `[N]` sums over all classes of each function."""

        def over(span: Span) -> list[tf.Tensor]:
            walk, teachers_logits = self.walks(span)

            def add_block(block: Block, sums: list[tf.Tensor]) -> list[tf.Tensor]:
                logits = block.logits, teachers_logits(block)
                pairs = zip(sums, functions, strict=True)
                return [x + tf.reduce_sum(function(*logits), 1) for x, function in pairs]

            return walk.fold(add_block, [self.student.no_total().mass] * len(functions))

        return [tf.stop_gradient(tf.add_n(x)) for x in zip(*on_each(spans, over), strict=True)]


def divergences(
    kind: Divergence,
    tokens: Tokens,
    projection: Projection,
    teacher: PackedTeacher,
    sampling: Sampling | None,
    certain: tf.Tensor,
) -> tf.Tensor:
    """The `[N]` exact values. With `sampling`, a sample and the `certain` ids give the gradient."""
    projection = projection if sampling is None else projection.read_once()
    queries, spans = projection.scorer.queries(tokens.hidden), projection.spans()
    needs, constant = (
        Needs.recorded(queries, spans).or_later(),
        [x.without_gradient() for x in spans],
    )
    targets = Targets.of(tokens, projection, Penalties())
    pair = _Pair(Softmax(tf.stop_gradient(queries), targets, projection), teacher)
    guide = None if sampling is None else Guide(tokens, projection, certain)
    compared = pair.compare(constant, kind == "reverse", guide)
    values, slopes = _KINDS[kind](compared, pair, constant)
    sample: Sample | None = None
    if guide is not None and sampling is not None:
        sample = guide.draw(constant, compared.squares, sampling)

    def backward(number: int, span: Span, d_values: tf.Tensor) -> Gradients:
        walk, teachers_logits = pair.walks(span)

        def d_logits(block: Block) -> tf.Tensor:
            found = slopes(block.logits, teachers_logits(block)) * d_values[:, None]
            return found if sample is None else found * block.part_of(sample.factors[number])

        return pair.student.gradients(walk, d_logits, needs, sample and sample.origin)

    has_no_class = fail_if(
        tokens.real & (tf.minimum(compared.own_total, compared.other_total) <= values.dtype.min),
        "Each side must have a class that is not excluded. Received: none at row {row}, "
        "step {step}.",
        row=tokens.rows,
        step=tokens.steps,
    )
    values = with_gradients(values, queries, spans if sample is None else sample.kept, backward)
    return nan_where(values, any_fault(has_no_class))


def _forward(found: _Compared, pair: _Pair, spans: Sequence[Span]) -> tuple[tf.Tensor, _OfBoth]:
    def slopes(own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        return _softmax(own, found.own_total) - _softmax(other, found.other_total)

    return found.mean_gap + (found.own_total - found.other_total), slopes


def _reverse(found: _Compared, pair: _Pair, spans: Sequence[Span]) -> tuple[tf.Tensor, _OfBoth]:
    def slopes(own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        return _times_softmax(own - other - found.mean_gap[:, None], own, found.own_total)

    return found.mean_gap - (found.own_total - found.other_total), slopes


def _jensen_shannon(
    found: _Compared, pair: _Pair, spans: Sequence[Span]
) -> tuple[tf.Tensor, _OfBoth]:
    """The mixture needs both sides' Z, so this takes a further pass."""
    shift = (found.own_total - found.other_total)[:, None]

    def of_student(own: tf.Tensor, other: tf.Tensor, mean: tf.Tensor | float = 0) -> tf.Tensor:
        ratios = math.log(2) - tf.math.softplus(other - own + shift)
        return _times_softmax(ratios - mean, own, found.own_total)

    def of_teacher(own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        ratios = math.log(2) - tf.math.softplus(own - other - shift)
        return _times_softmax(ratios, other, found.other_total)

    mean, teachers_mean = pair.sums(spans, [of_student, of_teacher])
    return (mean + teachers_mean) / 2, lambda own, other: of_student(own, other, mean[:, None]) / 2


def _softmax(logits: tf.Tensor, log_total: tf.Tensor) -> tf.Tensor:
    return tf.exp(logits - log_total[:, None])


def _times_softmax(numbers: tf.Tensor, logits: tf.Tensor, log_total: tf.Tensor) -> tf.Tensor:
    """Zero for a class without probability, whose number is not finite."""
    return tf.math.multiply_no_nan(numbers, _softmax(logits, log_total))


_KINDS = {"forward": _forward, "reverse": _reverse, "jensen_shannon": _jensen_shannon}
