"""What Keras's files lose of a fine-tuning run: its LoRA factors, and what was frozen."""

from collections.abc import Mapping, MutableMapping

import keras

from sampled_seq_loss.base.private_apis import parts_of
from sampled_seq_loss.base.types import Config, TensorLike


def has_lora(layer: keras.Layer) -> bool:
    return getattr(layer, "lora_enabled", False)


def describe_tuning(model: keras.Model) -> Config:
    """By position, since a subclassed model makes its layers anew, unfrozen and without LoRA."""
    layers = parts_of(model)
    return {
        "lora": [[x.lora_rank, x.lora_alpha] if has_lora(x) else None for x in layers],
        "layers": [layer.trainable for layer in layers],
        "weights": [variable.trainable for variable in model.weights],
    }


def restore_tuning(model: keras.Model, tuning: Config) -> None:
    """The inverse of `describe_tuning`, for a model that has the same layers."""
    layers = parts_of(model)
    if len(layers) != len(tuning["layers"]):
        return
    for layer, lora, trainable in zip(layers, tuning["lora"], tuning["layers"], strict=True):
        if lora and not has_lora(layer):
            layer.enable_lora(*lora)
        if layer.trainable != trainable:
            layer.trainable = trainable
    if len(model.weights) == len(tuning["weights"]):
        for variable, trainable in zip(model.weights, tuning["weights"], strict=True):
            variable.trainable = trainable


class Adapters(keras.Layer):
    """Saves the weights of layers with LoRA as they are. It must load after those layers.

    Keras saves their sum, and loads zeros for both factors, which then get no gradient.
    """

    def __init__(self, layers: list[keras.Layer]) -> None:
        super().__init__(name="adapters")
        self._weights_of_layers = lambda: [x for layer in layers for x in layer.weights]

    def save_own_variables(self, store: MutableMapping[str, TensorLike]) -> None:
        for number, variable in enumerate(self._weights_of_layers()):
            store[str(number)] = variable

    def load_own_variables(self, store: Mapping[str, TensorLike]) -> None:
        """A file without them holds the sums, so the factors start anew."""
        for number, variable in enumerate(self._weights_of_layers()):
            if len(store.keys()):
                variable.assign(store[str(number)])
            elif variable.name.startswith("lora_") and variable.name.endswith("_a"):
                variable.assign(keras.initializers.HeUniform()(variable.shape, variable.dtype))
