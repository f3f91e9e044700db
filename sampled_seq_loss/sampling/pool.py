"""The classes that the default sampler scores: all of them, or a part of a costly table."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.indexing import starts_run
from sampled_seq_loss.base.seeds import uniform
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.table import Table

# Rows in their order are read several times as fast as scattered ones.
_MOST_IN_ORDER, _SCATTERED = 2**18, 2**16
_POOLED_PER_DRAWN = 2


@dataclasses.dataclass(frozen=True)
class Pool:
    """C classes: the batch's labels, and one at random from each run of equally many ids.

    A frequent class is among the labels, and the random ones stand for the rest of their runs.
    """

    ids: tf.Tensor  # [C]
    stands_for: tf.Tensor  # [C], 1 for a label, the length of a run, or 0 for a repeat
    label_at: tf.Tensor  # [L]


def choose_pool(table: Table, tokens: Tokens, num_sampled: int, seed: tf.Tensor) -> Pool | None:
    """None for the whole table."""
    vocab_size, size = table.vocab_size, _POOLED_PER_DRAWN * num_sampled
    if table.is_stored:
        size = vocab_size if vocab_size <= _MOST_IN_ORDER else max(size, _SCATTERED)
    if (run := vocab_size // size) < 2:
        return None
    with tokens.runtime.on_host():
        starts = tf.range(-(-vocab_size // run), dtype=tf.int64) * run
        drawn = starts + tf.cast(uniform(tf.shape(starts), seed) * run, tf.int64)
        # Padding sorts last, as the id V. One more keeps the list from being empty.
        labels = tf.where(tokens.real_labels(), tokens.labels, vocab_size)
        labels = tf.sort(tf.pad(labels, [[0, 1]], constant_values=vocab_size))
        is_label = starts_run(labels) & (labels < vocab_size)
        ids = tf.minimum(labels, vocab_size - 1)
        was_drawn = is_label & tf.equal(tf.gather(drawn, ids // run), tf.cast(ids, tf.int64))
        repeats = tf.scatter_nd(ids[:, None] // run, tf.cast(was_drawn, tf.int32), tf.shape(drawn))
        is_drawn = tf.equal(repeats, 0) & (drawn < vocab_size)
        return Pool(
            ids=tf.concat([ids, tf.cast(tf.minimum(drawn, vocab_size - 1), tf.int32)], 0),
            stands_for=tf.concat([tf.where(is_label, 1, 0), tf.where(is_drawn, run, 0)], 0),
            label_at=tokens.runtime.count_below(labels, tokens.labels),
        )
