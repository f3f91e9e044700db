"""From padded or ragged `[B, T]` input to a flat list of tokens."""

from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import as_whole_numbers, is_integer
from sampled_seq_loss.base.guards import any_fault, fail_if, nan_where, require_size
from sampled_seq_loss.base.indexing import select
from sampled_seq_loss.base.names import LOSS_NAMES, ArgumentNames
from sampled_seq_loss.base.runtime import Runtime, current_runtime
from sampled_seq_loss.base.tensors import size_of, type_of_sums
from sampled_seq_loss.base.types import DenseOrRagged, Flag, RaggedLike, Size
from sampled_seq_loss.batch.budget import choose_places, within_budget
from sampled_seq_loss.batch.class_weights import with_class_weights
from sampled_seq_loss.batch.labels import Labels, read_labels
from sampled_seq_loss.batch.padding import Marks, Padding, read_mask, read_padding
from sampled_seq_loss.batch.sequences import flatten, is_ragged
from sampled_seq_loss.batch.states import States
from sampled_seq_loss.batch.tokens import Source, Tokens


class Classes(NamedTuple):
    """What a batch must fit: V classes, and the table that has a row for each, if there is one."""

    vocab_size: Size
    hidden_size: int | None = None
    dtype: tf.DType | None = None


def pack(
    labels: RaggedLike,
    states: States,
    classes: Classes,
    padding: Padding,
    names: ArgumentNames = LOSS_NAMES,
    *,
    several: bool = False,
) -> Tokens:
    """Validates a batch and lists its tokens. `several` allows more than one label a step."""
    runtime, dtype = current_runtime(), type_of_sums(states.values.dtype, classes.dtype)
    with runtime.on_host():
        grid, bad_labels = read_labels(labels, states, classes.vocab_size, several, names, runtime)
    steps = _Steps(states, grid)
    bad_shape = bad_labels | steps.check_sizes(classes.hidden_size, names)
    with tf.control_dependencies([bad_shape]):
        mask, bad_mask = read_mask(states, grid.num_steps, names)

    with runtime.on_host():
        with tf.control_dependencies([bad_shape]):
            marks = read_padding(padding, grid, mask, states.one_step, dtype, names)
            with_state, stateless = steps.with_state(marks.real, names)
        ids, bad_ids = _read_ids(grid, marks, classes.vocab_size, names)
        if padding.class_weights is not None:
            marks = with_class_weights(marks, padding.class_weights, ids, classes.vocab_size)
            with_state &= marks.real
        scored, too_many = within_budget(with_state, padding.max_tokens)
        bad = any_fault(bad_ids, bad_shape, bad_mask, marks.bad, stateless, too_many)

        places = choose_places(scored, steps.packed_steps, padding.max_tokens, runtime)
        rows, times = tf.unstack(places, axis=1)
        real = tf.gather_nd(scored, places)
        true_ids, owned = grid.pack(ids, marks.used, places, real, runtime)
        weights = nan_where(tf.where(marks.real, marks.weights, 0), bad)
        positions = steps.positions(rows, times, real, runtime)
        ragged_lengths = steps.result_lengths(weights)
    hidden = tf.cast(steps.gather(positions, real, classes.hidden_size), dtype)
    return Tokens(
        hidden=tf.where(real[:, None], hidden, 0) if runtime.compiled else hidden,
        labels=true_ids,
        several=owned,
        rows=rows,
        steps=times,
        real=real,
        weights=weights,
        packed_steps=steps.packed_steps,
        runtime=runtime,
        source=Source(
            states.values.dtype, states.one_step, ragged_lengths, padding.ignore_class, names
        ),
    )


def pack_labels(
    labels: DenseOrRagged,
    vocab_size: Size,
    padding: Padding,
    names: ArgumentNames,
    *,
    several: bool = False,
) -> Tokens:
    """`pack` for `[B, T, ...]` labels that have no hidden states."""
    shape = labels.bounding_shape() if is_ragged(labels) else tf.shape(labels)
    no_states = States(tf.zeros([shape[0], shape[1], 1]))
    return pack(labels, no_states, Classes(vocab_size), padding, names, several=several)


class _Steps:
    """The hidden states in one list, beside the labels. Their time axes may differ by padding."""

    def __init__(self, states: States, labels: Labels) -> None:
        self._labels, self._ragged = labels, is_ragged(states.values)
        self._flat, self._starts, self.lengths = flatten(states.sequences)
        if states.one_step:
            self._count: Size = 1
        else:
            self._count = labels.num_steps if self._ragged else size_of(states.values, 1)
        self.packed_steps = tf.minimum(labels.num_steps, self._count)

    def check_sizes(self, hidden_size: int | None, names: ArgumentNames) -> tf.Tensor:
        """Requires the labels' batch size and the table's width."""
        bad = require_size(
            size_of(self._starts, 0),
            [self._labels.batch_size],
            f"{names.hidden} and {names.labels} must have the same batch size. "
            "Received: {actual} and {labels}.",
            labels=self._labels.batch_size,
        )
        if hidden_size is None:
            return bad
        return bad | require_size(
            size_of(self._flat, 1),
            [hidden_size],
            f"The last axis of {names.hidden} must be H={hidden_size}, with `embeddings` laid out "
            "[V, H]: pass the projection's input, not logits. Received: {actual}.",
        )

    def with_state(self, real: tf.Tensor, names: ArgumentNames) -> tuple[tf.Tensor, Flag]:
        """The `real` tokens of `[B, T]` that have a state, and the others, which fail."""
        needed = self._labels.num_steps
        known = not self._ragged and is_integer(self._count) and is_integer(needed)
        # A check that cannot fail is left out: TensorFlow logs a warning as it folds one away.
        if known and self._count >= needed:
            return real, False
        has_state = tf.sequence_mask(self.lengths, needed)
        return real & has_state, fail_if(
            real & ~has_state,
            f"Every real token in {names.labels} needs a state in {names.hidden}. Received: a "
            f"token{names.place}, where {names.labels} has {{labels}} steps and {names.hidden} "
            f"has {{hidden}}. {names.padding_advice}",
            labels=self._labels.lengths[:, None],
            hidden=self.lengths[:, None],
        )

    def positions(
        self, rows: tf.Tensor, times: tf.Tensor, real: tf.Tensor, runtime: Runtime
    ) -> tf.Tensor:
        """Where the tokens' states are in the list."""
        positions = tf.gather(self._starts, rows) + times
        return tf.where(real, positions, 0) if runtime.compiled else positions

    def gather(self, positions: tf.Tensor, real: tf.Tensor, hidden_size: int | None) -> tf.Tensor:
        """The `[N, H]` states of the tokens."""
        return tf.ensure_shape(select(self._flat, positions, real), [None, hidden_size])

    def result_lengths(self, weights: tf.Tensor) -> tf.Tensor | None:
        """The row lengths of a result for each token, if that should be ragged."""
        if self._labels.ragged:
            return self._labels.lengths
        if not self._ragged:
            return None
        # A row with a fault keeps its full length, or its NaN might be cut off.
        num_steps, bad = self._labels.num_steps, tf.math.is_nan(weights)
        return tf.where(tf.reduce_any(bad, 1), num_steps, tf.minimum(self.lengths, num_steps))


def _read_ids(
    labels: Labels, marks: Marks, vocab_size: Size, names: ArgumentNames
) -> tuple[tf.Tensor, tf.Tensor]:
    """The labels as int32, and `[B, T]` flags for the real tokens that have an invalid one."""
    letter = names.vocab_size
    ids, not_an_id = as_whole_numbers(names.labels, labels.values, vocab_size, letter)
    not_an_id = fail_if(
        labels.real_places(marks.real, marks.used) & not_an_id,
        f"{names.labels} must be whole numbers in [0, {letter}) with {letter}={{size}}. "
        f"Received: {{id}}{names.place}. {names.padding_advice}",
        size=vocab_size,
        id=labels.values,
        **labels.places(),
    )
    return ids, labels.per_step(not_an_id)
