"""How many classes beat or tie with each label, counted in the pass that makes the exact loss."""

import dataclasses
import math
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.types import RaggedLike, Size
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import Block, fastest_block_size
from sampled_seq_loss.projection.exact import exact_losses
from sampled_seq_loss.projection.exclusion import Exclusion, read_sets
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.softmax import Softmax, Terms
from sampled_seq_loss.projection.spans import Span, on_each
from sampled_seq_loss.projection.targets import Penalties, Sums, Targets
from sampled_seq_loss.search.ranks import for_comparing, label_logit_bounds

# Logits of zero have no rounding, and must still lie strictly inside the range that ties.
_LEAST_SLACK = 1e-30


class Standing(NamedTuple):
    """For each of L labels, in float64. Its rank is one from `ahead + 1` to `ahead + tied`."""

    ahead: tf.Tensor
    tied: tf.Tensor  # The label itself is one of them.
    missed: tf.Tensor  # Bool: no search could return it.
    bad: tf.Tensor  # Bool: a logit of its token is NaN, or under XLA an argument is invalid.


def standing_in_logits(logits: tf.Tensor, labels: tf.Tensor) -> Standing:
    """That of `[N]` labels among `[N, V]` logits."""
    own = tf.gather_nd(logits, tf.stack([tf.range(tf.size(labels)), labels], 1))[:, None]
    ahead, tied = (
        tf.math.count_nonzero(flags, 1, dtype=tf.float64) for flags in (logits > own, logits == own)
    )
    has_nan = tf.reduce_any(tf.math.is_nan(logits), 1)
    return Standing(ahead, tf.maximum(tied, 1), own[:, 0] == -math.inf, has_nan)


def losses_and_standing(
    tokens: Tokens, projection: Projection, penalties: Penalties, seen: RaggedLike | None
) -> tuple[tf.Tensor, Standing]:
    """The `[N]` exact losses, without a gradient, and the standing among the classes not `seen`."""
    projection = for_comparing(projection)
    left_out, missed, bad = None, tf.zeros_like(tokens.labels, tf.bool), tf.constant(False)
    if seen is not None:
        left_out, missed, bad = read_sets("seen", seen, tokens, projection.table.vocab_size)
        if (of_token := left_out.set_of_query) is not None:
            left_out = dataclasses.replace(left_out, set_of_query=tokens.per_label(of_token))
    losses, standing = _count(tokens, projection.for_ranking(), penalties, left_out)
    if not projection.scorer.is_linear:  # The loss needs other logits than the order does.
        losses = tf.stop_gradient(exact_losses(tokens, projection, penalties))
    missed, bad = standing.missed | missed, standing.bad | tf.reduce_any(bad)
    return losses, standing._replace(missed=missed, bad=bad)


def _count(
    tokens: Tokens, projection: Projection, penalties: Penalties, left_out: Exclusion | None
) -> tuple[tf.Tensor, Standing]:
    queries = tf.stop_gradient(projection.scorer.queries(tokens.hidden))
    spans = [span.without_gradient() for span in projection.spans()]
    low, high = label_logit_bounds(tokens, projection.scorer, spans, queries)
    is_finite = tf.math.is_finite(low)
    low, width = (tf.where(is_finite, x, 0) for x in (low - _LEAST_SLACK, high - low))
    width += 2 * _LEAST_SLACK

    def count_beyond(margins: tf.Tensor, without: Exclusion | None, first: Size) -> tf.Tensor:
        """`[2, L]`: the logits that are above the ties' lower and upper ends."""
        return tf.stack([_count_positive(x, without, first) for x in (margins, margins - width)])

    def add_block(block: Block, _: Terms, counts: tf.Tensor) -> tf.Tensor:
        margins = tokens.per_label(block.logits) - low
        return counts + count_beyond(margins, left_out, block.ids_of(0))

    softmax = Softmax(queries, Targets.of(tokens, projection, penalties), projection)

    def count(span: Span) -> tuple[Sums, tf.Tensor]:
        # The margins need room in the cache beside the logits.
        size = fastest_block_size(projection.runtime, projection.table.hidden_size).halved()
        start = tf.stack([tf.zeros_like(tokens.labels, tf.int64)] * 2)
        return softmax.forward(softmax.walk(span, size), add_block, start)

    all_sums, all_counts = zip(*on_each(spans, count), strict=True)
    sums, counts = Sums.merged(all_sums), sum(all_counts[1:], all_counts[0])
    # However the pass has rounded the label's own logit, the label ties with itself.
    counts -= count_beyond(sums.label_logits[:, None] - low, None, 0)
    level, ahead = tf.unstack(tf.cast(counts, tf.float64), 2)
    has_nan = tokens.per_label(tf.math.is_nan(sums.total.result()))
    standing = Standing(ahead, tf.maximum(level - ahead + 1, 1), ~is_finite[:, 0], has_nan)
    return softmax.targets.losses(sums), standing


def _count_positive(margins: tf.Tensor, without: Exclusion | None, first: Size) -> tf.Tensor:
    """For each row of margins for the ids from `first` on. On the CPU, signs beat comparisons."""
    signs = tf.sign(margins)
    balance = tf.reduce_sum(signs, 1)
    if without is not None:  # Each of those becomes -1.
        balance -= without.sums(lambda sign: sign + 1, signs, first)
    return (tf.cast(balance, tf.int64) + tf.shape(margins, tf.int64)[1]) // 2
