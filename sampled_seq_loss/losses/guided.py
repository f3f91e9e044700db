"""The exact loss, with a gradient from the labels and a sample of the other classes.

With Z exact, a class's part of the gradient is linear in its probability. So dividing that part
by the class's chance to be kept gives an unbiased estimate, whatever the chances are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.seeds import next_seed
from sampled_seq_loss.base.types import Size
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.collectors import Collected, collector_for
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.projection.softmax import Gradients, Needs, Softmax, Terms, with_gradients
from sampled_seq_loss.projection.spans import ListedSpan, Span, on_each
from sampled_seq_loss.projection.targets import Penalties, Sums, Targets
from sampled_seq_loss.sampling.drawing import Sampling
from sampled_seq_loss.sampling.guided import draw_by_priority, highest

# Gives a chance to a class whose probability underflows.
_LEAST_SQUARE = 1e-30
_KEYS_IN_ORIGIN = 256


class Guided(NamedTuple):
    """The `[N]` losses, and what a report needs to know of their sample."""

    losses: tf.Tensor
    softmax: Softmax
    kept: list[Span]
    log_total: tf.Tensor

    def coverage(self) -> tf.Tensor:
        """The `[N]` shares of the probability that lie on the kept classes."""
        return tf.exp(_log_mass(self.softmax, self.kept) - self.log_total)


def guided_losses(
    tokens: Tokens, projection: Projection, sampling: Sampling, penalties: Penalties
) -> Guided:
    """Scores all classes, draws some of them, and ties the gradient to those."""
    # Reading rows of a variable while the pass holds all of them would make TensorFlow copy it.
    projection = projection.read_once()
    queries = projection.scorer.queries(tokens.hidden)
    targets = Targets.of(tokens, projection, penalties)
    spans = [span.without_gradient() for span in projection.spans()]
    softmax = Softmax(tf.stop_gradient(queries), targets, projection).for_training(spans)
    labels = _without_padding(tokens)

    sums, sizes = _survey(softmax, spans, labels, _importance(tokens))
    num_sampled = sampling.size(projection.table.vocab_size, tokens)
    drawn, weights = draw_by_priority(spans, sizes, labels, num_sampled, next_seed(sampling.seed))
    kept, log_total = projection.listed(tf.concat([drawn, labels], 0)), sums.total.result()
    if len(kept) < len(spans):
        weights = [tf.concat(weights, 0)]
    factors = on_each(kept, _factors, spans[: len(kept)], weights)
    origin = _typical_key(projection, spans, sizes, num_sampled)

    def backward(number: int, span: Span, d_losses: tf.Tensor) -> Gradients:
        walk = softmax.walk(span)
        gradients = softmax.backward(walk, log_total, d_losses, Needs(), factors[number], origin)
        if origin is None or not penalties.z_loss or number:
            return gradients
        # Only the z-loss keeps a token's gradient from summing to zero over its logits.
        of_origin = (d_losses * 2 * penalties.z_loss * log_total)[:, None] * origin
        return gradients._replace(queries=gradients.queries + of_origin)

    losses = with_gradients(targets.losses(sums), queries, kept, backward)
    return Guided(losses, softmax, [span.without_gradient() for span in kept], log_total)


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


def _without_padding(tokens: Tokens) -> tf.Tensor:
    """The labels, where those of padding repeat a real one, so that they keep no other class."""
    return tf.where(tokens.real_labels(), tokens.labels, tf.reduce_max(tokens.labels))


def _importance(tokens: Tokens) -> tf.Tensor:
    """The `[N]` sizes of the tokens' weights, of which the largest is 1."""
    weights = tf.stop_gradient(tf.abs(tokens.pick(tokens.weights)))
    weights = tf.where(tf.math.is_finite(weights), weights, 0)
    return tf.math.divide_no_nan(weights, tf.reduce_max(weights))


def _survey(
    softmax: Softmax, spans: Sequence[Span], labels: tf.Tensor, weights: tf.Tensor
) -> tuple[Sums, list[tf.Tensor]]:
    """The exact sums, and for each span roughly the norm of each class's gradient."""
    projection, runtime = softmax.projection, softmax.projection.runtime
    collector, spread = collector_for(runtime), softmax.targets.spread
    of_smoothing = 0 if spread is None else tf.reduce_sum(tf.square(weights * spread))
    # A block's probabilities need Z before the pass knows it. The sum so far misses the likely
    # classes of other blocks, and most of those are labels of the batch. One more id keeps the
    # list from being empty.
    some_ids = tf.concat([labels, [tf.maximum(tf.reduce_max(labels), 0)]], 0)
    log_label_mass = _log_mass(softmax, [x.without_gradient() for x in projection.listed(some_ids)])

    def add_squares(block: Block, terms: Terms, squares: Collected) -> Collected:
        rough_log_total = tf.maximum(terms.after.result(), log_label_mass)
        scales = tf.square(weights * tf.exp(terms.after.peak - rough_log_total))
        return collector.write(squares, block, runtime.column_sums(tf.square(terms.values), scales))

    def survey(span: Span) -> tuple[Sums, tf.Tensor]:
        walk = softmax.walk(span)
        sums, squares = softmax.forward(walk, add_squares, collector.blank(span.offsets, walk))
        squares = tf.stop_gradient(collector.whole(squares, span.offsets))
        return sums, tf.sqrt(squares + (of_smoothing + _LEAST_SQUARE))

    sums, sizes = zip(*on_each(spans, survey), strict=True)
    return Sums.merged(sums), list(sizes)


def _log_mass(softmax: Softmax, spans: Sequence[Span]) -> tf.Tensor:
    def add_block(block: Block, total: LogSumExp) -> LogSumExp:
        return total.add(block.logits)

    totals = on_each(spans, lambda span: softmax.walk(span).fold(add_block, softmax.no_total()))
    return tf.stop_gradient(LogSumExp.merged(totals).result())
