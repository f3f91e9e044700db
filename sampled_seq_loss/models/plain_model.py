"""A `SequenceModel` as a model of Keras's own layers, which loads without this library."""

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.layers.head import EXCLUDED_LOGIT, SampledSoftmax
from sampled_seq_loss.models.model_inputs import Specs


def plain_model(body: keras.Layer, head: SampledSoftmax, signature: Specs) -> keras.Model:
    """A functional model of `body` itself, and a copy of the head's weights."""
    inputs = keras.tree.map_structure(_as_input, signature)
    (outputs,) = keras.tree.flatten(body(inputs))
    for layer in _layers_like(head):
        outputs = layer(outputs)
    return keras.Model(inputs, outputs)


def _as_input(spec: tf.TypeSpec) -> keras.KerasTensor:
    ragged = isinstance(spec, tf.RaggedTensorSpec)
    return keras.Input(batch_shape=tuple(spec.shape), dtype=spec.dtype.name, ragged=ragged)


def _layers_like(head: SampledSoftmax) -> list[keras.Layer]:
    """They have no regularisers or constraints, which would be for the transposed table."""
    dtype = "float64" if head.variable_dtype == "float64" else "float32"
    table, layers = tf.cast(head.embeddings, dtype), []
    if head.similarity == "cosine":
        table = tf.math.l2_normalize(table, 1)
        layers.append(keras.layers.UnitNormalization(dtype=dtype))
    bias = np.zeros(head.vocab_size) if head.bias is None else tf.cast(head.bias, dtype).numpy()
    exclusions = np.zeros(head.vocab_size)
    exclusions[list(head.exclude or ())] = EXCLUDED_LOGIT

    cap, divisor = head.soft_cap, head.temperature * (head.soft_cap or 1)
    dense = keras.layers.Dense(head.vocab_size, "tanh" if cap else None, dtype=dtype)
    dense.build((None, table.shape[1]))
    dense.set_weights([table.numpy().T / divisor, bias / divisor + (0 if cap else exclusions)])
    layers.append(dense)
    if cap:
        offset = exclusions.tolist() if head.exclude else 0.0
        layers.append(keras.layers.Rescaling(cap, offset, dtype=dtype))
    return layers
