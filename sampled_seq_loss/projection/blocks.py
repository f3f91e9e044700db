"""Visiting the classes a block at a time, so that `[N, V]` logits never exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.batch.packing import Tokens
from sampled_seq_loss.projection.exclusion import Exclusion
from sampled_seq_loss.projection.logits import Scoring, drop


class BlockSize(NamedTuple):
    """About how many logits a block has, and the bounds on its number of classes."""

    logits: int
    least: int
    most: int
    multiple: int

    def width(self, size: Any, num_tokens: tf.Tensor) -> tf.Tensor:
        """The classes in a block, such that the last block of `size` has few to spare."""
        widest = tf.clip_by_value(self.logits // tf.maximum(num_tokens, 1), self.least, self.most)
        count = (size - 1) // widest + 1
        return ((size - 1) // (count * self.multiple) + 1) * self.multiple


# It stays in the processor's cache, with enough classes to keep the matrix product efficient, and
# few enough to copy cheaply.
_IN_CACHE = BlockSize(logits=2**20, least=256, most=8192, multiple=1)
# A compiled program wants few, large products, of sizes that suit a GPU's matrix units.
_COMPILED = BlockSize(logits=2**24, least=1024, most=2**15, multiple=64)


def over_blocks(count: tf.Tensor, add_block: Callable[..., tuple[Any, ...]], *sums: Any) -> Any:
    """The last of `sums = add_block(block, *sums)`, for each block in `range(count)`."""

    def body(block: tf.Tensor, sums: tuple[Any, ...]) -> tuple[tf.Tensor, tuple[Any, ...]]:
        updated = add_block(block, *sums)
        return block + 1, tuple(
            tf.ensure_shape(new, old.shape) if isinstance(old, tf.Tensor) else new
            for old, new in zip(sums, updated, strict=True)
        )

    start = (tf.constant(0), sums)
    return tf.while_loop(lambda i, _: i < count, body, start, parallel_iterations=2)[1]


class Blocks:
    """The classes of one shard, in equal blocks. The last is filled up with dropped classes."""

    def __init__(
        self,
        first: int,
        size: int,
        tokens: Tokens,
        scoring: Scoring,
        exclusion: Exclusion | None,
        wanted: Any = True,
    ) -> None:
        self.first, self.size, self.labels = first, size, tokens.labels - first
        self.tokens = tokens
        self.scoring, self.exclusion = scoring, exclusion
        self.compiled = in_xla()  # A tape outside a compiled function traces the gradient later.
        self.width = (_COMPILED if self.compiled else _IN_CACHE).width(size, tf.size(tokens.rows))
        self.count = (size - 1) // self.width + 1
        self.visited = self.count * tf.cast(wanted, tf.int32)

    def ids(self, block: tf.Tensor) -> tf.Tensor:
        return block * self.width + tf.range(self.width)

    def rows(self, block: tf.Tensor, values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tf.gather(values, tf.minimum(self.ids(block), self.size - 1)), dtype)

    def logits(
        self, block: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor, offsets: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The block's logits, and which of them are dropped."""
        dropped = self.ids(block) >= self.size
        block_offsets = drop(self.rows(block, offsets, offsets.dtype), dropped)
        logits = self.scoring.product(queries, keys, transpose_b=True) + block_offsets
        if self.exclusion is None:
            return logits, dropped
        dropped |= self.exclusion.block(self.first + block * self.width, self.width)
        return drop(logits, dropped), dropped

    def label_places(self, block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each token's label is among the block's logits, and whether it is there at all."""
        columns = self.labels - block * self.width
        inside = (columns >= 0) & (columns < self.width) & (self.labels < self.size)
        owners = self.tokens.per_label(tf.range(tf.size(self.tokens.rows)))
        return tf.stack([owners, tf.where(inside, columns, 0)], 1), inside
