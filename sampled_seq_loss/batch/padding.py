"""The ways to mark padding, each read onto the `[B, T]` grid of the labels."""

import dataclasses
import functools
import math
import operator
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, as_whole_numbers, is_integer, is_number
from sampled_seq_loss.base.guards import any_fault, fail_if, require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tensors import size_of, widen
from sampled_seq_loss.base.types import DenseOrRagged, Flag, RaggedLike, Size, TensorLike
from sampled_seq_loss.batch.budget import check_max_tokens
from sampled_seq_loss.batch.labels import Labels
from sampled_seq_loss.batch.sequences import is_ragged, to_grid, with_time_axis
from sampled_seq_loss.batch.states import States


@dataclasses.dataclass(frozen=True)
class Padding:
    """The arguments of a loss that say which tokens count, as the caller passed them."""

    weights: RaggedLike | None = None
    lengths: TensorLike | None = None
    ignore_class: int | None = None
    max_tokens: int | None = None
    class_weights: TensorLike | None = None

    def __post_init__(self) -> None:
        check_ignore_class(self.ignore_class)
        check_max_tokens(self.max_tokens)


class Marks(NamedTuple):
    """What all marks of padding say together."""

    real: tf.Tensor  # [B, T]
    used: Flag  # Like the labels' values: the places that hold a label.
    weights: tf.Tensor  # [B, T], not yet zero at all padding
    bad: Flag  # Broadcasts to [B, T]: where a mark is invalid


def read_padding(
    padding: Padding,
    labels: Labels,
    mask: tf.Tensor | None,
    one_step: bool,
    dtype: tf.DType,
    names: ArgumentNames,
) -> Marks:
    """A token is real unless any of the marks makes it padding. `mask` is from `read_mask`."""
    marks, faults = [] if mask is None else [mask], []
    if labels.ragged:
        marks.append(tf.sequence_mask(labels.lengths, labels.num_steps))
    if padding.lengths is not None:
        within, bad_lengths = _read_lengths(padding.lengths, labels, names)
        marks, faults = [*marks, within], [bad_lengths]
    used = labels.used_places()
    if padding.ignore_class is not None:
        counted = ~is_ignored(labels.values, padding.ignore_class)
        used = counted if used is True else used & counted
    if used is not True:
        marks.append(labels.per_step(used))

    given = 1.0 if padding.weights is None else padding.weights
    weights, bad_weights = _read_weights(given, labels, one_step, dtype, names)
    real = functools.reduce(operator.and_, marks, tf.not_equal(weights, 0))
    # A check that cannot fail is left out: TensorFlow logs a warning as it folds one away.
    if not (is_number(given) and math.isfinite(given)):
        message = f"{names.weights} must be finite. Received: {{weight}}{names.place}."
        faults.append(fail_if(real & ~tf.math.is_finite(weights), message, weight=weights))
    return Marks(real, used, weights, any_fault(*faults, bad_weights))


def check_ignore_class(ignore_class: int | None) -> None:
    """Requires an int or None."""
    if ignore_class is not None and not is_integer(ignore_class):
        raise TypeError(f"`ignore_class` must be an int or None. Received: {ignore_class!r}.")


def is_ignored(ids: tf.Tensor, ignore_class: int) -> tf.Tensor:
    """Where `ids` equal `ignore_class`."""
    wide = widen(ids)
    return tf.equal(wide, tf.constant(int(ignore_class), wide.dtype))


def from_sample_weight(sample_weight: RaggedLike | None) -> DenseOrRagged | None:
    """Keras's `sample_weight` as `weights`. In Keras, `[B]` means one for each sequence."""
    if sample_weight is None:
        return None
    return with_time_axis(as_tensor("sample_weight", sample_weight, ragged=True), one_step=True)


def _read_lengths(
    given: TensorLike, labels: Labels, names: ArgumentNames
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[B, T]` mask of the lengths, and `[B, 1]` flags for bad ones."""
    lengths = as_tensor(names.lengths, given)
    if lengths.shape.rank == 2 and lengths.shape[1] == 1:
        lengths = lengths[:, 0]
    if lengths.shape.rank != 1:
        raise ValueError(f"{names.lengths} must be [B]. Received: shape {lengths.shape}.")
    bad_shape = require_size(
        size_of(lengths, 0),
        [labels.batch_size],
        f"{names.lengths} must have an entry for each of the {{rows}} rows. Received: {{actual}}.",
        rows=labels.batch_size,
    )
    with tf.control_dependencies([bad_shape]):
        whole, invalid = as_whole_numbers(names.lengths, lengths, labels.lengths + 1)
    invalid = fail_if(
        invalid,
        f"{names.lengths} must be whole numbers from 0 to the {{steps}} {names.steps} of "
        f"{names.labels}. Received: {{length}} at row {{row}}.",
        steps=labels.lengths,
        length=lengths,
    )
    return tf.sequence_mask(whole, labels.num_steps), (invalid | bad_shape)[:, None]


def _read_weights(
    given: RaggedLike, labels: Labels, one_step: bool, dtype: tf.DType, names: ArgumentNames
) -> tuple[tf.Tensor, tf.Tensor]:
    """The weights as `[B, T]`, and flags for a shape that does not fit the labels."""
    weights = as_tensor(names.weights, given, dtype_hint=dtype, ragged=True)
    shape, bad = weights.shape, tf.constant(False)
    weights = with_time_axis(weights, one_step)
    rule = f"{names.weights} must be a scalar, [B, 1] or [B, T]"
    if weights.shape.rank not in (0, 2):
        raise ValueError(
            f"{rule}. Received: shape {shape}. For one weight a sequence, pass weights[:, None]."
        )
    grid, sizes = tf.cast(weights, dtype), {"rows": labels.batch_size, "steps": labels.num_steps}
    if shape.rank:
        grid, lengths = to_grid(grid)
        for axis, (unit, size) in enumerate(sizes.items()):
            bad |= require_size(
                size_of(grid, axis),
                [size] if is_ragged(weights) else [size, 1],
                f"{rule} like {names.labels}, which has {{size}} {unit}. "
                f"Received: {{actual}} {unit}.",
                size=size,
            )
    with tf.control_dependencies([bad]):
        if is_ragged(weights):
            bad |= fail_if(
                tf.not_equal(lengths, labels.lengths),
                f"Ragged {names.weights} must have the row lengths of {names.labels}. "
                "Received: {weights} weights for {labels} labels at row {row}.",
                weights=lengths,
                labels=labels.lengths,
            )[:, None]
        return tf.broadcast_to(grid, list(sizes.values())), bad


def read_mask(
    states: States, num_steps: Size, names: ArgumentNames
) -> tuple[tf.Tensor | None, Flag]:
    """The states' Keras mask as `[B, T]`, and a flag for a shape that does not fit.

    Past its own end a mask marks nothing.
    """
    mask, hidden = states.mask, states.values
    if mask is None:
        return None, False
    rule = (
        f"The Keras mask of {names.hidden} must have its leading axes; a layer may have left an "
        "old one."
    )
    if mask.shape.rank != hidden.shape.rank - 1:
        raise ValueError(
            f"{rule} Received: mask {mask.shape} and {names.bare_hidden} {hidden.shape}."
        )
    bad = tf.constant(False)
    for axis in range(mask.shape.rank):
        message = f"{rule} Received: sizes {{actual}} and {{size}} on axis {axis}."
        size = size_of(hidden, axis)
        bad |= require_size(size_of(mask, axis), [size], message, size=size)
    with tf.control_dependencies([bad]):
        mask = tf.cast(with_time_axis(mask, one_step=True)[:, :num_steps], tf.bool)
    missing = [[0, 0], [0, num_steps - tf.shape(mask)[1]]]
    return tf.pad(mask, missing, constant_values=True), bad
