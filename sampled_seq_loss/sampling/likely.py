"""`likely`: classes that the caller expects, which are always among the candidates."""

import tensorflow as tf

from sampled_seq_loss.base.indexing import after_zeros
from sampled_seq_loss.base.tensors import EMPTY
from sampled_seq_loss.base.types import RaggedLike
from sampled_seq_loss.batch.id_sets import IdSets, as_rows, read_token_sets
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.sampling.groups import AXES, Groups
from sampled_seq_loss.sampling.mixing import join
from sampled_seq_loss.sampling.valid_draws import ValidDraw


def with_likely(
    draw: ValidDraw, likely: RaggedLike, vocab_size: int, tokens: Tokens, groups: Groups
) -> ValidDraw:
    """Adds the likely ids to the draw, each with an expected count of 1."""
    sets = read_token_sets("likely", as_rows("likely", likely), tokens, vocab_size)
    bad = sets.bad_rows(tokens.rows)
    with tf.control_dependencies([bad]):
        certain = _of_groups(sets, tokens, groups)
    group_of_label = tokens.per_label(groups.of_token)
    ids, is_certain = join(certain, draw.ids, tokens.labels, group_of_label, tokens.runtime)
    counts = tf.concat([tf.ones_like(certain, draw.counts.dtype), draw.counts], 1)
    return ValidDraw(ids, tf.where(~is_certain, draw.label_counts, 1), counts, draw.bad | bad)


def _of_groups(sets: IdSets, tokens: Tokens, groups: Groups) -> tf.Tensor:
    """Each group's `[G, K]` ids, with empty places.

    A group that spans sequences gets the ids of all sequences that have a real token.
    """
    if sets.per_row and 0 in AXES[groups.negatives]:
        by_sequence = groups.negatives == "sequence"
        rows = groups.cells if by_sequence else groups.cells // tokens.num_steps
        # XLA cannot gather from the grid of an empty batch.
        return tf.gather(after_zeros(sets.grid()), rows + 1)
    ids = sets.ids
    if sets.per_row:
        real = tf.math.unsorted_segment_sum(tf.cast(tokens.real, tf.int32), tokens.rows, sets.count)
        ids = tf.where(tf.gather(after_zeros(real), sets.sets + 1) > 0, ids, EMPTY)
    if not tokens.runtime.compiled:
        ids = tf.unique(ids).y
    return tf.tile(ids[None], [groups.count, 1])
