"""Arguments that hold a set of ids for the batch, or one for each of its rows."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, as_whole_numbers
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.names import quoted
from sampled_seq_loss.base.runtime import Runtime, current_runtime
from sampled_seq_loss.base.tensors import EMPTY, size_of, widen
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike, Size
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.batch.sequences import is_ragged, to_grid
from sampled_seq_loss.batch.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class IdSets:
    """R sets, in one flat list: one for the batch, or one for each of its rows."""

    ids: tf.Tensor  # int32; EMPTY for padding
    sets: tf.Tensor  # Each id's set, ascending.
    count: Size  # R
    bad: tf.Tensor  # [R], which sets are invalid
    given: DenseOrRagged

    @property
    def per_row(self) -> bool:
        return self.given.shape.rank == 2

    def of_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """The set of each of the `[N]` rows of the batch, or `[1]` if they share one."""
        return rows if self.per_row else tf.zeros([1], tf.int32)

    def bad_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Whether the set of each of `rows` is invalid, shaped as by `of_rows`."""
        return tf.gather(self.bad, self.of_rows(rows))

    def grid(self) -> tf.Tensor:
        """The `[R, K]` ids, filled up with EMPTY."""
        if is_ragged(self.given):
            return to_grid(self.given.with_values(self.ids + 1))[0] - 1
        return tf.reshape(self.ids, [self.count, size_of(self.given, -1)])


def as_rows(name: str, given: RaggedLike) -> DenseOrRagged:
    """`[B, J, K]` as `[B, J * K]`: a table looked up with `[B, T]` source ids has that shape."""
    value = as_tensor(name, given, ragged=True)
    if value.shape.rank in (1, 2):
        return value
    if value.shape.rank != 3:
        raise ValueError(
            f"{quoted(name)} must be [K], [B, K] or [B, J, K]. Received: shape {value.shape}."
        )
    if is_ragged(value):
        return value.merge_dims(1, 2)
    return tf.reshape(value, [size_of(value, 0), size_of(value, 1) * size_of(value, 2)])


def with_shared_ids(
    name: str, given: RaggedLike | None, shared: Sequence[int]
) -> RaggedLike | None:
    """`[K]` or `[B, K]` ids with `shared` in each set. What is invalid stays so, to be refused."""
    if given is None or not shared:
        return (shared or None) if given is None else given
    value = as_tensor(name, given, ragged=True)
    if value.shape.rank not in (1, 2) or value.dtype.is_bool:
        return value
    if value.dtype.is_integer:
        value = tf.cast(value, tf.int64)
    own = tf.cast(tf.constant(shared), value.dtype)
    if value.shape.rank == 1:
        return tf.concat([value, own], 0)
    if is_ragged(value) and current_runtime().compiled:  # XLA cannot join ragged rows.
        value = to_grid(value + 1)[0] - 1
    rows = value.nrows(tf.int32) if is_ragged(value) else size_of(value, 0)
    return tf.concat([value, tf.tile(own[None], [rows, 1])], 1)


def read_id_sets(
    name: str,
    given: RaggedLike,
    batch_size: Size,
    vocab_size: Size,
    runtime: Runtime,
    padding: dict[str, int | None] | None = None,
    *,
    compact: bool = False,
) -> IdSets:
    """Validates `[K]` or `[B, K]` ids, dense or ragged.

    `EMPTY` is always padding, and `padding` names further marks of it. A `compact` result may
    be shorter, and has no `grid`. That pays where one long row makes most of the batch filling.
    """
    marks = {str(EMPTY): EMPTY, **(padding or {})}
    value = as_tensor(name, given, ragged=True)
    if value.shape.rank not in (1, 2):
        raise ValueError(f"{quoted(name)} must be [K] or [B, K]. Received: shape {value.shape}.")
    values, sets, count = _flatten(value, runtime, compact and not runtime.prefers_large_ops)
    per_row, bad_shape = value.shape.rank == 2, tf.constant(False)
    if per_row:
        bad_shape = require_size(
            count,
            [batch_size],
            f"{quoted(name)} must be [K], or have each of the {{rows}} rows. "
            "Received: {actual} rows.",
            rows=batch_size,
        )
    ids, not_an_id = as_whole_numbers(name, values, vocab_size)
    invalid = not_an_id
    for mark in marks.values():
        invalid = invalid if mark is None else invalid & ~is_ignored(values, mark)
    invalid = fail_if(
        invalid,
        f"{quoted(name)} must hold ids in [0, V) with V={vocab_size}, or {' or '.join(marks)} as "
        f"padding. Received: {{id}}{' at row {row}' if per_row else ''}.",
        id=values,
        row=sets,
    )
    faults = tf.math.unsorted_segment_sum(tf.cast(invalid, tf.int32), sets, count)
    with tf.control_dependencies([bad_shape]):
        return IdSets(tf.where(not_an_id, EMPTY, ids), sets, count, bad_shape | (faults > 0), value)


def read_token_sets(
    name: str, given: RaggedLike, tokens: Tokens, vocab_size: int, *, compact: bool = False
) -> IdSets:
    """`read_id_sets` for an argument of a loss, whose `ignore_class` is padding too."""
    padding, sizes = {"`ignore_class`": tokens.source.ignore_class}, (tokens.batch_size, vocab_size)
    return read_id_sets(name, given, *sizes, tokens.runtime, padding, compact=compact)


def _flatten(
    value: DenseOrRagged, runtime: Runtime, skips_repeats: bool
) -> tuple[tf.Tensor, tf.Tensor, Size]:
    """The entries, the row of each, and the number of rows."""
    if is_ragged(value):
        ends = tf.cast(value.row_splits, tf.int32)
        rows = runtime.count_below(ends, tf.range(tf.size(value.values)) + 1) - 1
        return value.values, rows, size_of(ends, 0) - 1
    if skips_repeats and value.shape.rank == 2:
        wide = widen(value)
        is_first = tf.equal(tf.range(size_of(value, 1)), 0)
        places = tf.where(is_first | tf.not_equal(wide, tf.roll(wide, 1, 1)))
        return tf.gather_nd(value, places), tf.cast(places[:, 0], tf.int32), size_of(value, 0)
    values = tf.reshape(value, [-1])
    rows = tf.range(tf.size(values)) // tf.maximum(tf.shape(value)[-1], 1)
    return values, rows, size_of(value, 0) if value.shape.rank == 2 else 1
