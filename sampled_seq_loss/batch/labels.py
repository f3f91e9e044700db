"""Labels in every accepted form, read onto a dense grid."""

import dataclasses
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_integer, refuse, require_size, size_of
from sampled_seq_loss.batch.sequences import is_ragged, to_grid, with_time_axis


@dataclasses.dataclass(frozen=True)
class Labels:
    """One true class a step, or K places for them."""

    grid: tf.Tensor  # [B, T] or [B, T, K]
    lengths: tf.Tensor  # [B]
    filled: Any  # Like `grid`, or a scalar: false past the end of a ragged last axis.
    ragged: bool  # Whether the time axis was.

    @property
    def several(self) -> bool:
        return self.grid.shape.rank == 3

    def per_place(self, flags: tf.Tensor) -> tf.Tensor:
        """`[B, T]` flags in a shape that broadcasts to the grid."""
        return flags[..., None] if self.several else flags

    def per_step(self, flags: tf.Tensor) -> tf.Tensor:
        """Whether any of a step's places is flagged."""
        return tf.reduce_any(flags, -1) if self.several else flags


def read_labels(
    labels: Any, hidden: Any, vocab_size: Any, several: bool
) -> tuple[Labels, tf.Tensor]:
    """The labels, and a flag for a last axis that is too long. It may exceed 1 if `several`."""
    labels = as_tensor("labels", labels, ragged=True)
    shape, rank, misfit = labels.shape, hidden.shape.rank, tf.constant(False)
    width = shape.as_list()[-1] if shape.rank == rank else None
    if width == 1:
        labels = tf.squeeze(labels, [rank - 1])
    elif shape.rank == rank and several:
        read = read_several(labels, one_step=rank == 2)
        rule = (
            "`labels` must hold one id for each hidden state, or fewer than "
            f"V={vocab_size} of them; not one-hot or multi-hot rows."
        )
        if is_integer(width) and width >= vocab_size:
            raise ValueError(f"{rule} Received: shape {shape}.")
        if width is None and not is_ragged(labels):
            found = size_of(labels, rank - 1)
            message = rule + " Received: {actual} for each."
            misfit = refuse(found >= max(vocab_size, 2), message, actual=found)
        return read, misfit
    elif shape.rank == rank and width is None and not is_ragged(labels):
        message = "`labels` must hold one id for each hidden state. Received: {actual} for each."
        misfit = require_size(size_of(labels, rank - 1), [1], message)
        with tf.control_dependencies([misfit]):
            labels = labels[..., 0]
    if labels.shape.rank != rank - 1:
        last = "K" if several else "1"
        raise ValueError(
            f"`labels` must hold one id for each hidden state: [B, T] or [B, T, {last}] with "
            f"`hidden` [B, T, H], or [N] or [N, {last}] with [N, H]. Received: labels {shape} and "
            f"hidden {hidden.shape}."
        )
    grid, lengths = to_grid(with_time_axis(labels, one_step=rank == 2))
    return Labels(grid, lengths, True, is_ragged(labels)), misfit


def read_several(values: Any, one_step: bool) -> Labels:
    """`[B, T, K]`, or with `one_step` `[N, K]`, ragged in any axis. K becomes at least 1."""
    ragged = is_ragged(values) and not one_step and values.uniform_row_length is None
    steps = values.values if is_ragged(values) and not one_step else values
    sizes = None
    if is_ragged(steps):
        steps, sizes = to_grid(steps)

    def on_grid(per_step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if one_step:
            return to_grid(per_step[:, None])
        return to_grid(values.with_values(per_step) if is_ragged(values) else per_step)

    grid, lengths = on_grid(steps)
    width = size_of(grid, 2)
    if not (is_integer(width) and width):
        grid = tf.pad(grid, [[0, 0], [0, 0], [0, tf.maximum(1 - width, 0)]])
    filled = tf.range(size_of(grid, 2)) < (width if sizes is None else on_grid(sizes)[0][..., None])
    return Labels(grid, lengths, filled, ragged)
