"""Regularisers and constraints between a `Dense` layer's kernel and its transpose, the table."""

from collections.abc import Callable
from typing import TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.types import Config

# A Keras regulariser or constraint.
OfWeights: TypeAlias = Callable[[tf.Tensor], tf.Tensor]


@serializable
class OnTranspose:
    """Applies a regulariser or a constraint to the transpose of a matrix."""

    def __init__(self, function: OfWeights) -> None:
        self.function = function

    def __call__(self, matrix: tf.Tensor) -> tf.Tensor:
        # Transposing a regulariser's scalar changes nothing.
        return tf.transpose(self.function(tf.transpose(matrix)))

    def get_config(self) -> Config:
        return {"function": keras.saving.serialize_keras_object(self.function)}

    @classmethod
    def from_config(cls, config: Config) -> "OnTranspose":
        return cls(restore(config["function"]))


def for_transpose(function: OfWeights | None) -> OfWeights | None:
    """What does to a matrix's transpose what `function` does to the matrix."""
    if isinstance(function, OnTranspose):
        return function.function
    return None if function is None else OnTranspose(function)
