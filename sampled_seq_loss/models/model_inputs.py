"""What a `SequenceModel` knows about its body: the inputs that it takes, and its embeddings."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.private_apis import layers_of
from sampled_seq_loss.base.types import DenseOrRagged, Nested
from sampled_seq_loss.batch.sequences import is_ragged, to_grid

# `keras.KerasTensor`s or `tf.TypeSpec`s in the structure of a body's inputs.
Specs: TypeAlias = keras.KerasTensor | tf.TypeSpec | Sequence["Specs"] | Mapping[str, "Specs"]


def embeddings_of(body: keras.Layer) -> list[keras.layers.Embedding]:
    """Every embedding layer in `body`. A saved tie is a position in this list."""
    return [layer for layer in layers_of(body) if isinstance(layer, keras.layers.Embedding)]


def is_stateful(body: keras.Layer) -> bool:
    """Whether `body` keeps a state for each row, which fixes its batch size."""
    return any(getattr(layer, "stateful", False) for layer in layers_of(body))


def declared_inputs(body: keras.Layer) -> Specs | None:
    """The structure of the `keras.Input`s that `body` was made from, or None."""
    if isinstance(body, keras.Function):
        return body.input
    inputs = getattr(body, "inputs", None) if isinstance(body, keras.Sequential) else None
    return inputs[0] if inputs else None


def pad_ragged(inputs: Nested, body: keras.Layer) -> Nested:
    """Pads with zeros, since few Keras layers take ragged tensors, unless `body` asks for them."""
    if any(getattr(x, "ragged", False) for x in keras.tree.flatten(declared_inputs(body))):
        return inputs

    def pad(x: DenseOrRagged) -> tf.Tensor:
        if not is_ragged(x):
            return x
        return to_grid(x)[0] if x.ragged_rank == 1 else x.to_tensor()

    return keras.tree.map_structure(pad, inputs)


def symbolic(inputs: Nested | Specs, keep_batch_size: bool = False) -> Specs:
    """A new `KerasTensor` for each input, by default without the batch size of real data."""

    def describe(x: DenseOrRagged | keras.KerasTensor | None) -> keras.KerasTensor | None:
        if x is None:
            return None
        x = x if hasattr(x, "dtype") else tf.convert_to_tensor(x)
        ragged = is_ragged(x) or getattr(x, "ragged", False)
        rows, *rest = x.shape
        rows = rows if keep_batch_size or isinstance(x, keras.KerasTensor) else None
        return keras.KerasTensor((rows, *rest), x.dtype, ragged=ragged)

    return keras.tree.map_structure(describe, inputs)


def serving_signature(inputs: Specs, any_length: bool) -> list[Specs]:
    """The signature for `KerasTensor`s. With `any_length`, sequences get an unknown time axis.

    Floats of rank 2 are taken for features, not for a sequence.
    """

    def describe(x: keras.KerasTensor) -> tf.TypeSpec:
        shape = list(x.shape)
        if any_length and len(shape) > (2 if "float" in x.dtype else 1):
            shape[1] = None
        if x.ragged:
            return tf.RaggedTensorSpec(shape, x.dtype, ragged_rank=1)
        return tf.TensorSpec(shape, x.dtype, None if any_length else x.name)

    return [keras.tree.map_structure(describe, inputs)]
