"""The classes that a search may pick: the table or a shortlist, less the excluded ones."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import is_integer, size_of, type_of_sums
from sampled_seq_loss.base.indexing import add_at, count_below
from sampled_seq_loss.batch.id_sets import IdSets, as_rows, read_id_sets
from sampled_seq_loss.projection.blocks import BlockSize, over_blocks
from sampled_seq_loss.projection.logits import Scoring, drop
from sampled_seq_loss.projection.table import Table, first_ids
from sampled_seq_loss.sampling.mixing import EMPTY

# The same under XLA, so that a seed draws the same there.
_BLOCK = BlockSize(logits=2**21, least=1024, most=2**16, multiple=64)


@dataclasses.dataclass(frozen=True)
class Block:
    """The `[N, C]` logits of some classes, ascending by id, and minus infinity where dropped."""

    logits: tf.Tensor
    ids_of: Callable[[tf.Tensor], tf.Tensor]  # From `[N, K]` columns.


@dataclasses.dataclass(frozen=True)
class _Part:
    """Classes for all B rows of the batch, or for each."""

    rows: tf.Tensor  # [C, H] or [B, C, H]
    offsets: tf.Tensor  # [1, C] or [B, C]
    first: int = 0  # Without `ids`, they count up from this.
    ids: tf.Tensor | None = None  # Like `offsets`, ascending; V fills the spare places.

    @property
    def per_row(self) -> bool:
        return self.rows.shape.rank == 3

    def columns_of(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Where each id first stands in its row of the batch, or a column outside the part."""
        if self.ids is None:
            return ids - self.first
        rows = rows if self.per_row else tf.zeros_like(rows)
        keys = tf.reshape(_keys(tf.range(size_of(self.ids, 0))[:, None], self.ids), [-1])
        wanted = _keys(rows, ids)
        places = tf.minimum(count_below(keys, wanted), tf.size(keys) - 1)
        return tf.where(tf.gather(keys, places) == wanted, places % size_of(self.ids, 1), EMPTY)

    def ids_of(self, columns: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        if self.ids is None:
            return columns + self.first
        starts = rows[:, None] * size_of(self.ids, 1) if self.per_row else 0
        return tf.gather(tf.reshape(self.ids, [-1]), starts + columns)


def _keys(rows: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    return tf.cast(rows, tf.int64) * 2**32 + tf.cast(ids, tf.int64)


@dataclasses.dataclass(frozen=True)
class Choices:
    """Parts whose ids ascend from one to the next."""

    parts: list[_Part]
    excluded: IdSets | None  # Those for each row. Those of the whole batch are in the offsets.
    scoring: Scoring
    dtype: tf.DType
    bad: tf.Tensor  # [B], the rows whose arguments were invalid

    def fold(
        self, hidden: tf.Tensor, banned: tf.Tensor | None, visit: Callable[..., Any], *sums: Any
    ) -> Any:
        """The last of `sums = visit(block, *sums)`, over all blocks.

        `hidden` is `[B, W, H]`, which makes N = B * W queries. `banned` is `[N, L]` further ids
        that each must not pick.
        """
        queries = tf.stop_gradient(self.scoring.queries(tf.cast(hidden, self.dtype)))
        bans = self._bans(size_of(hidden, 1), banned)
        for part in self.parts:
            sums = self._fold_part(part, queries, bans, visit, sums)
        return sums

    def _bans(self, per_row: Any, banned: tf.Tensor | None) -> list[tf.Tensor]:
        """Each ban's query and its id, or an empty list."""
        pairs = []
        if self.excluded is not None:
            owners = self.excluded.sets[:, None] * per_row + tf.range(per_row)
            pairs.append([owners, self.excluded.ids[:, None] + tf.zeros_like(owners)])
        if banned is not None:
            pairs.append([tf.range(size_of(banned, 0))[:, None] + tf.zeros_like(banned), banned])
        return [
            tf.concat([tf.reshape(x, [-1]) for x in side], 0) for side in zip(*pairs, strict=True)
        ]

    def _fold_part(
        self, part: _Part, queries: tf.Tensor, bans: list[tf.Tensor], visit: Any, sums: Any
    ) -> Any:
        size, per_row = size_of(part.offsets, 1), tf.maximum(size_of(queries, 1), 1)
        rows = tf.range(size_of(queries, 0) * size_of(queries, 1)) // per_row
        width = tf.minimum(_BLOCK.width(size, tf.size(rows)), size)
        banned_columns = part.columns_of(bans[1], bans[0] // per_row) if bans else None

        def add_block(block: tf.Tensor, *sums: Any) -> Any:
            # The last block overlaps the one before, so that each is a slice, which copies nothing.
            start = tf.minimum(block * width, size - width)
            is_repeat = start + tf.range(width) < block * width
            offsets = drop(_slice(part.offsets, 1, start, width), is_repeat)
            keys = _slice(part.rows, int(part.per_row), start, width)
            logits = self._logits(queries, self.scoring.keys(tf.cast(keys, self.dtype)), offsets)
            if banned_columns is not None:
                columns = banned_columns - start
                inside = (columns >= 0) & (columns < width)
                places = tf.stack([bans[0], tf.where(inside, columns, 0)], 1)
                logits = add_at(logits, places, drop(tf.zeros_like(columns, self.dtype), inside))
            return visit(Block(logits, lambda columns: part.ids_of(start + columns, rows)), *sums)

        return over_blocks((size - 1) // width + 1, add_block, *sums)

    def _logits(self, queries: tf.Tensor, keys: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
        count = size_of(queries, 0) * size_of(queries, 1)
        if keys.shape.rank == 2:
            flat = tf.reshape(queries, [count, size_of(queries, 2)])
            return tf.nn.bias_add(self.scoring.product(flat, keys, transpose_b=True), offsets[0])
        logits = self.scoring.product(queries, keys, transpose_b=True) + offsets[:, None]
        return tf.reshape(logits, [count, size_of(offsets, 1)])


def _slice(values: tf.Tensor, axis: int, start: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    axes = range(values.shape.rank)
    sizes = [width if i == axis else size_of(values, i) for i in axes]
    return tf.slice(values, [start if i == axis else 0 for i in axes], sizes)


def read_choices(
    table: Table,
    scoring: Scoring,
    hidden: tf.Tensor,
    *,
    exclude: Any,
    shortlist: Any,
    num_frequent: int,
    always: int | None = None,
) -> Choices:
    """Validates the arguments for `[B, W, H]` states. `always` is an id for every shortlist."""
    if not is_integer(num_frequent) or num_frequent < 0:
        raise ValueError(f"`num_frequent` must be an int, 0 or more. Received: {num_frequent!r}.")
    batch_size, vocab_size = size_of(hidden, 0), table.vocab_size
    dtype, bad = type_of_sums(hidden.dtype, table.dtype), tf.zeros([batch_size], tf.bool)

    def read(name: str, ids: Any) -> IdSets:
        rows = tf.range(batch_size)
        return read_id_sets(name, ids, rows, batch_size, vocab_size)

    offsets, excluded = tf.stop_gradient(scoring.offsets(table.whole_bias(dtype))), None
    if exclude is not None:
        excluded = read("exclude", exclude)
        bad |= excluded.bad
        if not excluded.per_row:
            marks = tf.math.unsorted_segment_sum(
                tf.ones_like(excluded.ids), excluded.ids, vocab_size
            )
            offsets, excluded = drop(offsets, marks > 0), None

    if shortlist is None and not num_frequent:
        parts = [
            _Part(tf.stop_gradient(shard), offsets[None, first : first + shard.shape[0]], first)
            for shard, first in zip(table.embeddings, first_ids(table.embeddings), strict=True)
        ]
        return Choices(parts, excluded, scoring, dtype, bad)

    def rows_of(ids: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([hidden]):  # See `allow_shared_reads`.
            rows = table.read(tf.reshape(ids, [-1]), dtype)[0]
        shape = [size_of(ids, axis) for axis in range(ids.shape.rank)]
        return tf.stop_gradient(tf.reshape(rows, [*shape, table.hidden_size]))

    frequent = min(int(num_frequent), vocab_size)
    parts = [_Part(rows_of(tf.range(frequent)), offsets[None, :frequent])] if frequent else []
    sets = read("shortlist", as_rows("shortlist", [] if shortlist is None else shortlist))
    ids = tf.pad(sets.grid(), [[0, 0], [0, 1]], constant_values=EMPTY if always is None else always)
    ids = tf.sort(tf.where(ids < frequent, vocab_size, ids))
    is_copy = ids == tf.pad(ids[:, :-1], [[0, 0], [1, 0]], constant_values=EMPTY)
    inside = tf.minimum(ids, vocab_size - 1)
    own = drop(tf.gather(offsets, inside), is_copy | (ids == vocab_size))
    parts.append(_Part(rows_of(inside if sets.per_row else inside[0]), own, ids=ids))
    return Choices(parts, excluded, scoring, dtype, bad | sets.bad)
