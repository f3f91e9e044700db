"""Labels in every accepted form, read onto a dense grid."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_integer
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import DenseOrRagged, Flag, RaggedLike, Size
from sampled_seq_loss.batch.sequences import is_ragged, to_grid, with_time_axis
from sampled_seq_loss.batch.states import States


@dataclasses.dataclass(frozen=True)
class Labels:
    """One true class a step, or K places for them."""

    grid: tf.Tensor  # [B, T] or [B, T, K]
    lengths: tf.Tensor  # [B]
    filled: Flag  # Like `grid`, or a scalar: false past the end of a ragged last axis.
    ragged: bool  # Whether the time axis was.

    @property
    def batch_size(self) -> Size:
        return size_of(self.grid, 0)

    @property
    def num_steps(self) -> Size:
        return size_of(self.grid, 1)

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
    given: RaggedLike, states: States, vocab_size: Size, several: bool, names: ArgumentNames
) -> tuple[Labels, tf.Tensor]:
    """The labels, and a flag for a last axis that is too long. It may exceed 1 if `several`."""
    labels = as_tensor(names.labels, given, ragged=True)
    rank, bad = states.values.shape.rank, tf.constant(False)
    rule = f"{names.labels} must hold one id for each {names.state}"
    if labels.shape.rank == rank:
        width = labels.shape.as_list()[-1]
        if width == 1:
            labels = tf.squeeze(labels, [rank - 1])
        elif several:
            return read_several(labels, states.one_step), _check_not_hot(labels, vocab_size, rule)
        elif width is None and not is_ragged(labels):
            bad = require_size(size_of(labels, -1), [1], rule + ". Received: {actual} for each.")
            with tf.control_dependencies([bad]):
                labels = labels[..., 0]
    if labels.shape.rank != rank - 1:
        last = "K" if several else "1"
        raise ValueError(
            f"{rule}: [B, T] or [B, T, {last}] with {names.hidden} [B, T, H], or [N] or "
            f"[N, {last}] with [N, H]. Received: labels {labels.shape} and {names.bare_hidden} "
            f"{states.values.shape}."
        )
    grid, lengths = to_grid(with_time_axis(labels, states.one_step))
    return Labels(grid, lengths, True, is_ragged(labels)), bad


def _check_not_hot(labels: DenseOrRagged, vocab_size: Size, rule: str) -> tf.Tensor:
    """Fails if the last axis has a place for every class."""
    rule += f", or fewer than V={vocab_size} of them; not one-hot or multi-hot rows."
    width = labels.shape.as_list()[-1]
    if is_integer(width) and width >= vocab_size:
        raise ValueError(f"{rule} Received: shape {labels.shape}.")
    if width is not None or is_ragged(labels):
        return tf.constant(False)
    found = size_of(labels, -1)
    message = rule + " Received: {actual} for each."
    return fail_if(found >= max(vocab_size, 2), message, actual=found)


def read_several(values: DenseOrRagged, one_step: bool) -> Labels:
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
