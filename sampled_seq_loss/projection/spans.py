"""Classes in the form that a walk takes them: a shard of the table, or a list of ids."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from sampled_seq_loss.base.devices import on_device
from sampled_seq_loss.base.indexing import pair_keys
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.types import Size, Structure
from sampled_seq_loss.projection.exclusion import Exclusion


@dataclasses.dataclass(frozen=True)
class Span:
    """C classes with consecutive ids. A class's column is its place in the span.

    Ids and columns are int64 here, since a GPU leaves arithmetic on int32 to the host.
    """

    rows: tf.Tensor  # [C, H]
    offsets: tf.Tensor  # [C]
    first: int  # The id of column 0.
    dropped: tf.Tensor | None = None  # Like `offsets`: the columns that no query may pick.
    device: str = ""  # Where all work on it belongs. See `on_each`.

    @property
    def size(self) -> Size:
        return size_of(self.offsets, -1)

    def ids_of(self, columns: tf.Tensor) -> tf.Tensor:
        """The ids in `[N, K]` columns, each for its query."""
        return columns + self.first

    def columns_of(self, ids: tf.Tensor) -> tf.Tensor:
        """The columns of `ids`. Those of other classes are outside the span."""
        return tf.cast(ids, tf.int64) - self.first

    def find(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The columns of `ids`, with 0 for those of other classes; and which are in the span."""
        columns = self.columns_of(ids)
        inside = (columns >= 0) & (columns < tf.cast(self.size, tf.int64))
        return tf.where(inside, columns, 0), inside

    def at(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The rows and offsets of `[L]` ids, and which are in the span. The others get zeros."""
        columns, inside = self.find(ids)
        rows, offsets = tf.gather(self.rows, columns), tf.gather(self.offsets, columns)
        rows = tf.where(inside[:, None], rows, tf.zeros([], rows.dtype))
        return rows, tf.where(inside, offsets, 0), inside

    def without_gradient(self) -> "Span":
        """The same span, for a loop that a tape must not reach."""
        with on_device(self.device):
            rows, offsets = tf.stop_gradient(self.rows), tf.stop_gradient(self.offsets)
        return dataclasses.replace(self, rows=rows, offsets=offsets)

    def in_columns(self, exclusion: Exclusion) -> Exclusion:
        """`exclusion` with columns in place of ids. Those of other classes are outside the span."""
        return dataclasses.replace(exclusion, ids=self.columns_of(exclusion.ids))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListedSpan(Span):
    """C classes of any ascending ids: the same for all queries, or for those of each batch row.

    Then `rows` is `[B, C, H]`, and the other tensors are `[B, C]`.
    """

    ids: tf.Tensor
    runtime: Runtime
    first: int = 0

    def ids_of(self, columns: tf.Tensor) -> tf.Tensor:
        count = size_of(columns, 0)
        starts = self._lists_of(tf.range(count, dtype=tf.int64), count) * tf.cast(
            self.size, tf.int64
        )
        return tf.gather(tf.reshape(tf.cast(self.ids, tf.int64), [-1]), starts[:, None] + columns)

    def columns_of(self, ids: tf.Tensor) -> tf.Tensor:
        """For one list."""
        columns = tf.minimum(self.runtime.count_below(self.ids, ids), self.size - 1)
        return tf.cast(
            tf.where(tf.equal(tf.gather(self.ids, columns), ids), columns, EMPTY), tf.int64
        )

    def in_columns(self, exclusion: Exclusion) -> Exclusion:
        lists = tf.range(tf.size(self.ids)) // self.size
        keys = pair_keys(lists, tf.reshape(self.ids, [-1]))
        wanted = pair_keys(self._lists_of(exclusion.sets, exclusion.num_sets), exclusion.ids)
        places = tf.minimum(self.runtime.count_below(keys, wanted), tf.size(keys) - 1)
        is_listed = tf.equal(tf.gather(keys, places), wanted)
        columns = tf.where(is_listed, places % self.size, EMPTY)
        return dataclasses.replace(exclusion, ids=tf.cast(columns, tf.int64))

    def _lists_of(self, numbers: tf.Tensor, count: Size) -> tf.Tensor:
        """The list that belongs to each of `count` things, of which every row has as many."""
        if self.ids.shape.rank == 1:
            return tf.zeros_like(numbers)
        each = tf.maximum(count // tf.maximum(size_of(self.ids, 0), 1), 1)
        return numbers // tf.cast(each, numbers.dtype)


def on_each(
    spans: Sequence[Span], function: Callable[..., Structure], *further: Sequence[object]
) -> list[Structure]:
    """`map(function, spans, *further)`, each on its span's device, so that they can overlap."""
    results = []
    for span, *arguments in zip(spans, *further, strict=True):
        with on_device(span.device):
            results.append(function(span, *arguments))
    return results
