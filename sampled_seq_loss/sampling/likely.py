"""`likely`: classes that the caller expects, which are always among the candidates."""

from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.indexing import after_zeros
from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.batch.id_sets import as_rows, read_id_sets
from sampled_seq_loss.batch.packing import Tokens
from sampled_seq_loss.sampling.groups import AXES, Groups
from sampled_seq_loss.sampling.mixing import EMPTY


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
    padding = {"`ignore_class`": ignore_class}
    sets = read_id_sets(
        "likely", as_rows("likely", likely), tokens.rows, tokens.batch_size, vocab_size, padding
    )
    if sets.per_row and 0 in AXES[negatives]:
        rows = groups.cells if negatives == "sequence" else groups.cells // tokens.num_steps
        return tf.gather(sets.grid(), rows), sets.bad
    ids = sets.ids
    if sets.per_row:
        real = tf.math.unsorted_segment_sum(tf.cast(tokens.real, tf.int32), tokens.rows, sets.count)
        ids = tf.where(tf.gather(after_zeros(real), sets.sets + 1) > 0, ids, EMPTY)
    if not in_xla():
        ids = tf.unique(ids).y
    return tf.tile(ids[None], [groups.count, 1]), sets.bad
