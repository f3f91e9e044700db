"""Classes that get no probability, for the whole batch or for each row."""

import dataclasses
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.indexing import count_below, starts_run
from sampled_seq_loss.batch.id_sets import read_id_sets
from sampled_seq_loss.batch.packing import Tokens


@dataclasses.dataclass(frozen=True)
class Exclusion:
    """R sets of ids: one for the batch, or one for each of its rows."""

    keys: tf.Tensor  # `set * V + id`, ascending; ends in at least one filler, `R * V`
    set_of_token: tf.Tensor  # [N], or [1] if there is one set
    num_sets: Any
    vocab_size: int

    def contains(self, sets: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Whether each id is in its set. The arguments broadcast."""
        wanted = tf.cast(sets, tf.int64) * self.vocab_size + tf.cast(ids, tf.int64)
        return tf.equal(tf.gather(self.keys, count_below(self.keys, wanted)), wanted)

    def among(self, ids: tf.Tensor, group_of_token: tf.Tensor) -> tf.Tensor:
        """Which of its group's `[G, S]` ids each token excludes: `[N, S]`, or `[1, S]` for all."""
        if ids.shape.as_list()[0] != 1:
            return self.contains(self.set_of_token[:, None], tf.gather(ids, group_of_token))
        return tf.gather(self.contains(tf.range(self.num_sets)[:, None], ids), self.set_of_token)

    def count(self) -> tf.Tensor:
        """How many classes each token excludes: `[N]`, or `[1]` for all tokens."""
        sets = self.keys // self.vocab_size
        first_copies = tf.cast(starts_run(self.keys), tf.int32)
        counts = tf.math.unsorted_segment_sum(first_copies, sets, self.num_sets + 1)
        return tf.gather(counts, self.set_of_token)

    def block(self, first: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        """Which of `width` ids from `first` on each token excludes. Scattering beats searching."""
        sets = tf.cast(self.keys // self.vocab_size, tf.int32)
        columns = tf.cast(self.keys % self.vocab_size, tf.int32) - first
        inside = tf.cast((columns >= 0) & (columns < width), tf.int32)
        places = tf.stack([sets, columns * inside], 1)
        marks = tf.scatter_nd(places, inside, [self.num_sets + 1, width])
        return tf.gather(marks > 0, self.set_of_token)


def read_exclusion(
    exclude: Any, tokens: Tokens, vocab_size: int, ignore_class: int | None
) -> tuple[Exclusion | None, Tokens]:
    """Validates `exclude`, and refuses the tokens whose label it holds."""
    if exclude is None:
        return None, tokens
    padding = {"`ignore_class`": ignore_class}
    sets = read_id_sets("exclude", exclude, tokens.rows, tokens.batch_size, vocab_size, padding)
    filler = tf.cast([sets.count], tf.int64) * vocab_size
    keys = tf.cast(sets.sets, tf.int64) * vocab_size + tf.cast(sets.ids, tf.int64)
    keys = tf.sort(tf.concat([tf.where(sets.ids < 0, filler, keys), filler], 0))
    exclusion = Exclusion(keys, sets.of_token, sets.count, vocab_size)
    set_of_label = tokens.per_label(sets.of_token) if sets.per_row else sets.of_token
    bad = sets.bad | tokens.refuse(
        exclusion.contains(set_of_label, tokens.labels),
        "A real token's label must not be in `exclude`. Received: {id} at row {row}, step {step}.",
        id=tokens.labels,
    )
    return exclusion, tokens.spoil(bad)
