"""Classes that get no probability, for the whole batch or for each row."""

import dataclasses
from typing import Any

import tensorflow as tf

from sampled_seq_loss._checks import as_tensor, as_whole_numbers, refuse, require_size, size_of
from sampled_seq_loss._indexing import count_below, starts_run
from sampled_seq_loss._packing import Tokens
from sampled_seq_loss._padding import is_ignored
from sampled_seq_loss._sequences import is_ragged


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
    exclude = as_tensor("exclude", exclude, ragged=True)
    if exclude.shape.rank not in (1, 2):
        raise ValueError(f"`exclude` must be [K] or [B, K]. Received: shape {exclude.shape}.")
    per_row = exclude.shape.rank == 2
    if is_ragged(exclude):
        values, ends = exclude.values, tf.cast(exclude.row_splits, tf.int32)
        sets = count_below(ends, tf.range(tf.size(values)) + 1) - 1
        num_sets = size_of(ends, 0) - 1
    else:
        values, num_sets = tf.reshape(exclude, [-1]), size_of(exclude, 0) if per_row else 1
        sets = tf.range(tf.size(values)) // tf.maximum(tf.shape(exclude)[-1], 1)

    misfit = tf.constant(False)
    if per_row:
        misfit = require_size(
            num_sets,
            [tokens.batch_size],
            "`exclude` must be [K], or have each of the {rows} rows. Received: {actual} rows.",
            rows=tokens.batch_size,
        )
    ids, not_an_id = as_whole_numbers("exclude", values, vocab_size)
    invalid = not_an_id if ignore_class is None else not_an_id & ~is_ignored(values, ignore_class)
    invalid = refuse(
        invalid,
        f"`exclude` must hold ids in [0, V) with V={vocab_size}, or `ignore_class` as padding. "
        f"Received: {{id}}{' at row {row}' if per_row else ''}.",
        id=values,
        row=sets,
    )
    filler = tf.cast([num_sets], tf.int64) * vocab_size
    keys = tf.cast(sets, tf.int64) * vocab_size + tf.cast(ids, tf.int64)
    with tf.control_dependencies([misfit]):
        keys = tf.sort(tf.concat([tf.where(not_an_id, filler, keys), filler], 0))
    set_of_token = tokens.rows if per_row else tf.zeros([1], tf.int32)
    exclusion = Exclusion(keys, set_of_token, num_sets, vocab_size)

    faults = tf.math.unsorted_segment_sum(tf.cast(invalid, tf.int32), sets, num_sets)
    with tf.control_dependencies([misfit]):
        bad = misfit | (tf.gather(faults, set_of_token) > 0)
    bad |= tokens.refuse(
        exclusion.contains(set_of_token, tokens.labels),
        "A real token's label must not be in `exclude`. Received: {id} at row {row}, step {step}.",
        id=tokens.labels,
    )
    return exclusion, tokens.spoil(bad)
