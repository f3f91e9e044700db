"""Classes in the form that a walk takes them: a shard of the table, or a list of ids."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.indexing import pair_keys
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.types import Size
from sampled_seq_loss.projection.exclusion import Exclusion


@dataclasses.dataclass(frozen=True)
class Span:
    """C classes with consecutive ids. A class's column is its place in the span."""

    rows: tf.Tensor  # [C, H]
    offsets: tf.Tensor  # [C]
    first: int  # The id of column 0.
    dropped: tf.Tensor | None = None  # Like `offsets`: the columns that no query may pick.

    @property
    def size(self) -> Size:
        return size_of(self.offsets, -1)

    def ids_of(self, columns: tf.Tensor) -> tf.Tensor:
        """The ids in `[N, K]` columns, each for its query."""
        return columns + self.first

    def columns_of(self, ids: tf.Tensor) -> tf.Tensor:
        """The columns of `ids`. Those of other classes are outside the span."""
        return ids - self.first

    def without_gradient(self) -> "Span":
        """The same span, for a loop that a tape must not reach."""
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
        starts = self._lists_of(tf.range(count), count)[:, None] * self.size
        return tf.gather(tf.reshape(self.ids, [-1]), starts + columns)

    def columns_of(self, ids: tf.Tensor) -> tf.Tensor:
        """For one list that has all `ids`."""
        return self.runtime.count_below(self.ids, ids)

    def in_columns(self, exclusion: Exclusion) -> Exclusion:
        lists = tf.range(tf.size(self.ids)) // self.size
        keys = pair_keys(lists, tf.reshape(self.ids, [-1]))
        wanted = pair_keys(self._lists_of(exclusion.sets, exclusion.num_sets), exclusion.ids)
        places = tf.minimum(self.runtime.count_below(keys, wanted), tf.size(keys) - 1)
        is_listed = tf.equal(tf.gather(keys, places), wanted)
        return dataclasses.replace(exclusion, ids=tf.where(is_listed, places % self.size, EMPTY))

    def _lists_of(self, numbers: tf.Tensor, count: Size) -> tf.Tensor:
        """The list that belongs to each of `count` things, of which every row has as many."""
        if self.ids.shape.rank == 1:
            return tf.zeros_like(numbers)
        return numbers // tf.maximum(count // tf.maximum(size_of(self.ids, 0), 1), 1)
