"""The classes that a search may pick: the table or a shortlist, less the excluded ones."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from sampled_seq_loss.base.checks import is_integer
from sampled_seq_loss.base.devices import on_cpu, on_device
from sampled_seq_loss.base.tensors import EMPTY, size_of, sizes_of
from sampled_seq_loss.base.types import RaggedLike, Size, Structure
from sampled_seq_loss.batch.id_sets import IdSets, as_rows, read_id_sets
from sampled_seq_loss.projection.blocks import Block, BlockSize, Walk
from sampled_seq_loss.projection.exclusion import Exclusion
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.spans import ListedSpan, Span

# For a CPU. A draw uses it everywhere, so that a seed draws the same.
_BLOCK = BlockSize(logits=2**21, least=1024, most=2**16, multiple=64)
_GPU_BLOCK = _BLOCK._replace(logits=2**25, most=2**20)
# The best k so far are sorted again with each block, so a block should have many times k classes,
# as long as it stays below this many logits.
_CLASSES_PER_PICK, _MOST_LOGITS = 32, 2**26


@dataclasses.dataclass(frozen=True)
class Restriction:
    """The arguments that narrow a search, as the caller passed them."""

    exclude: RaggedLike | None
    shortlist: RaggedLike | None
    num_frequent: int

    def __post_init__(self) -> None:
        if not is_integer(self.num_frequent) or self.num_frequent < 0:
            raise ValueError(
                f"`num_frequent` must be an int, 0 or more. Received: {self.num_frequent!r}."
            )


@dataclasses.dataclass(frozen=True)
class Choices:
    """The classes for the N = B * W queries of `[B, W, H]` hidden states."""

    projection: Projection
    spans: list[Span]  # Their ids ascend from one to the next.
    exclusions: list[Exclusion]  # What all queries exclude is dropped in the spans instead.
    bad: tf.Tensor  # [B], the rows whose arguments were invalid

    def without(self, banned: tf.Tensor) -> "Choices":
        """The same, less `[N, K]` further ids for each query."""
        queries = tf.range(size_of(banned, 0))
        sets = tf.reshape(queries[:, None] + tf.zeros_like(banned), [-1])
        bans = Exclusion(
            tf.reshape(banned, [-1]), sets, size_of(banned, 0), queries, self.projection.runtime
        )
        return dataclasses.replace(self, exclusions=[*self.exclusions, bans])

    def fold(
        self,
        hidden: tf.Tensor,
        visit: Callable[[Block, Structure], Structure],
        sums: Structure,
        k: int | None = None,
    ) -> Structure:
        """The last of `sums = visit(block, sums)`, in blocks that suit the best `k`, or a draw."""
        scorer, flat_shape = self.projection.scorer, [count_queries(hidden), size_of(hidden, 2)]
        queries = tf.stop_gradient(scorer.queries(tf.reshape(hidden, flat_shape)))
        for span in self.spans:
            with on_device(span.device):
                block_size = _BLOCK if k is None else _block_size_for_best(k, flat_shape[0])
                serves = not self.projection.runtime.prefers_large_ops
                walk = Walk(span, queries, scorer, self.exclusions, block_size, serves)
                sums = walk.fold(visit, sums)
        return sums

    def by_device(self) -> list["Choices"]:
        """Parts that can be searched side by side."""
        groups = itertools.groupby(self.spans, lambda span: span.device)
        return [dataclasses.replace(self, spans=list(spans)) for _, spans in groups]


def is_many(k: int) -> bool:
    """Whether the best `k` classes are a large part of a usual block."""
    return k > _BLOCK.least // 2


def _block_size_for_best(k: int, num_queries: Size) -> BlockSize:
    if not is_many(k):
        return _BLOCK if on_cpu() else _GPU_BLOCK
    affordable = tf.maximum(_MOST_LOGITS // tf.maximum(num_queries, 1), k)
    width = tf.minimum(affordable, min(k * _CLASSES_PER_PICK, tf.int32.max))
    return _BLOCK._replace(least=width, most=width)


def count_queries(hidden: tf.Tensor) -> Size:
    """N, for `[B, W, H]` hidden states."""
    return size_of(hidden, 0) * size_of(hidden, 1)


def read_choices(
    projection: Projection, hidden: tf.Tensor, restriction: Restriction, always: Sequence[int] = ()
) -> Choices:
    """Validates the arguments for `[B, W, H]` states. `always` has ids for every shortlist."""
    (batch_size, per_row, _), runtime = sizes_of(hidden), projection.runtime
    vocab_size, bad = projection.table.vocab_size, tf.zeros([batch_size], tf.bool)

    exclusions, for_all = [], None
    if restriction.exclude is not None:
        sizes = batch_size, vocab_size
        sets = read_id_sets("exclude", restriction.exclude, *sizes, runtime, compact=True)
        bad |= sets.bad_rows(tf.range(batch_size))
        if sets.per_row:
            rows = tf.range(count_queries(hidden)) // tf.maximum(per_row, 1)
            exclusions.append(Exclusion(sets.ids, sets.sets, sets.count, rows, runtime))
        else:
            for_all = Exclusion.shared(sets.ids, runtime)

    if restriction.shortlist is None and not restriction.num_frequent:
        spans = projection.spans(for_all)
    else:
        dropped = None if for_all is None else for_all.mask(0, vocab_size)
        given = as_rows("shortlist", [] if restriction.shortlist is None else restriction.shortlist)
        sets = read_id_sets("shortlist", given, batch_size, vocab_size, runtime)
        bad |= sets.bad_rows(tf.range(batch_size))
        frequent = min(int(restriction.num_frequent), vocab_size)
        with tf.control_dependencies([hidden]):  # See `Runtime.allow_shared_reads`.
            spans = [_frequent_span(projection, frequent, dropped)] if frequent else []
            spans.append(_listed_span(projection, sets, always, frequent, dropped))
    return Choices(projection, [span.without_gradient() for span in spans], exclusions, bad)


def _frequent_span(projection: Projection, count: int, dropped: tf.Tensor | None) -> Span:
    rows, offsets = _read(projection, tf.range(count))
    return Span(rows, offsets, 0, None if dropped is None else dropped[:count])


def _listed_span(
    projection: Projection,
    sets: IdSets,
    always: Sequence[int],
    least: int,
    dropped: tf.Tensor | None,
) -> Span:
    """The listed ids from `least` on, ascending and each once. V fills the spare places."""
    vocab_size = projection.table.vocab_size
    # With one spare place, so that the span is never empty.
    ids = tf.concat([sets.grid(), tf.tile([[*always, EMPTY]], [sets.count, 1])], 1)
    ids = tf.sort(tf.where(ids < least, vocab_size, ids))
    is_copy = tf.equal(ids, tf.pad(ids[:, :-1], [[0, 0], [1, 0]], constant_values=EMPTY))
    is_spare = is_copy | tf.equal(ids, vocab_size)
    if not sets.per_row:
        ids, is_spare = ids[0], is_spare[0]
    inside = tf.minimum(ids, vocab_size - 1)
    if dropped is not None:
        is_spare |= tf.gather(dropped, inside)
    rows, offsets = _read(projection, inside)
    return ListedSpan(rows, offsets, dropped=is_spare, ids=ids, runtime=projection.runtime)


def _read(projection: Projection, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows and offsets of `ids` of any shape."""
    table, scorer, shape = projection.table, projection.scorer, sizes_of(ids)
    rows, bias = table.read(tf.reshape(ids, [-1]), scorer.dtype)
    return tf.reshape(rows, [*shape, table.hidden_size]), tf.reshape(scorer.offsets(bias), shape)
