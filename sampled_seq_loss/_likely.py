"""`likely`: classes that the caller expects, which are always among the candidates."""

from typing import Any

import tensorflow as tf

from sampled_seq_loss._checks import as_tensor, size_of
from sampled_seq_loss._groups import AXES, Groups
from sampled_seq_loss._id_sets import read_id_sets
from sampled_seq_loss._indexing import after_zeros
from sampled_seq_loss._internals import in_xla
from sampled_seq_loss._mixing import EMPTY
from sampled_seq_loss._packing import Tokens
from sampled_seq_loss._sequences import is_ragged, to_grid


def read_likely(
    likely: Any,
    tokens: Tokens,
    groups: Groups,
    negatives: str,
    vocab_size: int,
    ignore_class: int | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each group's `[G, K]` likely ids, with empty places, and the tokens whose ids are invalid.

    A group that spans sequences gets the ids of all sequences that have a real token.
    """
    likely = _as_rows(as_tensor("likely", likely, ragged=True))
    padding = {str(EMPTY): EMPTY, "`ignore_class`": ignore_class}
    sets = read_id_sets("likely", likely, tokens, vocab_size, padding)
    if sets.per_row and 0 in AXES[negatives]:
        if is_ragged(likely):
            grid = to_grid(likely.with_values(sets.ids - EMPTY))[0] + EMPTY
        else:
            grid = tf.reshape(sets.ids, tf.shape(likely))
        rows = groups.cells if negatives == "sequence" else groups.cells // tokens.num_steps
        return tf.gather(grid, rows), sets.bad
    ids = sets.ids
    if sets.per_row:
        real = tf.math.unsorted_segment_sum(tf.cast(tokens.real, tf.int32), tokens.rows, sets.count)
        ids = tf.where(tf.gather(after_zeros(real), sets.sets + 1) > 0, ids, EMPTY)
    if not in_xla():
        ids = tf.unique(ids).y
    return tf.tile(ids[None], [groups.count, 1]), sets.bad


def _as_rows(likely: Any) -> Any:
    """A table looked up with `[B, T]` source ids gives `[B, T, K]`."""
    if likely.shape.rank != 3:
        return likely
    if is_ragged(likely):
        return likely.merge_dims(1, 2)
    return tf.reshape(likely, [size_of(likely, 0), size_of(likely, 1) * size_of(likely, 2)])
