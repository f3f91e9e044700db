"""The beam search that both translation models run."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import keras
import tensorflow as tf

import sampled_seq_loss
from text_data.vocabulary import BOUNDARY, PAD, UNKNOWN

State = TypeVar("State")


class Beam(NamedTuple):
    """The last two are arguments of `decode`."""

    width: int
    shortlist: tf.Tensor | None = None
    num_frequent: int = 0


def search(
    step: Callable[[tf.Tensor, State], tuple[tf.Tensor, State]],
    state: State,
    table: keras.Variable | tf.Tensor,
    bias: keras.Variable,
    source: tf.Tensor,
    beam: Beam,
) -> tf.Tensor:
    """The `[B, T]` ids of the best translations, each at most twice as long as its source."""
    return sampled_seq_loss.decode(
        step,
        tf.fill(tf.shape(source)[:1], BOUNDARY),
        state,
        table,
        bias,
        max_length=2 * tf.math.count_nonzero(source != PAD, 1, dtype=tf.int32),
        min_length=2,  # A beam likes the empty translation, which is never right.
        end_id=BOUNDARY,
        exclude=[PAD, UNKNOWN],
        beam_width=beam.width,
        length_penalty=1.0,
        shortlist=beam.shortlist,
        num_frequent=beam.num_frequent,
    ).ids
