"""A model up to its final layer, as the body of a `SequenceModel`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.private_apis import (
    Interceptor,
    calls_in,
    first_argument,
    graph_of,
    intercepting_calls,
    keras_mask,
    layers_of,
    mask_dropping_layers,
    set_keras_mask,
    without_remat,
)
from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.metrics.metric_inputs import Ending
from sampled_seq_loss.models.conversion.final_layer import FinalLayer, final_layers_in
from sampled_seq_loss.models.conversion.outputs import Output
from sampled_seq_loss.models.model_inputs import Specs, declared_inputs, symbolic

Masks: TypeAlias = list[tuple[keras.Layer, tf.Tensor]]  # Each with the layer that got it.
# From the arguments of a layer's call to the states that reach the final layer inside it.
Approach: TypeAlias = Callable[[Sequence[object], Mapping[str, object]], tf.Tensor]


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
    keeps_mask: bool = True  # The model's output has the mask that the layer gives.
    output: Output = dataclasses.field(default=Output(0, 1, (0,)))


@serializable
class Trunk(keras.Model):
    """Gives the states that reach the final layer of `model`. The rest never runs."""

    def __init__(self, model: keras.Model, cut: Cut, input_specs: Specs, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, "dtype": model.dtype_policy} | kwargs)
        self.model, self.cut, self.supports_masking = model, cut, True
        self.final = final_layers_in(model)[cut.final_layer]
        self._held = _Held(input_specs, approach_to(self.final, model))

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
        states, masks = run_watching(self._held.approach, inputs, training, sources)
        if keras_mask(states) is None and masks:
            set_keras_mask(states, masks[0][1])
        return states

    def compute_mask(self, inputs: Nested, mask: Nested) -> None:
        """Adds no mask to that of the states."""

    def rematerialized_call(self, call: Interceptor, *args: Any, **kwargs: Any) -> Interceptor:
        """A `RematScope` applies to the model's layers alone."""
        return call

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
        cut: Config = {k: Output(**x) if k == "output" else x for k, x in config.pop("cut").items()}
        return cls(model, Cut(**cut), specs, **config)


@dataclasses.dataclass(frozen=True)
class _Held:
    """Keeps Keras from wrapping the lists and dicts in `specs`."""

    specs: Specs
    approach: Approach


def vectors_in(model: keras.Model, size: int) -> list[keras.Variable]:
    """The weights that have the shape of a bias."""
    return [x for x in model.weights if tuple(x.shape) == (size,) and "float" in x.dtype]


def mask_given(args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor | None:
    """The Keras mask of a call's first argument."""
    mask = kwargs.get("mask")
    return mask if isinstance(mask, tf.Tensor) else keras_mask(first_argument(args, kwargs))


def run_watching(
    approach: Approach, inputs: Nested, training: bool | None, watched: Sequence[keras.Layer]
) -> tuple[tf.Tensor, Masks]:
    """The states, and in order the masks that the `watched` layers got."""
    masks = []

    def note(
        layer: keras.Layer, call: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        if (mask := mask_given(args, kwargs)) is not None:
            masks.append((layer, mask))
        return call(*args, **kwargs)

    with intercepting_calls(watched, note):
        return approach([inputs], {"training": training}), masks


def approach_to(final: FinalLayer, layer: keras.Layer) -> Approach:
    """A functional model is cut by its graph. Any other layer is called, and stopped."""
    if layer is final.layer:
        return lambda args, kwargs: _states_in(final, args, kwargs)
    if (graph := graph_of(layer)) is None:
        return lambda args, kwargs: _call_until(final, layer, args, kwargs)
    last = next(
        call
        for call in calls_in(graph)
        if final.layer in layers_of(call.layer)
        and (call.layer is not final.layer or final.projects(call.kwargs))
    )
    arguments, inside = [list(last.args), dict(last.kwargs)], approach_to(final, last.layer)
    needed = {id(x): x for x in keras.tree.flatten(arguments) if isinstance(x, keras.KerasTensor)}
    with keras.RematScope(mode=None):
        before = keras.Model(graph.input, list(needed.values()), name=layer.name)
    if graph is not layer:  # A Sequential takes other lengths than the one that it was built on.
        before.input_spec = None

    def approach(args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor:
        training = kwargs.get("training")
        tensors = keras.tree.flatten(before(*args, **kwargs))
        found = dict(zip(needed, tensors, strict=True))
        args, kwargs = keras.tree.map_structure(lambda x: found.get(id(x), x), arguments)
        return inside(args, {"training": training, **kwargs})

    return approach


def _states_in(
    final: FinalLayer, args: Sequence[object], kwargs: Mapping[str, object]
) -> tf.Tensor:
    """The first argument, in the layer's type and with its mask."""
    given = first_argument(args, {k: x for k, x in kwargs.items() if k != "training"})
    states = tf.identity(tf.cast(given, final.owner.compute_dtype) if final.casts else given)
    set_keras_mask(states, mask_given([given], kwargs))
    return states


class _Reached(BaseException):
    """Ends a call of a layer. Keras would catch an `Exception`, and reword it."""


def _call_until(
    final: FinalLayer, layer: keras.Layer, args: Sequence[object], kwargs: Mapping[str, object]
) -> tf.Tensor:
    def stop(_: keras.Layer, call: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if final.projects(kwargs):
            raise _Reached(_states_in(final, args, kwargs))
        return call(*args, **kwargs)

    # No gradient would leave a rematerialised call that is stopped.
    stopped = [x for x in layers_of(layer) if final.layer in layers_of(x)]
    try:
        with without_remat(stopped), intercepting_calls([final.layer], stop):
            layer(*args, **kwargs)
    except _Reached as reached:
        return reached.args[0]
    final.refuse("this call of the model never reached it")
