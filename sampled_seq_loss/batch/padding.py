"""The ways to mark padding, each read onto the `[B, T]` grid of the labels."""

from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import (
    as_tensor,
    as_whole_numbers,
    is_integer,
    refuse,
    require_size,
    size_of,
    widen,
)
from sampled_seq_loss.batch.sequences import is_ragged, to_grid, with_time_axis


def check_ignore_class(ignore_class: Any) -> None:
    """Requires an int or None."""
    if ignore_class is not None and not is_integer(ignore_class):
        raise TypeError(f"`ignore_class` must be an int or None. Received: {ignore_class!r}.")


def is_ignored(ids: tf.Tensor, ignore_class: Any) -> tf.Tensor:
    """Where `ids` equal `ignore_class`."""
    check_ignore_class(ignore_class)
    wide = widen(ids)
    return tf.equal(wide, tf.constant(int(ignore_class), wide.dtype))


def within_lengths(
    lengths: Any, label_lengths: tf.Tensor, num_steps: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[B, T]` mask of `lengths`, and `[B, 1]` flags for bad ones."""
    lengths = as_tensor("lengths", lengths)
    if lengths.shape.rank == 2 and lengths.shape[1] == 1:
        lengths = lengths[:, 0]
    if lengths.shape.rank != 1:
        raise ValueError(f"`lengths` must be [B]. Received: shape {lengths.shape}.")
    batch_size = size_of(label_lengths, 0)
    misfit = require_size(
        size_of(lengths, 0),
        [batch_size],
        "`lengths` must have an entry for each of the {rows} rows. Received: {actual}.",
        rows=batch_size,
    )
    with tf.control_dependencies([misfit]):
        whole, invalid = as_whole_numbers("lengths", lengths, label_lengths + 1)
    invalid = refuse(
        invalid,
        "`lengths` must be whole numbers from 0 to the {steps} steps of `labels`. "
        "Received: {length} at row {row}.",
        steps=label_lengths,
        length=lengths,
    )
    return tf.sequence_mask(whole, num_steps), (invalid | misfit)[:, None]


def from_sample_weight(sample_weight: Any) -> Any:
    """Keras's `sample_weight` as `weights`. In Keras, `[B]` means one for each sequence."""
    if sample_weight is None:
        return None
    weights = as_tensor("weights", sample_weight, ragged=True)
    return with_time_axis(weights, one_step=True)


def read_weights(
    weights: Any, real: tf.Tensor, label_lengths: tf.Tensor, one_step: bool, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Weights in the `[B, T]` shape of `real`, and flags for a shape that does not fit it."""
    weights = as_tensor(
        "weights", 1.0 if weights is None else weights, dtype_hint=dtype, ragged=True
    )
    shape, misfit = weights.shape, tf.constant(False)
    weights = with_time_axis(weights, one_step)
    if weights.shape.rank not in (0, 2):
        raise ValueError(
            f"`weights` must be a scalar, [B, 1] or [B, T]. Received: shape {shape}. "
            "For one weight a sequence, pass weights[:, None]."
        )
    grid = tf.cast(weights, dtype)
    if shape.rank:
        grid, lengths = to_grid(grid)
        for axis, unit in enumerate(("rows", "steps")):
            size = size_of(real, axis)
            misfit |= require_size(
                size_of(grid, axis),
                [size] if is_ragged(weights) else [size, 1],
                f"`weights` must be a scalar, [B, 1] or [B, T] like `labels`, which has {{size}} "
                f"{unit}. Received: {{actual}} {unit}.",
                size=size,
            )
    with tf.control_dependencies([misfit]):
        if is_ragged(weights):
            misfit |= refuse(
                tf.not_equal(lengths, label_lengths),
                "Ragged `weights` must have the row lengths of `labels`. Received: {weights} "
                "weights for {labels} labels at row {row}.",
                weights=lengths,
                labels=label_lengths,
            )[:, None]
        return tf.broadcast_to(grid, tf.shape(real)), misfit


def read_mask(mask: tf.Tensor, hidden: Any, num_steps: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The Keras mask of `hidden` as `[B, T]`, and a flag for a shape that does not fit.

    Past its own end a mask marks nothing.
    """
    rule = (
        "The Keras mask of `hidden` must have its leading axes; a layer may have left an old one."
    )
    if mask.shape.rank != hidden.shape.rank - 1:
        raise ValueError(f"{rule} Received: mask {mask.shape} and hidden {hidden.shape}.")
    misfit = tf.constant(False)
    for axis in range(mask.shape.rank):
        message = f"{rule} Received: sizes {{actual}} and {{size}} on axis {axis}."
        size = size_of(hidden, axis)
        misfit |= require_size(size_of(mask, axis), [size], message, size=size)
    with tf.control_dependencies([misfit]):
        mask = tf.cast(with_time_axis(mask, one_step=True)[:, :num_steps], tf.bool)
    surplus = [[0, 0], [0, num_steps - tf.shape(mask)[1]]]
    return tf.pad(mask, surplus, constant_values=True), misfit
