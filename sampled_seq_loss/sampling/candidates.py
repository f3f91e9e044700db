"""The negatives of one call, in the form that is scored."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.tensors import EMPTY, size_of, sizes_of
from sampled_seq_loss.base.types import Flag
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.sampling.groups import Groups
from sampled_seq_loss.sampling.mixing import first_columns
from sampled_seq_loss.sampling.valid_draws import ValidDraw


class Distinct(NamedTuple):
    """The U ids among the candidates and the labels, so that each row is read once."""

    ids: tf.Tensor  # [U]
    drawn_at: tf.Tensor  # [G, S], where each candidate is among them
    label_at: tf.Tensor  # [L]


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
    hits: tf.Tensor | None  # [L], the column of each label, or S or more; under XLA, None
    label_counts: tf.Tensor  # [L], expected counts
    bad: Flag  # [N], the tokens whose candidates are invalid
    distinct: Distinct


def merge_copies(draw: ValidDraw, tokens: Tokens, groups: Groups) -> Candidates:
    """Gives each drawn id its weight."""
    ids, copies, runtime = draw.ids, tf.ones_like(draw.counts), tokens.runtime
    if not draw.is_full:
        copies = tf.cast(tf.not_equal(ids, EMPTY), copies.dtype)
        # An empty place repeats an id of its draw, so that it touches no other row.
        ids = tf.where(copies > 0, ids, tf.maximum(tf.reduce_max(ids, 1, keepdims=True), 0))
    weights, hits = copies / draw.counts, None
    distinct = _find_distinct(ids, tokens)
    if not runtime.compiled:
        if groups.slots is None:
            # The drawn ids lead the distinct ones. With nothing to line up with, the copies go.
            firsts, width = distinct.drawn_at, tf.reduce_max(distinct.drawn_at) + 1
            distinct = distinct._replace(drawn_at=tf.expand_dims(tf.range(width), 0))
            ids, hits = tf.gather(distinct.ids, distinct.drawn_at), distinct.label_at
        else:
            group_of_label = tokens.per_label(groups.of_token)
            firsts, hits = first_columns(ids, tokens.labels, group_of_label, runtime)
            firsts += tf.range(groups.count)[:, None] * size_of(ids, 1)
        size, shape = tf.size(ids), tf.shape(ids)
        copies, weights = (
            tf.reshape(tf.math.unsorted_segment_sum(x, firsts, size), shape)
            for x in (copies, weights)
        )
    bad = draw.bad if draw.bad is False else draw.bad & tokens.real
    return Candidates(groups, ids, copies, weights, hits, draw.label_counts, bad, distinct)


def _find_distinct(drawn: tf.Tensor, tokens: Tokens) -> Distinct:
    flat = tf.reshape(drawn, [-1])
    ids, places = tokens.runtime.distinct(tf.concat([flat, tokens.labels], 0))
    drawn_at, label_at = tf.split(places, [size_of(flat, 0), -1])
    return Distinct(ids, tf.reshape(drawn_at, sizes_of(drawn)), label_at)
