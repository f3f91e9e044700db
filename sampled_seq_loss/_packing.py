"""From padded or ragged `[B, T]` input to a flat list of tokens, and back."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss._checks import (
    FLOAT_TYPES,
    as_tensor,
    as_whole_numbers,
    is_integer,
    poison,
    refuse,
    require_size,
    size_of,
    widen,
)
from sampled_seq_loss._indexing import select, take
from sampled_seq_loss._internals import in_xla, keras_mask
from sampled_seq_loss._table import Table

# Every whole number up to these is exact in the type.
_LARGEST_EXACT = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24}


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The N packed tokens of a batch, in row-major order.

    Outside XLA they are the real tokens. Under XLA sizes are static, so they are all
    `B * packed_steps` positions, and padding has a zero hidden state and label 0.
    """

    hidden: tf.Tensor  # [N, H], in the type of the sums
    labels: tf.Tensor  # [N], int32
    rows: tf.Tensor  # [N]
    steps: tf.Tensor  # [N]
    real: tf.Tensor  # [N], bool
    weights: tf.Tensor  # [B, T], zero at padding; under XLA, NaN at bad input
    packed_steps: Any  # The shorter of the two time axes.
    input_dtype: tf.DType  # That of `hidden` as it arrived.
    one_step: bool  # The input had no time axis.
    ragged_lengths: tf.Tensor | None  # [B], if the result should be ragged

    @property
    def batch_size(self) -> Any:
        return size_of(self.weights, 0)

    @property
    def num_steps(self) -> Any:
        return size_of(self.weights, 1)

    def pick(self, grid: tf.Tensor) -> tf.Tensor:
        """Each token's entry of a `[B, T]` tensor."""
        return tf.gather_nd(grid, tf.stack([self.rows, self.steps], 1))

    def unpack(self, values: tf.Tensor) -> tf.Tensor:
        """Weighted per-token `values` as `[B, T]`, with zero at padding."""
        places = tf.stack([self.rows, self.steps], 1)
        grid = tf.scatter_nd(places, tf.where(self.real, values, 0), tf.shape(self.weights))
        return grid * self.weights

    def like_input(self, grid: tf.Tensor) -> Any:
        """A `[B, T]` result in the form of the input: dense, ragged, or without time."""
        if self.ragged_lengths is not None:
            return tf.RaggedTensor.from_tensor(grid, self.ragged_lengths)
        return grid[:, 0] if self.one_step else grid

    def as_grid(self, values: tf.Tensor) -> tf.Tensor:
        """Per-token `values` in any form that the labels may have, as a dense `[B, T]`."""
        values = _with_time_axis(values, self.one_step)
        return _to_grid(values)[0] if _is_ragged(values) else values

    def refuse(self, bad: tf.Tensor, message: str, **values: Any) -> tf.Tensor:
        """Refuses the real tokens that are `bad`; `message` may use `{row}` and `{step}`."""
        return refuse(bad & self.real, message, row=self.rows, step=self.steps, **values)

    def spoil(self, bad: tf.Tensor) -> "Tokens":
        """Makes the loss NaN for the real tokens that are `bad`, a scalar or `[N]`."""
        places = tf.stack([self.rows, self.steps], 1)
        marks = tf.scatter_nd(places, tf.cast(bad & self.real, tf.int32), tf.shape(self.weights))
        return dataclasses.replace(self, weights=poison(self.weights, marks > 0))


def read_hidden(hidden: Any) -> tuple[Any, Any]:
    """The validated hidden states, and their Keras mask or None."""
    mask = keras_mask(hidden)
    hidden = as_tensor("hidden", hidden)
    if hidden.dtype not in FLOAT_TYPES:
        raise TypeError(f"`hidden` must have a float type. Received: {hidden.dtype.name}.")
    if isinstance(hidden, tf.RaggedTensor):
        if hidden.shape.rank != 3 or hidden.ragged_rank != 1:
            raise ValueError(
                "A ragged `hidden` must be [B, (T), H] with ragged_rank=1. Received: shape "
                f"{hidden.shape} with ragged_rank={hidden.ragged_rank}."
            )
    elif hidden.shape.rank not in (2, 3):
        raise ValueError(f"`hidden` must be [B, T, H] or [N, H]. Received: shape {hidden.shape}.")
    return hidden, None if mask is None else keras.ops.convert_to_tensor(mask)


def pack(
    labels: Any,
    hidden: Any,
    mask: Any,
    table: Table,
    *,
    weights: Any,
    lengths: Any,
    ignore_class: int | None,
) -> Tokens:
    """Validates a batch and lists its tokens. `hidden` and `mask` come from `read_hidden`."""
    one_step = hidden.shape.rank == 2
    dtype = tf.float64 if tf.float64 in (hidden.dtype, table.dtype) else tf.float32
    labels = _read_labels(labels, hidden, table.vocab_size)
    label_grid, label_lengths = _to_grid(labels)
    batch_size, num_steps = size_of(label_grid, 0), size_of(label_grid, 1)
    states, starts, hidden_lengths = _flatten(hidden[:, None] if one_step else hidden)

    misfit = require_size(
        size_of(starts, 0),
        [batch_size],
        "`hidden` and `labels` must have the same batch size. Received: {actual} and {labels}.",
        labels=batch_size,
    )
    misfit |= require_size(
        size_of(states, 1),
        [table.hidden_size],
        f"The last axis of `hidden` must be H={table.hidden_size}, with `embeddings` laid out "
        "[V, H]: pass the projection's input, not logits. Received: {actual}.",
    )
    with tf.control_dependencies([misfit]):
        real = tf.sequence_mask(label_lengths, num_steps)
        bad = tf.fill(tf.shape(real), misfit)
        if lengths is not None:
            within, bad_rows = _within_lengths(lengths, label_lengths, num_steps)
            real, bad = real & within, bad | bad_rows
        if ignore_class is not None:
            real &= ~is_ignored(label_grid, ignore_class)
        if mask is not None:
            real &= _fit_mask(mask[:, None] if one_step else mask, num_steps)
        weight_grid, bad_rows = _weight_grid(weights, label_grid, label_lengths, one_step, dtype)
        real &= tf.not_equal(weight_grid, 0)
        has_state = tf.sequence_mask(hidden_lengths, num_steps)

    ids, not_an_id = as_whole_numbers("labels", label_grid, table.vocab_size)
    bad |= bad_rows | refuse(
        real & not_an_id,
        f"`labels` must be whole numbers in [0, V) with V={table.vocab_size}. Received: {{id}} at "
        "row {row}, step {step}. If that is padding, set `ignore_class`, `lengths` or `weights`.",
        id=label_grid,
    )
    bad |= refuse(
        real & ~tf.math.is_finite(weight_grid),
        "`weights` must be finite. Received: {weight} at row {row}, step {step}.",
        weight=weight_grid,
    )
    bad |= refuse(
        real & ~has_state,
        "Every real token in `labels` needs a state in `hidden`. Received: a token at row {row}, "
        "step {step}, where `labels` has {labels} steps and `hidden` has {hidden}. If that is "
        "padding, set `ignore_class`, `lengths` or `weights`.",
        labels=label_lengths[:, None],
        hidden=hidden_lengths[:, None],
    )
    weight_grid = poison(tf.where(real, weight_grid, 0), bad)
    scored = real & has_state & ~bad

    hidden_steps = 1 if one_step else num_steps if _is_ragged(hidden) else size_of(hidden, 1)
    packed_steps = tf.minimum(num_steps, hidden_steps)
    if in_xla():
        position = tf.range(batch_size * packed_steps)
        places = tf.stack([position // packed_steps, position % packed_steps], 1)
    else:
        places = tf.cast(tf.where(scored), tf.int32)
    rows, steps = tf.unstack(places, axis=1)
    is_real = tf.gather_nd(scored, places)
    state_at = tf.where(is_real, tf.gather(starts, rows) + steps, 0)
    packed = (take if in_xla() else select)(states, state_at)
    packed = tf.cast(tf.ensure_shape(packed, [None, table.hidden_size]), dtype)

    ragged_lengths = label_lengths if _is_ragged(labels) else None
    if ragged_lengths is None and _is_ragged(hidden):
        # A row with a fault keeps its full length, or its NaN might be cut off.
        faulty = tf.reduce_any(bad, 1)
        ragged_lengths = tf.where(faulty, num_steps, tf.minimum(hidden_lengths, num_steps))
    return Tokens(
        hidden=tf.where(is_real[:, None], packed, 0) if in_xla() else packed,
        labels=tf.where(is_real, tf.gather_nd(ids, places), 0),
        rows=rows,
        steps=steps,
        real=is_real,
        weights=weight_grid,
        packed_steps=packed_steps,
        input_dtype=hidden.dtype,
        one_step=one_step,
        ragged_lengths=ragged_lengths,
    )


def is_ignored(ids: tf.Tensor, ignore_class: Any) -> tf.Tensor:
    """Where `ids` equal `ignore_class`."""
    if not is_integer(ignore_class):
        raise TypeError(f"`ignore_class` must be an int or None. Received: {ignore_class!r}.")
    wide = widen(ids)
    return tf.equal(wide, tf.constant(int(ignore_class), wide.dtype))


def _is_ragged(tensor: Any) -> bool:
    return isinstance(tensor, tf.RaggedTensor)


def _read_labels(labels: Any, hidden: Any, vocab_size: int) -> Any:
    """Labels as `[B, T]`, dense or ragged."""
    labels = as_tensor("labels", labels)
    if vocab_size - 1 > _LARGEST_EXACT.get(labels.dtype, vocab_size):
        raise TypeError(
            f"`labels` must have a type that holds every id below V={vocab_size}. Received: "
            f"{labels.dtype.name}, which is exact up to {_LARGEST_EXACT[labels.dtype]}. Use int32."
        )
    shape, rank = labels.shape, hidden.shape.rank
    if shape.rank == rank and (shape[-1] == 1 or (shape[-1] is None and not _is_ragged(labels))):
        labels = tf.squeeze(labels, [rank - 1])
    if labels.shape.rank != rank - 1:
        raise ValueError(
            "`labels` must hold one id for each hidden state: [B, T] or [B, T, 1] with `hidden` "
            f"[B, T, H], or [N] or [N, 1] with [N, H]. Received: labels {shape} and hidden "
            f"{hidden.shape}."
        )
    return labels[:, None] if rank == 2 else labels


def _with_time_axis(values: Any, one_step: bool) -> Any:
    """`[B, T, 1]`, or the `[N]` of one-step sequences, as `[B, T]`. Other shapes are unchanged."""
    if values.shape.rank == 3 and values.shape[-1] == 1:
        return tf.squeeze(values, [2])
    return values[:, None] if values.shape.rank == 1 and one_step else values


def _flatten(sequences: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The steps of all sequences in one list, with each sequence's start and length."""
    if _is_ragged(sequences):
        splits = tf.cast(sequences.row_splits, tf.int32)
        return sequences.values, splits[:-1], splits[1:] - splits[:-1]
    batch_size, num_steps, *rest = (size_of(sequences, i) for i in range(sequences.shape.rank))
    flat = tf.reshape(sequences, [batch_size * num_steps, *rest])
    return flat, tf.range(batch_size) * num_steps, tf.fill([batch_size], num_steps)


def _to_grid(sequences: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """A dense `[B, T]` tensor and its row lengths. `to_tensor` has no XLA kernel."""
    flat, starts, lengths = _flatten(sequences)
    if not _is_ragged(sequences):
        return sequences, lengths
    steps = tf.range(tf.maximum(tf.reduce_max(lengths), 0))
    indices = tf.where(steps < lengths[:, None], starts[:, None] + steps, 0)
    return (take if flat.dtype.is_floating else tf.gather)(flat, indices), lengths


def _within_lengths(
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


def _fit_mask(mask: tf.Tensor, num_steps: Any) -> tf.Tensor:
    """A mask of `hidden` on the time axis of the labels. Past its end it marks nothing."""
    mask = tf.cast(mask[:, :num_steps], tf.bool)
    return tf.pad(mask, [[0, 0], [0, num_steps - tf.shape(mask)[1]]], constant_values=True)


def _weight_grid(
    weights: Any, label_grid: tf.Tensor, label_lengths: tf.Tensor, one_step: bool, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Weights as `[B, T]`, and flags for a shape that does not fit the labels."""
    weights = as_tensor("weights", 1.0 if weights is None else weights, dtype_hint=dtype)
    shape, misfit = weights.shape, tf.constant(False)
    weights = _with_time_axis(weights, one_step)
    if weights.shape.rank not in (0, 2):
        raise ValueError(
            f"`weights` must be a scalar, [B, 1] or [B, T]. Received: shape {shape}. "
            "For one weight a sequence, pass weights[:, None]."
        )
    grid = tf.cast(weights, dtype)
    if shape.rank:
        grid, lengths = _to_grid(grid)
        for axis, unit in enumerate(("rows", "steps")):
            size = size_of(label_grid, axis)
            misfit |= require_size(
                size_of(grid, axis),
                [size] if _is_ragged(weights) else [size, 1],
                f"`weights` must be a scalar, [B, 1] or [B, T] like `labels`, which has {{size}} "
                f"{unit}. Received: {{actual}} {unit}.",
                size=size,
            )
    with tf.control_dependencies([misfit]):
        if _is_ragged(weights):
            misfit |= refuse(
                tf.not_equal(lengths, label_lengths),
                "Ragged `weights` must have the row lengths of `labels`. Received: {weights} "
                "weights for {labels} labels at row {row}.",
                weights=lengths,
                labels=label_lengths,
            )[:, None]
        return tf.broadcast_to(grid, tf.shape(label_grid)), misfit
