"""From padded or ragged `[B, T]` input to a flat list of tokens, and back."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import (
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
from sampled_seq_loss.base.indexing import select
from sampled_seq_loss.base.private_apis import in_xla, keras_mask
from sampled_seq_loss.batch.budget import check_max_tokens, refuse_surplus, static_places
from sampled_seq_loss.batch.labels import read_labels, read_several
from sampled_seq_loss.batch.padding import is_ignored, read_mask, read_weights, within_lengths
from sampled_seq_loss.batch.sequences import flatten, is_ragged, to_grid, with_time_axis

PADDING_ADVICE = "If that is padding, set `ignore_class`, `lengths` or `weights`."


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The N packed tokens of a batch, in row-major order.

    Outside XLA they are the real tokens. Under XLA sizes are static, so positions of padding fill
    them up to `max_tokens` or `B * packed_steps`, each with a zero hidden state and label 0.

    With K places for labels there are `L = N * K` labels, and otherwise `L = N`. An unused place
    repeats a true class of its token, so that it touches no other row.
    """

    hidden: tf.Tensor  # [N, H], in the type of the sums
    labels: tf.Tensor  # [L], int32
    shares: tf.Tensor | None  # [N, K], each label's share of its token; None for one label each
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

    def per_label(self, values: tf.Tensor) -> tf.Tensor:
        """`[N, ...]` as `[L, ...]`."""
        if self.shares is None:
            return values
        return tf.gather(values, tf.range(tf.size(self.labels)) // size_of(self.shares, 1))

    def by_token(self, values: tf.Tensor) -> tf.Tensor:
        """`[L]` as `[N, K]`."""
        return values[:, None] if self.shares is None else tf.reshape(values, tf.shape(self.shares))

    def real_labels(self) -> tf.Tensor:
        """`[L]` flags."""
        if self.shares is None:
            return self.real
        return tf.reshape((self.shares > 0) & self.real[:, None], [-1])

    def count_labels(self) -> tf.Tensor:
        """How many true classes each token has: `[N]` floats, or a scalar 1."""
        if self.shares is None:
            return tf.ones([], self.hidden.dtype)
        return tf.reduce_sum(tf.sign(self.shares), 1)

    def mean_over_labels(self, values: tf.Tensor) -> tf.Tensor:
        """`[L]` as `[N]`."""
        if self.shares is None:
            return values
        return tf.reduce_sum(self.by_token(values) * self.shares, 1)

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
        """Per-label `values` in any form that the labels may have, on their grid filled with 0."""
        if self.shares is not None and values.shape.rank == (2 if self.one_step else 3):
            return read_several(values, self.one_step).grid
        values = with_time_axis(values, self.one_step)
        grid = to_grid(values)[0] if is_ragged(values) else values
        return grid if self.shares is None else grid[..., None]

    def refuse(self, bad: tf.Tensor, message: str, **values: Any) -> tf.Tensor:
        """Refuses the real labels that are `bad`, and returns `[N]` flags for their tokens.

        `message` may use `{row}` and `{step}`.
        """
        rows, steps = self.per_label(self.rows), self.per_label(self.steps)
        bad = refuse(bad & self.real_labels(), message, row=rows, step=steps, **values)
        return bad if self.shares is None else tf.reduce_any(self.by_token(bad), 1)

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
    several: bool = False,
) -> Tokens:
    """Validates a batch and lists its tokens. `hidden` and `mask` come from `read_hidden`.

    `hidden_size` and `table_dtype` describe the table, if there is one. `several` allows more than
    one label a step.
    """
    check_max_tokens(max_tokens)
    one_step = hidden.shape.rank == 2
    dtype = type_of_sums(hidden.dtype, table_dtype)
    labels, misfit = read_labels(labels, hidden, vocab_size, several)
    label_grid, label_lengths = labels.grid, labels.lengths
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
        used = tf.broadcast_to(labels.filled, tf.shape(label_grid))
        if ignore_class is not None:
            used &= ~is_ignored(label_grid, ignore_class)
        real &= labels.per_step(used)
        if mask is not None:
            unmasked, bad_mask = read_mask(mask, hidden, num_steps)
            real, bad = real & unmasked, bad | bad_mask
        weight_grid, bad_rows = read_weights(weights, real, label_lengths, one_step, dtype)
        real &= tf.not_equal(weight_grid, 0)
        has_state = tf.sequence_mask(hidden_lengths, num_steps)

    ids, not_an_id = as_whole_numbers("labels", label_grid, vocab_size)
    not_an_id = refuse(
        labels.per_place(real) & used & not_an_id,
        "`labels` must be whole numbers in [0, V) with V={size}. Received: {id} at row {row}, "
        f"step {{step}}. {PADDING_ADVICE}",
        size=vocab_size,
        id=label_grid,
    )
    bad |= bad_rows | labels.per_step(not_an_id)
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

    true, shares = tf.where(labels.per_place(is_real), tf.gather_nd(ids, places), 0), None
    if labels.several:
        used = tf.gather_nd(used, places) | ~is_real[:, None]
        true = tf.where(used, true, tf.reduce_max(tf.where(used, true, 0), 1, keepdims=True))
        shares = tf.cast(used, dtype) / tf.math.count_nonzero(used, 1, keepdims=True, dtype=dtype)
        true = tf.reshape(true, [-1])

    ragged_lengths = label_lengths if labels.ragged else None
    if ragged_lengths is None and is_ragged(hidden):
        # A row with a fault keeps its full length, or its NaN might be cut off.
        faulty = tf.reduce_any(bad, 1)
        ragged_lengths = tf.where(faulty, num_steps, tf.minimum(hidden_lengths, num_steps))
    return Tokens(
        hidden=tf.where(is_real[:, None], packed, 0) if in_xla() else packed,
        labels=true,
        shares=shares,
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


def pack_labels(labels: Any, vocab_size: Any, weights: Any = None, **options: Any) -> Tokens:
    """`pack` for `[B, T, ...]` labels that have no hidden states."""
    shape = labels.bounding_shape() if is_ragged(labels) else tf.shape(labels)
    no_states = tf.zeros([shape[0], shape[1], 1])
    return pack(labels, no_states, None, vocab_size=vocab_size, weights=weights, **options)
