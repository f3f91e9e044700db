"""The negatives of one call, in the form that is scored."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.sampling.groups import Groups
from sampled_seq_loss.sampling.mixing import first_columns
from sampled_seq_loss.sampling.valid_draws import ValidDraw


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Drawn ids with their importance weights.

    Outside XLA the first copy of an id in a draw stands for all copies and the others for none,
    so a label has at most one hit to remove; a single draw has no later copies at all. Under XLA
    finding them would take a sort, so each stands for itself.
    """

    groups: Groups
    ids: tf.Tensor  # [G, S], int32
    copies: tf.Tensor  # [G, S], how many drawn ids each stands for
    weights: tf.Tensor  # [G, S], copies / expected count
    hits: tf.Tensor | None  # [L], the column of each label, or S; under XLA, None
    label_counts: tf.Tensor  # [L], expected counts
    bad: tf.Tensor  # [N], the tokens whose candidates are invalid


def merge_copies(draw: ValidDraw, tokens: Tokens, groups: Groups) -> Candidates:
    """Gives each drawn id its weight."""
    copies = tf.cast(tf.not_equal(draw.ids, EMPTY), draw.counts.dtype)
    weights, hits = copies / draw.counts, None
    # An empty place repeats an id of its draw, so that it touches no other row.
    ids = tf.where(copies > 0, draw.ids, tf.maximum(tf.reduce_max(draw.ids, 1, keepdims=True), 0))
    if not tokens.runtime.compiled:
        group_of_label = tokens.per_label(groups.of_token)
        firsts, hits = first_columns(ids, tokens.labels, group_of_label, tokens.runtime)
        width = size_of(ids, 1)
        targets = firsts + tf.range(groups.count)[:, None] * width
        copies, weights = (
            tf.reshape(tf.math.unsorted_segment_sum(x, targets, tf.size(ids)), tf.shape(ids))
            for x in (copies, weights)
        )
        if groups.slots is None:
            # With nothing to line up with, the later copies can go.
            is_first = tf.equal(firsts[0], tf.range(width))
            hits = tf.gather(tf.cumsum(tf.pad(tf.cast(is_first, tf.int32), [[1, 0]])), hits)
            kept = tf.where(is_first)[:, 0]
            ids, copies, weights = (tf.gather(x[0], kept)[None] for x in (ids, copies, weights))
    return Candidates(groups, ids, copies, weights, hits, draw.label_counts, draw.bad & tokens.real)
