"""From padded or ragged `[B, T]` input to a flat list of tokens, and back."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss._budget import check_max_tokens, refuse_surplus, static_places
from sampled_seq_loss._checks import (
    FLOAT_TYPES,
    as_tensor,
    as_whole_numbers,
    is_integer,
    is_number,
    poison,
    refuse,
    require_size,
    size_of,
    type_of_sums,
)
from sampled_seq_loss._indexing import select
from sampled_seq_loss._internals import in_xla, keras_mask
from sampled_seq_loss._padding import is_ignored, read_mask, read_weights, within_lengths
from sampled_seq_loss._sequences import flatten, is_ragged, to_grid, with_time_axis

PADDING_ADVICE = "If that is padding, set `ignore_class`, `lengths` or `weights`."


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The N packed tokens of a batch, in row-major order.

    Outside XLA they are the real tokens. Under XLA sizes are static, so positions of padding fill
    them up to `max_tokens` or `B * packed_steps`, each with a zero hidden state and label 0.
    """

    hidden: tf.Tensor  # [N, H], in the type of the sums
    labels: tf.Tensor  # [N], int32
    rows: tf.Tensor  # [N]
    steps: tf.Tensor  # [N]
    real: tf.Tensor  # [N], bool
    weights: tf.Tensor  # [B, T], zero at padding; under XLA, NaN at bad input
    packed_steps: Any  # The shorter of the two time axes.
    surplus: tf.Tensor | None  # With `max_tokens`, how many real tokens found no room.
    input_dtype: tf.DType  # That of `hidden` as it arrived.
    one_step: bool  # The input had no time axis.
    ragged_lengths: tf.Tensor | None  # [B], if the result should be ragged

    @property
    def batch_size(self) -> Any:
        return size_of(self.weights, 0)

    @property
    def num_steps(self) -> Any:
        return size_of(self.weights, 1)

    def unweighted(self) -> "Tokens":
        """The same tokens with weight 1. The sign keeps the NaN that marks bad input under XLA."""
        return dataclasses.replace(self, weights=tf.sign(tf.abs(self.weights)))

    def any_bad(self) -> tf.Tensor:
        """Whether bad input is marked anywhere."""
        return tf.reduce_any(tf.math.is_nan(self.weights))

    def pick(self, grid: tf.Tensor) -> tf.Tensor:
        """Each token's entry of a `[B, T, ...]` tensor."""
        return tf.gather_nd(grid, tf.stack([self.rows, self.steps], 1))

    def unpack(self, values: tf.Tensor) -> tf.Tensor:
        """Weighted per-token `values` as `[B, T]`, with zero at padding."""
        places = tf.stack([self.rows, self.steps], 1)
        grid = tf.scatter_nd(places, tf.where(self.real, values, 0), tf.shape(self.weights))
        if in_xla():
            # A bad token may not be among the packed ones, and its NaN must reach the gradient.
            grid += tf.where(tf.math.is_nan(self.weights), tf.reduce_sum(values), 0)
        return grid * self.weights

    def like_input(self, grid: tf.Tensor) -> Any:
        """A `[B, T]` result in the form of the input: dense, ragged, or without time."""
        if self.ragged_lengths is not None:
            return tf.RaggedTensor.from_tensor(grid, self.ragged_lengths)
        return grid[:, 0] if self.one_step else grid

    def as_grid(self, values: Any) -> tf.Tensor:
        """Per-token `values` in any form that the labels may have, as `[B, T]` filled with 0."""
        values = with_time_axis(values, self.one_step)
        return to_grid(values)[0] if is_ragged(values) else values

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
    hidden = as_tensor("hidden", hidden, ragged=True)
    if hidden.dtype not in FLOAT_TYPES:
        raise TypeError(f"`hidden` must have a float type. Received: {hidden.dtype.name}.")
    if is_ragged(hidden):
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
    *,
    vocab_size: Any,
    weights: Any,
    hidden_size: int | None = None,
    table_dtype: tf.DType | None = None,
    lengths: Any = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
) -> Tokens:
    """Validates a batch and lists its tokens. `hidden` and `mask` come from `read_hidden`.

    `hidden_size` and `table_dtype` describe the table, if there is one.
    """
    check_max_tokens(max_tokens)
    one_step = hidden.shape.rank == 2
    dtype = type_of_sums(hidden.dtype, table_dtype)
    labels, misfit = _read_labels(labels, hidden)
    label_grid, label_lengths = to_grid(labels)
    batch_size, num_steps = size_of(label_grid, 0), size_of(label_grid, 1)
    states, starts, hidden_lengths = flatten(hidden[:, None] if one_step else hidden)

    misfit |= require_size(
        size_of(starts, 0),
        [batch_size],
        "`hidden` and `labels` must have the same batch size. Received: {actual} and {labels}.",
        labels=batch_size,
    )
    if hidden_size is not None:
        misfit |= require_size(
            size_of(states, 1),
            [hidden_size],
            f"The last axis of `hidden` must be H={hidden_size}, with `embeddings` laid out "
            "[V, H]: pass the projection's input, not logits. Received: {actual}.",
        )
    with tf.control_dependencies([misfit]):
        real = tf.sequence_mask(label_lengths, num_steps)
        bad = tf.fill(tf.shape(real), misfit)
        if lengths is not None:
            within, bad_rows = within_lengths(lengths, label_lengths, num_steps)
            real, bad = real & within, bad | bad_rows
        if ignore_class is not None:
            real &= ~is_ignored(label_grid, ignore_class)
        if mask is not None:
            unmasked, bad_mask = read_mask(mask, hidden, num_steps)
            real, bad = real & unmasked, bad | bad_mask
        weight_grid, bad_rows = read_weights(weights, label_grid, label_lengths, one_step, dtype)
        real &= tf.not_equal(weight_grid, 0)
        has_state = tf.sequence_mask(hidden_lengths, num_steps)

    ids, not_an_id = as_whole_numbers("labels", label_grid, vocab_size)
    bad |= bad_rows | refuse(
        real & not_an_id,
        "`labels` must be whole numbers in [0, V) with V={size}. Received: {id} at row {row}, "
        f"step {{step}}. {PADDING_ADVICE}",
        size=vocab_size,
        id=label_grid,
    )
    # Checks that cannot fail are left out: TensorFlow logs a warning as it folds one away.
    if weights is not None and not (is_number(weights) and math.isfinite(weights)):
        bad |= refuse(
            real & ~tf.math.is_finite(weight_grid),
            "`weights` must be finite. Received: {weight} at row {row}, step {step}.",
            weight=weight_grid,
        )
    hidden_steps = 1 if one_step else num_steps if is_ragged(hidden) else size_of(hidden, 1)
    known = not is_ragged(hidden) and is_integer(hidden_steps) and is_integer(num_steps)
    if not (known and hidden_steps >= num_steps):
        bad |= refuse(
            real & ~has_state,
            "Every real token in `labels` needs a state in `hidden`. Received: a token at row "
            "{row}, step {step}, where `labels` has {labels} steps and `hidden` has {hidden}. "
            + PADDING_ADVICE,
            labels=label_lengths[:, None],
            hidden=hidden_lengths[:, None],
        )
    scored, surplus = real & has_state, None
    if max_tokens is not None:
        too_many = refuse_surplus(scored, max_tokens)
        scored, bad, surplus = scored & ~too_many, bad | too_many, tf.math.count_nonzero(too_many)
    weight_grid = poison(tf.where(real, weight_grid, 0), bad)

    packed_steps = tf.minimum(num_steps, hidden_steps)
    if in_xla():
        places = static_places(scored[:, :packed_steps], max_tokens)
    else:
        places = tf.cast(tf.where(scored), tf.int32)
    rows, steps = tf.unstack(places, axis=1)
    is_real = tf.gather_nd(scored, places)
    state_at = tf.where(is_real, tf.gather(starts, rows) + steps, 0)
    packed = select(states, state_at, is_real)
    packed = tf.cast(tf.ensure_shape(packed, [None, hidden_size]), dtype)

    ragged_lengths = label_lengths if is_ragged(labels) else None
    if ragged_lengths is None and is_ragged(hidden):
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
        surplus=surplus,
        input_dtype=hidden.dtype,
        one_step=one_step,
        ragged_lengths=ragged_lengths,
    )


def _read_labels(labels: Any, hidden: Any) -> tuple[Any, tf.Tensor]:
    """Labels as `[B, T]`, dense or ragged, and a flag for a last axis that is not 1."""
    labels = as_tensor("labels", labels, ragged=True)
    shape, rank, misfit = labels.shape, hidden.shape.rank, tf.constant(False)
    if shape.rank == rank and shape[-1] == 1:
        labels = tf.squeeze(labels, [rank - 1])
    elif shape.rank == rank and shape.as_list()[-1] is None and not is_ragged(labels):
        message = "`labels` must hold one id for each hidden state. Received: {actual} for each."
        misfit = require_size(size_of(labels, rank - 1), [1], message)
        with tf.control_dependencies([misfit]):
            labels = labels[..., 0]
    if labels.shape.rank != rank - 1:
        raise ValueError(
            "`labels` must hold one id for each hidden state: [B, T] or [B, T, 1] with `hidden` "
            f"[B, T, H], or [N] or [N, 1] with [N, H]. Received: labels {shape} and hidden "
            f"{hidden.shape}."
        )
    return with_time_axis(labels, one_step=rank == 2), misfit
