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
_CHANGE_LOGITS = {"tie_to", "tower", "use_bias", "similarity", "temperature", "soft_cap"}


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
    options = _shared_options(dense) | {
        "use_bias": dense.use_bias,
        "dtype": dense.dtype_policy,
        "embeddings_regularizer": for_transpose(dense.kernel_regularizer),
        "embeddings_constraint": for_transpose(dense.kernel_constraint),
    }
    return {name: value for name, value in options.items() if value is not None} | given


def to_dense(head: keras.Layer) -> keras.layers.Dense:
    """A built layer with the logits and the rules of a `SampledSoftmax`."""
    if not head.built:
        raise ValueError("`to_dense` needs a built layer. Received: one that was never called.")
    if head.similarity != "dot":
        raise ValueError(f"`to_dense` needs similarity='dot'. Received: {head.similarity!r}.")
    if head.soft_cap is not None:
        raise ValueError(f"`to_dense` needs soft_cap=None. Received: {head.soft_cap}.")
    table = head.embeddings
    kernel = keras.ops.convert_to_numpy(table).T / head.temperature
    use_bias = head.use_bias or head.exclude is not None
    dense = keras.layers.Dense(
        head.vocab_size, use_bias=use_bias, dtype=head.variable_dtype, **_dense_options(head)
    )
    dense.build((None, len(kernel)))
    bias = head(tf.zeros([1, len(kernel)], head.variable_dtype)).numpy()[0]
    dense.set_weights([kernel, bias] if use_bias else [kernel])
    owner = head if head.tie_to is None else head.tie_to
    dense.kernel.trainable &= owner.trainable and getattr(table, "trainable", True)
    if head.use_bias:
        dense.bias.trainable &= head.bias.trainable
    return dense


def _dense_options(head: keras.Layer) -> Config:
    owner = head if head.tie_to is None else head.tie_to
    options = _shared_options(head) | {
        "kernel_regularizer": for_transpose(owner.embeddings_regularizer),
        "kernel_constraint": for_transpose(owner.embeddings_constraint),
    }
    changed = {"kernel": head.temperature != 1, "bias": head.temperature != 1 or head.exclude}
    lost = [x for x, rule in options.items() if rule is not None and changed.get(x.split("_")[0])]
    if lost:
        raise ValueError(
            "`to_dense` folds `temperature` and `exclude` into the weights, so the head must have "
            f"no rule for those. Received: what would be a {' and a '.join(lost)}. To keep the "
            "logits alone, call the model's `to_model`."
        )
    return options


def _shared_options(layer: keras.Layer) -> Config:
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
class OnTranspose(keras.regularizers.Regularizer, keras.constraints.Constraint):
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
