"""The exact loss, with a gradient from the labels and a sample of the other classes.

With Z exact, a class's part of the gradient is linear in its probability. So dividing that part
by the class's chance to be kept gives an unbiased estimate, whatever the chances are.
"""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.gradients import WithBackward, opaque_gradient
from sampled_seq_loss.base.seeds import next_seed
from sampled_seq_loss.base.types import Size
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.collectors import Collected, collector_for
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.projection.softmax import Gradients, Needs, Softmax, Terms
from sampled_seq_loss.projection.spans import Span
from sampled_seq_loss.projection.targets import Penalties, Sums, Targets
from sampled_seq_loss.sampling.drawing import Sampling
from sampled_seq_loss.sampling.guided import draw_by_priority

# Gives a chance to a class whose probability underflows.
_LEAST_SQUARE = 1e-30
_KEYS_IN_ORIGIN = 256


class Guided(NamedTuple):
    """The `[N]` losses, and what a report needs to know of their sample."""

    losses: tf.Tensor
    softmax: Softmax
    kept: Span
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
    softmax = Softmax(tf.stop_gradient(queries), targets, projection)
    labels = _without_padding(tokens)

    sums, sizes = _survey(softmax, labels, _importance(tokens))
    num_sampled = sampling.size(projection.table.vocab_size, tokens)
    drawn, factors = draw_by_priority(sizes, labels, num_sampled, next_seed(sampling.seed))
    kept, log_total = projection.listed(tf.concat([drawn, labels], 0)), sums.total.result()
    factors = tf.gather(factors, kept.ids)
    origin = _typical_key(projection, sizes, num_sampled)

    @opaque_gradient
    def with_sampled_gradient(_: tf.Tensor, rows: tf.Tensor, offsets: tf.Tensor) -> WithBackward:
        walk = softmax.walk(dataclasses.replace(kept, rows=rows, offsets=offsets))

        def backward(d_losses: tf.Tensor) -> Gradients:
            gradients = softmax.backward(walk, log_total, d_losses, Needs(), factors, origin)
            if origin is None or not penalties.z_loss:
                return gradients
            # Only the z-loss keeps a token's gradient from summing to zero over its logits.
            of_origin = (d_losses * 2 * penalties.z_loss * log_total)[:, None] * origin
            return gradients._replace(queries=gradients.queries + of_origin)

        return targets.losses(sums), backward

    losses = with_sampled_gradient(queries, kept.rows, kept.offsets)
    return Guided(losses, softmax, kept.without_gradient(), log_total)


def _typical_key(projection: Projection, sizes: tf.Tensor, num_sampled: Size) -> tf.Tensor | None:
    """The mean key of the classes at the edge of the sample. It does not depend on the draw.

    A trained table's rows share a large part, which the exact gradient of the queries cancels. A
    sample's weights miss their sum a little, alike for all tokens, and would leave some of it in.
    Measuring the keys from here removes that error. A cap spoils the cancelling, and gets None.
    """
    if not projection.scorer.is_linear:
        return None
    count = tf.minimum(num_sampled + _KEYS_IN_ORIGIN, projection.table.vocab_size)
    ids = tf.math.top_k(sizes, count).indices[-_KEYS_IN_ORIGIN:]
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


def _survey(softmax: Softmax, labels: tf.Tensor, weights: tf.Tensor) -> tuple[Sums, tf.Tensor]:
    """The exact sums, and roughly the norm of each class's gradient over the tokens."""
    projection, runtime = softmax.projection, softmax.projection.runtime
    collector = collector_for(runtime)
    # A block's probabilities need Z before the pass knows it. The sum so far misses the likely
    # classes of later blocks, and most of those are labels of the batch. One more id keeps the
    # list from being empty.
    some_ids = tf.concat([labels, [tf.maximum(tf.reduce_max(labels), 0)]], 0)
    log_label_mass = _log_mass(softmax, projection.listed(some_ids).without_gradient())

    def add_squares(block: Block, terms: Terms, squares: Collected) -> Collected:
        rough_log_total = tf.maximum(terms.after.result(), log_label_mass)
        scales = tf.square(weights * tf.exp(terms.after.peak - rough_log_total))
        return collector.write(squares, block, runtime.column_sums(tf.square(terms.values), scales))

    sums, parts = softmax.no_sums(), []
    for span in projection.spans():
        walk = softmax.walk(span.without_gradient())
        blank = collector.blank(walk.span.offsets, walk)
        sums, squares = softmax.forward(walk, sums, add_squares, blank)
        parts.append(tf.stop_gradient(collector.whole(squares, span.offsets)))
    spread = softmax.targets.spread
    of_smoothing = 0 if spread is None else tf.reduce_sum(tf.square(weights * spread))
    return sums, tf.sqrt(tf.concat(parts, 0) + (of_smoothing + _LEAST_SQUARE))


def _log_mass(softmax: Softmax, span: Span) -> tf.Tensor:
    def add_block(block: Block, total: LogSumExp) -> LogSumExp:
        return total.add(block.logits)

    return tf.stop_gradient(softmax.walk(span).fold(add_block, softmax.no_sums().total).result())
