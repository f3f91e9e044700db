"""Classes that get no probability, for all queries or for each."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.indexing import flags_at, starts_run
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import EMPTY, sizes_of
from sampled_seq_loss.base.types import RaggedLike, Size
from sampled_seq_loss.batch.id_sets import read_token_sets
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.logits import TensorMap


@dataclasses.dataclass(frozen=True)
class Exclusion:
    """R sets of ids in one flat list, and the set that each of N queries must not pick from."""

    ids: tf.Tensor  # Some may be EMPTY. In a walk they are int64.
    sets: tf.Tensor  # Each id's set.
    num_sets: Size  # R
    set_of_query: tf.Tensor | None  # [N], ascending; None if all queries share one set
    runtime: Runtime

    @classmethod
    def shared(cls, ids: tf.Tensor, runtime: Runtime) -> "Exclusion":
        """One set for all queries."""
        return cls(ids, tf.zeros_like(ids), 1, None, runtime)

    def mask(self, first: Size, width: Size) -> tf.Tensor:
        """Which of `width` ids from `first` on are excluded: `[N, width]`, or shared `[width]`."""
        columns, inside = self._columns(first, width)
        places = tf.stack([tf.cast(self.sets, tf.int64), tf.where(inside, columns, 0)], 1)
        # One more set, so that a batch without rows has somewhere to scatter.
        marks = flags_at(places, inside, [self.num_sets + 1, width])
        return marks[0] if self.set_of_query is None else tf.gather(marks, self.set_of_query)

    def fill(self, matrix: tf.Tensor, first: Size, width: Size, value: float) -> tf.Tensor:
        """`[N, width]` entries for the ids from `first` on, with `value` for the excluded ones."""
        fill = tf.constant(value, matrix.dtype)
        if self._needs_mask:
            return tf.where(self.mask(first, width), fill, matrix)
        places = self._places(first, width)
        return tf.tensor_scatter_nd_update(matrix, places, tf.fill(tf.shape(places)[:1], fill))

    def sums(self, function: TensorMap, matrix: tf.Tensor, first: Size) -> tf.Tensor:
        """The `[N]` sums of `function` over the entries that `fill` would replace in a copy."""
        size, width = sizes_of(matrix)
        if self._needs_mask:
            return tf.reduce_sum(tf.where(self.mask(first, width), function(matrix), 0), 1)
        places = self._places(first, width)
        return tf.math.unsorted_segment_sum(
            function(tf.gather_nd(matrix, places)), places[:, 0], size
        )

    @property
    def _needs_mask(self) -> bool:
        """Otherwise few entries are excluded, and touching those alone beats a mask of all."""
        return self.set_of_query is None or self.runtime.prefers_large_ops

    def _columns(self, first: Size, width: Size) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids counted from `first`, and which of them are among `width`."""
        columns = tf.cast(self.ids, tf.int64) - tf.cast(first, tf.int64)
        return columns, (columns >= 0) & (columns < tf.cast(width, tf.int64))

    def _places(self, first: Size, width: Size) -> tf.Tensor:
        """The row and column of each excluded entry."""
        columns, inside = self._columns(first, width)
        found = tf.where(inside)[:, 0]
        sets, columns = tf.gather(self.sets, found), tf.cast(tf.gather(columns, found), tf.int32)
        ascending = tf.concat([self.set_of_query, [self.num_sets]], 0)
        queries = tf.ragged.range(*(tf.searchsorted(ascending, x) for x in (sets, sets + 1)))
        return tf.stack([queries.values, tf.gather(columns, queries.value_rowids())], 1)


@dataclasses.dataclass(frozen=True)
class TokenExclusion(Exclusion):
    """An `Exclusion` for the tokens of a loss, sorted so that it can be asked about any id."""

    keys: tf.Tensor  # `set * V + id`, ascending; ends in at least one filler, `R * V`
    vocab_size: int

    def contains(self, sets: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Whether each id is in its set. The arguments broadcast."""
        wanted = tf.cast(sets, tf.int64) * self.vocab_size + tf.cast(ids, tf.int64)
        return tf.equal(tf.gather(self.keys, self.runtime.count_below(self.keys, wanted)), wanted)

    def among(self, ids: tf.Tensor, group_of_token: tf.Tensor) -> tf.Tensor:
        """Which of its group's `[G, S]` ids each token excludes: `[N, S]`, or `[1, S]` for all."""
        if ids.shape.as_list()[0] != 1:
            return self.for_each_token(tf.gather(ids, group_of_token))
        return tf.gather(self.contains(tf.range(self.num_sets)[:, None], ids), self._set_of_token)

    def for_each_token(self, ids: tf.Tensor) -> tf.Tensor:
        """Which of its own `[N, K]` ids each token excludes."""
        return self.contains(self._set_of_token[:, None], ids)

    def count(self) -> tf.Tensor:
        """How many classes each token excludes: `[N]`, or `[1]` for all tokens."""
        present = tf.cast(tf.not_equal(self.ids, EMPTY), tf.int32)
        counts = tf.math.unsorted_segment_sum(present, self.sets, self.num_sets + 1)
        return tf.gather(counts, self._set_of_token)

    @property
    def _set_of_token(self) -> tf.Tensor:
        return tf.zeros([1], tf.int32) if self.set_of_query is None else self.set_of_query


class ReadSets(NamedTuple):
    """Sets of ids for the tokens of a batch."""

    exclusion: TokenExclusion
    has_label: tf.Tensor  # [L]: whether each label is in its token's set.
    bad: tf.Tensor  # [N] or [1]: whether that set is invalid.


def read_sets(name: str, ids: RaggedLike, tokens: Tokens, vocab_size: int) -> ReadSets:
    """Validates `[K]` or `[B, K]` ids."""
    given = read_token_sets(name, ids, tokens, vocab_size, compact=True)
    filler = tf.cast([given.count], tf.int64) * vocab_size
    keys = tf.cast(given.sets, tf.int64) * vocab_size + tf.cast(given.ids, tf.int64)
    keys = tf.sort(tf.concat([tf.where(tf.equal(given.ids, EMPTY), filler, keys), filler], 0))
    exclusion = TokenExclusion(
        # Each id once in a set, since a list that is filled up with `ignore_class` repeats it.
        ids=tf.where(
            starts_run(keys) & (keys < filler), tf.cast(keys % vocab_size, tf.int32), EMPTY
        ),
        sets=tf.cast(keys // vocab_size, tf.int32),
        num_sets=given.count,
        set_of_query=tokens.rows if given.per_row else None,
        runtime=tokens.runtime,
        keys=keys,
        vocab_size=vocab_size,
    )
    has_label = exclusion.contains(given.of_rows(tokens.per_label(tokens.rows)), tokens.labels)
    return ReadSets(exclusion, has_label, given.bad_rows(tokens.rows))


def read_exclusion(
    exclude: RaggedLike, tokens: Tokens, vocab_size: int
) -> tuple[TokenExclusion, Tokens]:
    """Validates `exclude`, and fails for the tokens whose label it holds."""
    exclusion, has_label, bad = read_sets("exclude", exclude, tokens, vocab_size)
    bad |= tokens.fail_if(
        has_label,
        "A real token's label must not be in `exclude`. Received: {id} at row {row}, step {step}.",
        id=tokens.labels,
    )
    return exclusion, tokens.mark_invalid(bad)
