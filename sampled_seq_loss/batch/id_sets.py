"""Arguments that hold a set of ids for the batch, or one for each of its rows."""

import dataclasses
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, as_whole_numbers, refuse, require_size, size_of
from sampled_seq_loss.base.indexing import count_below
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.batch.sequences import is_ragged, to_grid
from sampled_seq_loss.sampling.mixing import EMPTY


@dataclasses.dataclass(frozen=True)
class IdSets:
    """R sets, in one flat list."""

    ids: tf.Tensor  # int32; -1 for padding
    sets: tf.Tensor  # Each id's set, ascending.
    count: Any  # R
    per_row: bool
    of_token: tf.Tensor  # [N], or [1] if there is one set for the batch
    bad: tf.Tensor  # Like `of_token`: whose set is invalid.
    given: Any

    def grid(self) -> tf.Tensor:
        """The `[R, K]` ids, filled up with -1."""
        if is_ragged(self.given):
            return to_grid(self.given.with_values(self.ids + 1))[0] - 1
        return tf.reshape(self.ids, [self.count, size_of(self.given, -1)])


def as_rows(name: str, value: Any) -> Any:
    """`[B, J, K]` as `[B, J * K]`: a table looked up with `[B, T]` source ids has that shape."""
    value = as_tensor(name, value, ragged=True)
    if value.shape.rank in (1, 2):
        return value
    if value.shape.rank != 3:
        raise ValueError(
            f"`{name}` must be [K], [B, K] or [B, J, K]. Received: shape {value.shape}."
        )
    if is_ragged(value):
        return value.merge_dims(1, 2)
    return tf.reshape(value, [size_of(value, 0), size_of(value, 1) * size_of(value, 2)])


def read_id_sets(
    name: str,
    value: Any,
    rows: tf.Tensor,
    batch_size: Any,
    vocab_size: int,
    padding: dict[str, int | None] | None = None,
) -> IdSets:
    """Validates `[K]` or `[B, K]` ids, dense or ragged, for tokens in the `[N]` `rows`.

    `EMPTY` is always padding, and `padding` names further marks of it.
    """
    padding = {str(EMPTY): EMPTY, **(padding or {})}
    value = as_tensor(name, value, ragged=True)
    if value.shape.rank not in (1, 2):
        raise ValueError(f"`{name}` must be [K] or [B, K]. Received: shape {value.shape}.")
    per_row = value.shape.rank == 2
    if is_ragged(value):
        values, ends = value.values, tf.cast(value.row_splits, tf.int32)
        sets, count = count_below(ends, tf.range(tf.size(values)) + 1) - 1, size_of(ends, 0) - 1
    else:
        values, count = tf.reshape(value, [-1]), size_of(value, 0) if per_row else 1
        sets = tf.range(tf.size(values)) // tf.maximum(tf.shape(value)[-1], 1)

    misfit = tf.constant(False)
    if per_row:
        misfit = require_size(
            count,
            [batch_size],
            f"`{name}` must be [K], or have each of the {{rows}} rows. Received: {{actual}} rows.",
            rows=batch_size,
        )
    ids, not_an_id = as_whole_numbers(name, values, vocab_size)
    invalid = not_an_id
    for mark in padding.values():
        invalid = invalid if mark is None else invalid & ~is_ignored(values, mark)
    invalid = refuse(
        invalid,
        f"`{name}` must hold ids in [0, V) with V={vocab_size}, or {' or '.join(padding)} as "
        f"padding. Received: {{id}}{' at row {row}' if per_row else ''}.",
        id=values,
        row=sets,
    )
    of_token = rows if per_row else tf.zeros([1], tf.int32)
    faults = tf.math.unsorted_segment_sum(tf.cast(invalid, tf.int32), sets, count)
    with tf.control_dependencies([misfit]):
        bad = misfit | (tf.gather(faults, of_token) > 0)
        return IdSets(tf.where(not_an_id, -1, ids), sets, count, per_row, of_token, bad, value)
