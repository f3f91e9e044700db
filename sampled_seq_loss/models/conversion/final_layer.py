"""The kinds of Keras layer that make logits, behind one interface."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NoReturn

import keras
import tensorflow as tf

from sampled_seq_loss.base.private_apis import layers_of
from sampled_seq_loss.layers import tying

KINDS = "Dense, TimeDistributed(Dense), EinsumDense or ReversibleEmbedding"

_MATRIX_LAYERS = keras.layers.Dense, keras.layers.EinsumDense
# The last axis of the input is summed, and the other axes stay where they are.
_PROJECTING_EQUATION = re.compile(r"(.+)(\w),(?:\2(\w)|(\w)\2)->\1(?:\3|\4)")


@dataclasses.dataclass(frozen=True)
class FinalLayer:
    """One of `KINDS`. To Keras this is a plain object, so a layer that holds it owns nothing."""

    layer: keras.Layer

    @property
    def owner(self) -> keras.Layer:
        """The layer that has the weights."""
        is_wrapper = isinstance(self.layer, keras.layers.TimeDistributed)
        return self.layer.layer if is_wrapper else self.layer

    @property
    def is_reversible(self) -> bool:
        return tying.is_reversible(self.owner)

    @property
    def is_tied(self) -> bool:
        return self.is_reversible and not tying.has_reverse_table(self.owner)

    @property
    def matrix(self) -> keras.Variable | tf.Tensor:
        """The table or its transpose. With LoRA it is a tensor, computed at each use."""
        if not self.is_reversible:
            return self.owner.kernel
        return self.owner.embeddings if self.is_tied else self.owner.reverse_embeddings

    @property
    def is_transposed(self) -> bool:
        """Whether `matrix` is `[H, V]`."""
        if isinstance(self.owner, keras.layers.EinsumDense):
            return not self.owner.equation.split("->")[0].endswith(self.owner.equation[-1], 0, -1)
        return not self.is_tied

    @property
    def vocab_size(self) -> int:
        return int(self.matrix.shape[1 if self.is_transposed else 0])

    @property
    def bias(self) -> keras.Variable | None:
        return None if self.is_reversible else self.owner.bias

    @property
    def casts(self) -> bool:
        """Whether the layer turns the states into its own type."""
        return self.owner.autocast

    def finish(self, logits: tf.Tensor) -> tf.Tensor:
        """What the layer gives, if its product and bias come to `logits`."""
        if not self.is_reversible:
            return self.owner.activation(logits)
        cap = tying.cap_of(self.owner)
        return logits if cap is None else tf.tanh(logits / cap) * cap

    def projects(self, keywords: Mapping[str, object]) -> bool:
        """Whether a call with these keyword arguments makes logits. An embedding also looks up."""
        return not self.is_reversible or bool(keywords.get("reverse"))

    def check(self) -> None:
        """Refuses a layer whose logits are not a product with its matrix, plus a bias."""
        owner = self.owner
        if owner.quantization_mode:
            self.refuse(f"it is quantised to {owner.quantization_mode}")
        for layer in () if self.is_reversible else (self.layer, owner):
            if not tying.has_keras_call(layer):
                self.refuse(f"the class {type(layer).__name__} has a `call` of its own")
        if isinstance(owner, keras.layers.EinsumDense):
            if not _PROJECTING_EQUATION.fullmatch(owner.equation):
                self.refuse(f"its equation {owner.equation!r} does more than project the last axis")
            if self.bias is not None and tuple(self.bias.shape) != (self.vocab_size,):
                self.refuse(f"its bias has the shape {self.bias.shape}, and not [V]")
        if owner.activity_regularizer is not None:
            self.refuse("its `activity_regularizer` needs all logits; `z_loss` can take its place")

    def refuse(self, reason: str) -> NoReturn:
        """Raises the error for a model that cannot be converted at this layer."""
        raise ValueError(
            "`model` must end in logits that a head can reproduce, or in their softmax. Received: "
            f"logits from the layer {self.layer.name!r}, but {reason}."
        )


def final_layers_in(model: keras.Model) -> list[FinalLayer]:
    """Each layer of a fitting kind. A saved trainer knows its own by the position in this list."""
    found = [FinalLayer(layer) for layer in layers_of(model)]
    found = [x for x in found if x.is_reversible or isinstance(x.owner, _MATRIX_LAYERS)]
    wrapped = [x.owner for x in found if x.owner is not x.layer]
    return [x for x in found if x.layer not in wrapped]
