"""Which tokens share a draw of negatives, and how they are laid out for one batched product."""

import dataclasses
from typing import Any

import tensorflow as tf

from sampled_seq_loss._indexing import take
from sampled_seq_loss._internals import in_xla
from sampled_seq_loss._packing import Tokens
from sampled_seq_loss._scoring import column_sums

# The axes of the [B, T] grid along which the negatives differ.
AXES = {"batch": (), "sequence": (0,), "timestep": (1,), "token": (0, 1)}

# A group longer than this many times the mean is cut into several tiles.
_WIDEST_TILE = 3


@dataclasses.dataclass(frozen=True)
class Groups:
    """G groups of tokens, in tiles of equal width that each hold tokens of one group.

    Only groups with a real token are numbered, so padding does not change a seeded draw.
    """

    of_token: tf.Tensor  # [N]
    count: Any  # G
    cells: tf.Tensor  # [G], each group's row, step, or flat position in [B, T]
    of_tile: tf.Tensor  # [tiles]
    slots: tf.Tensor | None  # [N], each token's place in [tiles * width]; None for one group
    width: Any

    def tile(self, values: tf.Tensor) -> tf.Tensor:
        """`[N, ...]` as `[tiles, width, ...]` with zeros between. One group stays as it is."""
        if self.slots is None:
            return values
        tiles, rest = tf.size(self.of_tile), values.shape[1:]
        flat = tf.scatter_nd(self.slots[:, None], values, [tiles * self.width, *rest])
        return tf.reshape(flat, [tiles, self.width, *rest])

    def untile(self, values: tf.Tensor) -> tf.Tensor:
        """`[tiles, width]` as `[N]`."""
        return values if self.slots is None else take(tf.reshape(values, [-1]), self.slots)

    def per_token(self, values: tf.Tensor) -> tf.Tensor:
        """`[G, S]` as `[N, S]`, or as `[1, S]` for one group."""
        return values if self.slots is None else tf.gather(values, self.of_token)

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        """`[N, S]` summed over each group's tokens."""
        if self.slots is None:
            return column_sums(values)[None]
        return tf.math.unsorted_segment_sum(values, self.of_token, self.count)

    def per_tile(self, values: tf.Tensor) -> tf.Tensor:
        """`[G, S]` as `[tiles, S]`, or as `[S]` for one group."""
        return values[0] if self.slots is None else tf.gather(values, self.of_tile)


def group(tokens: Tokens, negatives: str) -> Groups:
    """Groups the tokens by the axes that `negatives` names."""
    if not AXES[negatives]:
        first = tf.zeros([1], tf.int32)
        return Groups(tf.zeros_like(tokens.rows), 1, first, first, None, None)

    cells, num_cells, packed_cells = tf.zeros_like(tokens.rows), 1, 1
    for axis in AXES[negatives]:
        size = (tokens.batch_size, tokens.num_steps)[axis]
        cells = cells * size + (tokens.rows, tokens.steps)[axis]
        num_cells *= size
        packed_cells *= (tokens.batch_size, tokens.packed_steps)[axis]
    real_sizes = tf.math.unsorted_segment_sum(tf.cast(tokens.real, tf.int32), cells, num_cells)
    occupied = tf.minimum(real_sizes, 1)
    of_token = tf.gather(tf.maximum(tf.cumsum(occupied) - 1, 0), cells)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(cells), cells, num_cells)

    count = packed_cells if in_xla() else tf.reduce_sum(occupied)
    width = tf.maximum(tf.size(cells) // tf.maximum(count, 1), 1)
    if not in_xla():
        width = tf.clip_by_value(tf.reduce_max(sizes), 1, _WIDEST_TILE * width)
    tiles = (sizes + width - 1) // width
    num_tiles = count if in_xla() else tf.reduce_sum(tiles)

    # In cell order a token's slot is its index, plus the filler of the cells before its own.
    order = tf.argsort(cells, stable=True)
    index = tf.scatter_nd(order[:, None], tf.range(tf.size(cells)), tf.shape(cells))
    slots = index + tf.gather(tf.cumsum(tiles * width - sizes, exclusive=True), cells)
    real_cells = tf.where(tokens.real, cells, 0)
    return Groups(
        of_token=of_token,
        count=count,
        cells=tf.maximum(tf.math.unsorted_segment_max(real_cells, of_token, count), 0),
        of_tile=tf.math.unsorted_segment_max(of_token, slots // width, num_tiles),
        slots=slots,
        width=width,
    )
