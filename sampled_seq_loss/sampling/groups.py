"""Which tokens share a draw of negatives, and how they are laid out for one batched product."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.indexing import take
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.types import Negatives, Size
from sampled_seq_loss.batch.tokens import Tokens

# The axes of the [B, T] grid along which the negatives differ.
AXES = {"batch": (), "sequence": (0,), "timestep": (1,), "token": (0, 1)}

# A group longer than this many times the mean is cut into several tiles.
_WIDEST_TILE = 3


@dataclasses.dataclass(frozen=True)
class Groups:
    """G groups of tokens, in tiles of equal width that each hold tokens of one group.

    Outside XLA there is no group without a real token.
    """

    negatives: Negatives
    of_token: tf.Tensor  # [N]
    count: Size  # G
    cells: tf.Tensor  # [G], each group's row, step, or flat position in [B, T]
    streams: tf.Tensor | None  # [G], under XLA: the number that each group would have outside it
    of_tile: tf.Tensor  # [tiles]
    slots: tf.Tensor | None  # [N], each token's place in [tiles * width]; None for one group
    width: Size

    def tile(self, values: tf.Tensor) -> tf.Tensor:
        """`[N, ...]` as `[tiles, width, ...]` with zeros between. One group stays as it is."""
        if self.slots is None:
            return values
        tiles, rest = tf.size(self.of_tile), values.shape.as_list()[1:]
        flat = tf.scatter_nd(self.slots[:, None], values, [tiles * self.width, *rest])
        return tf.reshape(flat, [tiles, self.width, *rest])

    def untile(self, values: tf.Tensor) -> tf.Tensor:
        """`[tiles, width]` as `[N]`."""
        return values if self.slots is None else take(tf.reshape(values, [-1]), self.slots)

    def per_token(self, values: tf.Tensor) -> tf.Tensor:
        """`[G, S]` as `[N, S]`, or as `[1, S]` for one group."""
        return values if self.slots is None else tf.gather(values, self.of_token)

    def sum(self, values: tf.Tensor, runtime: Runtime) -> tf.Tensor:
        """`[N, S]` summed over each group's tokens."""
        if self.slots is None:
            return tf.expand_dims(runtime.column_sums(values), 0)
        return tf.math.unsorted_segment_sum(values, self.of_token, self.count)

    def per_tile(self, values: tf.Tensor) -> tf.Tensor:
        """`[G, S]` as `[tiles, S]`, or as `[S]` for one group."""
        return values[0] if self.slots is None else tf.gather(values, self.of_tile)


def group(tokens: Tokens, negatives: Negatives) -> Groups:
    """Groups the tokens by the axes that `negatives` names."""
    if not AXES[negatives]:
        first = tf.zeros([1], tf.int32)
        return Groups(negatives, tf.zeros_like(tokens.rows), 1, first, None, first, None, 0)
    cells, num_cells, packed_cells = _find_cells(tokens, negatives)

    def number(included: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each cell's count of included tokens, and each token's rank among cells with any."""
        sizes = tf.math.unsorted_segment_sum(tf.cast(included, tf.int32), cells, num_cells)
        return sizes, tf.gather(tf.maximum(tf.cumsum(tf.minimum(sizes, 1)) - 1, 0), cells)

    def per_group(values: tf.Tensor) -> tf.Tensor:
        return tf.maximum(tf.math.unsorted_segment_max(values, of_token, count), 0)

    (sizes, of_token), compiled = number(tf.ones_like(tokens.real)), tokens.runtime.compiled
    count, width = _static_layout(tokens, packed_cells) if compiled else _layout(tokens, sizes)
    tiles = (sizes + width - 1) // width
    num_tiles = count if compiled else tf.reduce_sum(tiles)

    # In cell order a token's slot is its index, plus the filler of the cells before its own.
    index = tf.range(tf.size(cells))
    if negatives == "timestep":  # Other cells ascend with the tokens.
        index = tf.scatter_nd(tf.argsort(cells, stable=True)[:, None], index, tf.shape(cells))
    slots = index + tf.gather(tf.cumsum(tiles * width - sizes, exclusive=True), cells)
    return Groups(
        negatives=negatives,
        of_token=of_token,
        count=count,
        cells=per_group(cells),
        streams=per_group(number(tokens.real)[1]) if compiled else None,
        of_tile=tf.maximum(tf.math.unsorted_segment_max(of_token, slots // width, num_tiles), 0),
        slots=slots,
        width=width,
    )


def _find_cells(tokens: Tokens, negatives: Negatives) -> tuple[tf.Tensor, Size, Size]:
    """Each token's cell of the grid, the number of cells, and how many of them may have a token."""
    cells, num_cells, packed_cells = tf.zeros_like(tokens.rows), 1, 1
    for axis in AXES[negatives]:
        size = (tokens.batch_size, tokens.num_steps)[axis]
        cells = cells * size + (tokens.rows, tokens.steps)[axis]
        num_cells *= size
        packed_cells *= (tokens.batch_size, tokens.packed_steps)[axis]
    return cells, num_cells, packed_cells


def _layout(tokens: Tokens, sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The number of groups and the width of a tile, given each cell's number of tokens."""
    count = tf.reduce_sum(tf.minimum(sizes, 1))
    mean_width = tf.maximum(tf.size(tokens.rows) // tf.maximum(count, 1), 1)
    return count, tf.clip_by_value(tf.reduce_max(sizes), 1, _WIDEST_TILE * mean_width)


def _static_layout(tokens: Tokens, packed_cells: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """One tile for each group that there may be, as wide as the largest may be."""
    num_tokens = tf.size(tokens.rows)
    width = tokens.batch_size * tokens.packed_steps // tf.maximum(packed_cells, 1)
    count, width = (tf.maximum(tf.minimum(x, num_tokens), 1) for x in (packed_cells, width))
    return count, width
