"""A model up to its final layer, as the body of a `SequenceModel`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.private_apis import (
    first_argument,
    intercepting_calls,
    keras_mask,
    mask_dropping_layers,
    set_keras_mask,
)
from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.models.conversion.final_layer import FinalLayer, final_layers_in
from sampled_seq_loss.models.metric_inputs import Ending
from sampled_seq_loss.models.model_inputs import Specs, declared_inputs, symbolic

Masks: TypeAlias = list[tuple[keras.Layer, tf.Tensor]]  # Each with the layer that got it.


@dataclasses.dataclass(frozen=True)
class Cut:
    """Where a model ends and its logits begin. It holds positions, since loading renames layers."""

    final_layer: int  # In `final_layers_in`.
    states_rank: int
    states_dtype: str
    ending: Ending = "linear"
    added_bias: int | None = None  # In `vectors_in`: a bias that the model adds after the layer.
    mask_source: int | None = None  # In `mask_dropping_layers`: the one that gets the labels' mask.
    reads_matrix: bool = False  # The model uses the layer's matrix elsewhere too.


class _Reached(BaseException):
    """Ends a call of the model. Keras would catch an `Exception`, and reword it."""


@serializable
class Trunk(keras.Model):
    """Calls `model`, and returns the states that reach its final layer. The rest never runs."""

    def __init__(self, model: keras.Model, cut: Cut, input_specs: Specs, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, "dtype": model.dtype_policy} | kwargs)
        self.model, self.cut, self.supports_masking = model, cut, True
        self.final = final_layers_in(model)[cut.final_layer]
        self._held = _Held(input_specs)

    @property
    def input_specs(self) -> Specs:
        """Those of a batch that the model accepts."""
        return self._held.specs

    @property
    def bias(self) -> keras.Variable | None:
        """The variable that is added to the logits, in the final layer or after it."""
        if self.cut.added_bias is None:
            return self.final.bias
        return vectors_in(self.model, self.final.vocab_size)[self.cut.added_bias]

    def build(self, _: object) -> None:
        """The model is built already."""

    def call(self, inputs: Nested, training: bool | None = None) -> tf.Tensor:
        position = self.cut.mask_source
        sources = [] if position is None else [mask_dropping_layers(self.model)[position]]
        states, masks = run_to(self.final, self.model, inputs, training, sources)
        if keras_mask(states) is None and masks:
            set_keras_mask(states, masks[0][1])
        return states

    def compute_mask(self, inputs: Nested, mask: Nested) -> None:
        """Adds no mask to that of the states."""

    def compute_output_spec(self, inputs: Specs, training: bool | None = None) -> keras.KerasTensor:
        width = self.final.matrix.shape[0 if self.final.is_transposed else 1]
        return keras.KerasTensor(
            (*[None] * (self.cut.states_rank - 1), width), self.cut.states_dtype
        )

    def get_config(self) -> Config:
        parts = {"model": self.model, "input_specs": self.input_specs}
        config = super().get_config() | keras.saving.serialize_keras_object(parts)
        # The model's own loss and optimiser take no part in training, and may not be loadable.
        config["model"].pop("compile_config", None)
        return config | {"cut": dataclasses.asdict(self.cut)}

    @classmethod
    def from_config(cls, config: Config) -> "Trunk":
        config = dict(config)
        model = restore(config.pop("model"))
        specs = keras.saving.deserialize_keras_object(config.pop("input_specs"))
        if declared_inputs(model) is None:
            model(symbolic(specs))  # It may make its layers only now.
        return cls(model, Cut(**config.pop("cut")), specs, **config)


@dataclasses.dataclass(frozen=True)
class _Held:
    """Keeps Keras from wrapping the lists and dicts in `specs`."""

    specs: Specs


def vectors_in(model: keras.Model, size: int) -> list[keras.Variable]:
    """The weights that have the shape of a bias."""
    return [x for x in model.weights if tuple(x.shape) == (size,) and "float" in x.dtype]


def mask_given(args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor | None:
    """The Keras mask of a call's first argument."""
    mask = kwargs.get("mask")
    return mask if isinstance(mask, tf.Tensor) else keras_mask(first_argument(args, kwargs))


def run_to(
    final: FinalLayer,
    model: keras.Model,
    inputs: Nested,
    training: bool | None,
    watched: Sequence[keras.Layer],
) -> tuple[tf.Tensor, Masks]:
    """The states that reach `final`, and in order the masks that the `watched` layers got."""
    masks = []

    def stop(
        layer: keras.Layer, call: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        mask = mask_given(args, kwargs)
        if layer is final.layer and final.projects(kwargs):
            states = tf.identity(first_argument(args, kwargs))
            set_keras_mask(states, mask)
            raise _Reached(states)
        if mask is not None and layer in watched:
            masks.append((layer, mask))
        return call(*args, **kwargs)

    try:
        with intercepting_calls([final.layer, *watched], stop):
            model(inputs, training=training)
    except _Reached as reached:
        return reached.args[0], masks
    final.refuse("this call of the model never reached it")
