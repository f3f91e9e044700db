"""Visiting the classes a block at a time, so that no pass needs `[N, V]` logits."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.devices import loops_stay_on
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import size_of, sizes_of
from sampled_seq_loss.base.types import Flag, Size, Structure
from sampled_seq_loss.projection.exclusion import Exclusion
from sampled_seq_loss.projection.logits import Scorer, TensorMap
from sampled_seq_loss.projection.spans import Span


class BlockSize(NamedTuple):
    """About how many logits a block has, and the bounds on its number of classes."""

    logits: int
    least: Size
    most: Size
    multiple: int

    def width(self, size: Size, num_queries: Size) -> tf.Tensor:
        """The classes in a block, such that the last block of `size` has few to spare."""
        count = (size - 1) // self._widest(num_queries) + 1
        return tf.minimum(((size - 1) // (count * self.multiple) + 1) * self.multiple, size)

    def fixed_for(self, num_queries: Size) -> "BlockSize":
        """The blocks of this many queries, for any number of them."""
        widest = self._widest(num_queries)
        return self._replace(least=widest, most=widest)

    def halved(self) -> "BlockSize":
        """Blocks of half as many logits."""
        return self._replace(logits=self.logits // 2)

    def _widest(self, num_queries: Size) -> tf.Tensor:
        return tf.clip_by_value(self.logits // tf.maximum(num_queries, 1), self.least, self.most)


# It stays in the processor's cache, with enough classes to keep the matrix product efficient, and
# few enough to copy cheaply.
_IN_CACHE = BlockSize(logits=2**20, least=256, most=8192, multiple=1)
# With rows of this many numbers or more, the product outweighs the passes over its result, and
# gains more from a block of up to four times the size than they lose.
_WIDE_ROWS, _MOST_GROWTH = 128, 4
# A GPU or a compiled program wants few, large products, of sizes that suit matrix units.
_LARGE = BlockSize(logits=2**24, least=1024, most=2**15, multiple=64)


def fastest_block_size(runtime: Runtime, hidden_size: int) -> BlockSize:
    """For a pass whose result does not depend on where the blocks end."""
    if runtime.prefers_large_ops:
        return _LARGE
    growth = min(max(hidden_size // _WIDE_ROWS, 1), _MOST_GROWTH)
    return _IN_CACHE._replace(logits=_IN_CACHE.logits * growth, least=_IN_CACHE.least * growth)


class Walk:
    """A pass over the classes of one span, in equal blocks, for `[N, H]` queries.

    The last block overlaps the one before, so that each is a slice. It drops the repeated classes.
    """

    def __init__(
        self,
        span: Span,
        queries: tf.Tensor,
        scorer: Scorer,
        exclusions: Sequence[Exclusion],
        block_size: BlockSize,
        serves: bool = False,
        near: tf.Tensor | None = None,
        labels: tf.Tensor | None = None,
    ) -> None:
        self.near = near  # See `Scorer.products_near`.
        self.label_columns = None if labels is None else span.columns_of(labels)
        self.serves = serves  # On the CPU, where a single query is common.
        self.span, self.queries, self.scorer = span, queries, scorer
        self.exclusions = [span.in_columns(exclusion) for exclusion in exclusions]
        self.width = block_size.width(span.size, size_of(queries, 0))
        self.count = (span.size - 1) // self.width + 1

    def fold(
        self, visit: Callable[["Block", Structure], Structure], sums: Structure, wanted: Flag = True
    ) -> Structure:
        """The last of `sums = visit(block, sums)`. No block is visited unless `wanted`."""

        def keep_shape(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            is_lost = isinstance(old, tf.Tensor) and not new.shape.is_subtype_of(old.shape)
            return tf.ensure_shape(new, old.shape) if is_lost else new

        def body(index: tf.Tensor, sums: Structure) -> tuple[tf.Tensor, Structure]:
            updated = visit(Block(self, index), sums)
            return index + 1, tf.nest.map_structure(keep_shape, sums, updated)

        count, start = self.count * tf.cast(wanted, tf.int32), (tf.constant(0), sums)
        with loops_stay_on(self.span.device):
            _, sums = tf.while_loop(
                lambda index, _: index < count, body, start, parallel_iterations=2
            )
        return sums


class Block:
    """Some of a span's classes, and the `[N, width]` logits that the queries have for them."""

    def __init__(self, walk: Walk, index: tf.Tensor) -> None:
        span, self._walk, self.index, self.width = walk.span, walk, index, walk.width
        self.start = tf.minimum(index * self.width, span.size - self.width)
        self.repeats = index * self.width - self.start  # The block before had this many of them.
        self.first, self.stop = (
            tf.cast(x, tf.int64) for x in (self.start, self.start + self.width)
        )
        self.places = tf.range(tf.cast(self.width, tf.int64))  # The columns of `logits`.
        self.columns = self.first + self.places  # Those of the span.
        self._first_new = tf.cast(index * self.width, tf.int64)
        self.is_repeat = self.columns < self._first_new
        self._dropped = self.is_repeat
        if span.dropped is not None:
            self._dropped |= self.part_of(span.dropped)
        self._rows = self.part_of(span.rows, -2)
        self.keys = walk.scorer.bare_keys(self._rows)

    @functools.cached_property
    def logits(self) -> tf.Tensor:
        """Minus infinity where a class is dropped or excluded. Computed when first asked for."""
        logits, self._logits_backward = self._score(self.part_of(self._walk.span.offsets))
        return self._fill_excluded(logits, -math.inf)

    def logits_backward(self, d_logits: tf.Tensor) -> tf.Tensor:
        """The gradient of the products, from that of the `logits` that were computed."""
        return self._logits_backward(d_logits)

    def rows_backward(self, d_keys: tf.Tensor) -> tf.Tensor:
        """The gradient of the span's rows, from that of `keys`. It is in the type of the sums."""
        if not self._walk.scorer.cosine:
            return d_keys
        rows = tf.cast(self._rows, d_keys.dtype)
        with tf.GradientTape() as tape:
            tape.watch(rows)
            keys = self._walk.scorer.keys(rows)
        return tape.gradient(keys, rows, d_keys)

    def ids_of(self, columns: tf.Tensor) -> tf.Tensor:
        """The ids in `[N, K]` int64 columns of `logits`."""
        return self._walk.span.ids_of(self.first + columns)

    @functools.cached_property
    def labels(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Each label's column of `logits`, or 0; and whether it is in this block at all."""
        columns = self._walk.label_columns
        inside = (columns >= self._first_new) & (columns < self.stop)
        return tf.where(inside, columns - self.first, 0), inside

    def zero_dropped(self, matrix: tf.Tensor) -> tf.Tensor:
        """A matrix like `logits`, with zero where they are dropped. For a span of all queries."""
        return self._fill_excluded(tf.where(self._dropped, tf.zeros([], matrix.dtype), matrix), 0)

    def _score(self, offsets: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        queries, scorer = self._walk.queries, self._walk.scorer
        if self.keys.shape.rank == 2:
            if self._walk.serves and scorer.is_linear:
                return self._served_logits(offsets), lambda d_logits: d_logits
            products = scorer.products_near(queries, self.keys, self._walk.near)
            return scorer.logits(products, offsets, dropped=self._dropped)
        # Each row of the batch has its own classes, and as many queries as any other.
        (count, hidden_size), batch_size = sizes_of(queries), size_of(self.keys, 0)
        by_row = tf.reshape(queries, [batch_size, count // tf.maximum(batch_size, 1), hidden_size])
        products = scorer.product(by_row, self.keys, transpose_b=True)
        logits, backward = scorer.logits(
            products, offsets, dropped=self._dropped, spread=lambda values: values[:, None]
        )
        return tf.reshape(logits, [count, self.width]), backward

    def _served_logits(self, offsets: tf.Tensor) -> tf.Tensor:
        """TensorFlow fuses a bias into the product, and then lacks its fast path for one query."""
        queries, scorer = self._walk.queries, self._walk.scorer

        def logits(spread: TensorMap) -> tf.Tensor:
            products = scorer.product(queries, self.keys, transpose_b=True)
            return scorer.logits(products, offsets, dropped=self._dropped, spread=spread)[0]

        is_single = tf.equal(size_of(queries, 0), 1)  # A bias of [1, width] is not fused.
        return tf.cond(is_single, lambda: logits(lambda x: x[None]), lambda: logits(lambda x: x))

    def _fill_excluded(self, matrix: tf.Tensor, value: float) -> tf.Tensor:
        for exclusion in self._walk.exclusions:
            matrix = exclusion.fill(matrix, self.start, self.width, value)
        return matrix

    def part_of(self, values: tf.Tensor, axis: int = -1) -> tf.Tensor:
        """The block's part of `values`, which have the span's classes along `axis`."""
        starts, sizes = [0] * values.shape.rank, sizes_of(values)
        starts[axis], sizes[axis] = self.start, self.width
        return tf.slice(values, starts, sizes)
