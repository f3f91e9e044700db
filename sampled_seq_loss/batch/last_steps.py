"""The state after each row's last real step, from which a model predicts the next item."""

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.indexing import after_zeros, take
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import RaggedLike
from sampled_seq_loss.batch.padding import Padding, read_mask
from sampled_seq_loss.batch.sequences import flatten, is_ragged
from sampled_seq_loss.batch.states import States


def last_steps(mask: tf.Tensor) -> tf.Tensor:
    """The `[B]` places of each row's last true flag, or -1 if it has none."""
    counted = tf.where(mask, tf.range(size_of(mask, 1)) + 1, 0)
    return tf.maximum(tf.reduce_max(counted, 1), 0) - 1


def last_states(states: States, names: ArgumentNames) -> States:
    """`[B, H]` states, whose mask marks a row without a real step as padding."""
    if states.one_step:
        return states
    flat, starts, lengths = flatten(states.values)
    steps, bad = lengths - 1, False
    if states.mask is not None and not is_ragged(states.values):
        mask, bad = read_mask(states, size_of(states.values, 1), names)
        steps = last_steps(mask)
    last = take(after_zeros(flat), tf.where(steps < 0, 0, starts + steps + 1))
    return States(nan_where(last, bad), steps >= 0)


def states_of_labels(
    labels: RaggedLike, states: States, padding: Padding, names: ArgumentNames
) -> States:
    """`[B]` labels belong to the last real steps of `[B, T, H]` states."""
    if states.one_step or as_tensor(names.labels, labels, ragged=True).shape.rank != 1:
        return states
    if padding.lengths is not None:
        raise ValueError(
            f"With [B] {names.labels}, {names.lengths} must be None. Received: lengths, which "
            f"count the labels' steps. Pass tf.RaggedTensor.from_tensor(hidden, lengths)."
        )
    return last_states(states, names)
