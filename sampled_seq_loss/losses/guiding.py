"""A sample of the classes for a gradient, drawn by what a pass over all of them has seen.

With Z exact, a class's part of the gradient is linear in its probability. So dividing that part
by the class's chance to be kept gives an unbiased estimate, whatever the chances are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.seeds import next_seed
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Size
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import Block, Walk
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.projection.softmax import Terms
from sampled_seq_loss.projection.spans import ListedSpan, Span, on_each
from sampled_seq_loss.sampling.drawing import Sampling
from sampled_seq_loss.sampling.guided import draw_by_priority, highest

# Gives a chance to a class whose probability underflows.
_LEAST_SQUARE = 1e-30
_KEYS_IN_ORIGIN = 256


class Sample(NamedTuple):
    """The classes that get a gradient."""

    kept: list[ListedSpan]
    factors: list[tf.Tensor]  # For each class of each span, one over its chance to be kept.
    origin: tf.Tensor | None  # See `_typical_key`.


class Guide:
    """Sizes the classes during a forward pass, and then draws by their sizes."""

    def __init__(self, tokens: Tokens, projection: Projection, certain: tf.Tensor) -> None:
        """The `certain` ids are kept in any case. The table must have been `read_once`."""
        self._tokens, self._projection, self._certain = tokens, projection, certain
        weights = tf.stop_gradient(tf.abs(tokens.pick(tokens.weights)))
        weights = tf.where(tf.math.is_finite(weights), weights, 0)
        self.weights = tf.math.divide_no_nan(weights, tf.reduce_max(weights))  # [N], up to 1
        # One more id keeps the list from being empty.
        some_ids = tf.concat([certain, [tf.maximum(tf.reduce_max(certain), 0)]], 0)
        self._likely = [span.without_gradient() for span in projection.listed(some_ids)]

    def sizer(self, walk: Callable[[Span], Walk]) -> Callable[[Terms], tf.Tensor]:
        """For a block of such walks, each class's rough sum of squared, weighted probabilities.

        Those need Z before the pass knows it. The sum so far misses the likely classes of other
        blocks, and most of those are among the certain ones.
        """
        least = log_mass(walk, self._likely, self.weights)

        def squares(terms: Terms) -> tf.Tensor:
            rough_log_total = tf.maximum(terms.after.result(), least)
            scales = tf.square(self.weights * tf.exp(terms.after.peak - rough_log_total))
            return self._projection.runtime.column_sums(tf.square(terms.values), scales)

        return squares

    def draw(
        self, spans: Sequence[Span], squares: Sequence[tf.Tensor], sampling: Sampling
    ) -> Sample:
        """By the roots of each span's `squares`."""
        projection, certain = self._projection, self._certain
        sizes = on_each(spans, lambda _, x: tf.sqrt(tf.stop_gradient(x) + _LEAST_SQUARE), squares)
        size = sampling.size(projection.table.vocab_size, self._tokens)
        drawn, weights = draw_by_priority(spans, sizes, certain, size, next_seed(sampling.seed))
        kept = projection.listed(tf.concat([drawn, certain], 0))
        if len(kept) < len(spans):
            weights = [tf.concat(weights, 0)]
        factors = on_each(kept, _factors, spans[: len(kept)], weights)
        return Sample(kept, factors, _typical_key(projection, spans, sizes, size))


def real_ids(ids: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """`ids`, where those of padding repeat a real one, so that they keep no other class."""
    return tf.where(real, ids, tf.reduce_max(ids))


def log_mass(walk: Callable[[Span], Walk], spans: Sequence[Span], like: tf.Tensor) -> tf.Tensor:
    """The log of the spans' part of Z, with the `[N]` shape and the type of `like`."""

    def add_block(block: Block, total: LogSumExp) -> LogSumExp:
        return total.add(tf.cast(block.logits, like.dtype))

    start = LogSumExp.empty(size_of(like, 0), like.dtype)
    totals = on_each(spans, lambda span: walk(span).fold(add_block, start))
    return tf.stop_gradient(LogSumExp.merged(totals).result())


def _factors(kept: ListedSpan, span: Span, weights: tf.Tensor) -> tf.Tensor:
    """Those of the kept classes, among the `weights` from the span's first id on."""
    return tf.gather(weights, tf.minimum(kept.ids - span.first, tf.size(weights) - 1))


def _typical_key(
    projection: Projection, spans: Sequence[Span], sizes: Sequence[tf.Tensor], num_sampled: Size
) -> tf.Tensor | None:
    """The mean key of the classes at the edge of the sample. It does not depend on the draw.

    A trained table's rows share a large part, which the exact gradient of the queries cancels. A
    sample's weights miss their sum a little, alike for all tokens, and would leave some of it in.
    Measuring the keys from here removes that error. A cap spoils the cancelling, and gets None.
    """
    if not projection.scorer.is_linear:
        return None
    count = tf.minimum(num_sampled + _KEYS_IN_ORIGIN, projection.table.vocab_size)
    ids = highest(spans, sizes, count)[1][-_KEYS_IN_ORIGIN:]
    rows, _ = projection.table.read(ids, projection.scorer.dtype)
    return tf.stop_gradient(tf.reduce_mean(projection.scorer.keys(rows), 0))
