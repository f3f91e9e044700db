"""What carries over between a `Dense` layer and a head, whose table is the kernel's transpose."""

from collections.abc import Callable
from typing import TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.types import Config

# A Keras regulariser or constraint.
OfWeights: TypeAlias = Callable[[tf.Tensor], tf.Tensor]

_SHARED = ("trainable", "bias_regularizer", "bias_constraint", "activity_regularizer")
_CHANGE_LOGITS = {"tie_to", "use_bias", "similarity", "temperature", "soft_cap"}


def count_classes(dense: keras.layers.Dense) -> int:
    """V, for a layer whose logits a head can have."""
    if not isinstance(dense, keras.layers.Dense) or not dense.built or dense.quantization_mode:
        raise ValueError(
            f"`dense` must be a keras.layers.Dense, built and not quantised. Received: {dense}."
        )
    if dense.activation not in (keras.activations.linear, keras.activations.softmax):
        raise ValueError(
            f"`dense` must have no activation, or a softmax. Received: {dense.activation}."
        )
    return dense.units


def head_options(dense: keras.layers.Dense, given: Config) -> Config:
    """The arguments of a head like `dense`, with the `given` ones in place of its own."""
    if changes := sorted(_CHANGE_LOGITS & set(given)):
        raise ValueError(f"`from_dense` must keep the logits of `dense`. Received: {changes}.")
    options = shared_options(dense) | {
        "use_bias": dense.use_bias,
        "dtype": dense.dtype_policy,
        "embeddings_regularizer": for_transpose(dense.kernel_regularizer),
        "embeddings_constraint": for_transpose(dense.kernel_constraint),
    }
    return {name: value for name, value in options.items() if value is not None} | given


def shared_options(layer: keras.Layer) -> Config:
    """The arguments that mean the same to both kinds of layer."""
    return {name: getattr(layer, name) for name in _SHARED}


def freeze_alike(
    dense: keras.layers.Dense, table: keras.Variable, bias: keras.Variable | None
) -> None:
    """One variable of a layer may be frozen alone."""
    table.trainable = dense.trainable and (dense.lora_enabled or dense.kernel.trainable)
    if bias is not None:
        bias.trainable = dense.trainable and dense.bias.trainable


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
