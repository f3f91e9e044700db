"""Runs a model on a small batch, to learn where its logits come from and what happens to them.

Nothing here changes the model: each call is in a `StatelessScope`.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import (
    first_argument,
    intercepting_calls,
    keras_mask,
    layers_of,
    mask_dropping_layers,
    set_keras_mask,
    without_remat,
)
from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.models.conversion.example_inputs import possible_inputs
from sampled_seq_loss.models.conversion.final_layer import KINDS, FinalLayer, final_layers_in
from sampled_seq_loss.models.conversion.outputs import choose_output, outputs_of
from sampled_seq_loss.models.conversion.own_loss import read_own_loss
from sampled_seq_loss.models.conversion.tail import read_tail
from sampled_seq_loss.models.conversion.trunk import (
    Approach,
    Cut,
    Masks,
    Trunk,
    approach_to,
    mask_given,
    run_watching,
)
from sampled_seq_loss.models.model_inputs import declared_inputs, is_stateful, symbolic

# What a model raises for inputs of a type or shape that it was not written for.
_UNFIT_INPUT = (TypeError, ValueError, LookupError, tf.errors.OpError)


@dataclasses.dataclass(frozen=True)
class _Projection:
    """One call of a layer that may be the final one."""

    final: FinalLayer
    states: tf.Tensor
    logits: tf.TensorSpec


def probe(
    model: keras.Model,
    projection: keras.Layer | str | None,
    example: Nested,
    output_name: int | str | None,
    replace_loss: bool,
) -> tuple[Trunk, Config]:
    """The model without its final layer, and the options of a head that can take its place."""
    finals = final_layers_in(model)
    named = None if projection is None else _find_named(model, finals, projection)
    with warnings.catch_warnings(), without_remat(layers_of(model)):
        warnings.simplefilter("ignore")  # The model's own warnings come again when it trains.
        inputs, results, calls = _run_once(model, finals, example)
        output = choose_output(model, outputs_of(model, results), output_name)
        call = _last_projection(model, calls, keras.tree.flatten(results)[output.position], named)
        final, approach = call.final, approach_to(call.final, model)
        final.check()
        tail = read_tail(model, final, inputs, output, call.logits)
        _check_added_losses(model, final, approach, inputs)
        mask_source = _find_mask_source(model, approach, inputs)
        own = {} if replace_loss else read_own_loss(model, inputs, results, output, tail.ending)
    cut = Cut(
        final_layer=finals.index(final),
        states_rank=call.states.shape.rank,
        states_dtype=call.states.dtype.name,
        ending=tail.ending,
        added_bias=tail.added_bias,
        mask_source=mask_source,
        reads_matrix=tail.reads_matrix,
        keeps_mask=tail.keeps_mask,
        output=output,
    )
    declared = declared_inputs(model)
    specs = symbolic(inputs if declared is None else declared, is_stateful(model))
    trunk = Trunk(model, cut, specs, name="trunk")
    return trunk, own | {"temperature": tail.temperature, "soft_cap": tail.soft_cap}


def _check_added_losses(
    model: keras.Model, final: FinalLayer, approach: Approach, inputs: Nested
) -> None:
    with keras.StatelessScope(collect_losses=True) as whole:
        model(inputs, training=True)
    with keras.StatelessScope(collect_losses=True) as cut:
        approach([inputs], {"training": True})
    if len(cut.losses) < len(whole.losses):
        final.refuse(
            "the model adds a loss after it, or for another output. Add that loss on the way to "
            "the layer"
        )


def _find_named(
    model: keras.Model, finals: list[FinalLayer], projection: keras.Layer | str
) -> FinalLayer:
    matches = [
        final
        for final in finals
        if any(projection in (layer, layer.name) for layer in (final.layer, final.owner))
    ]
    if len(matches) != 1:
        raise ValueError(
            f"`projection` must be one {KINDS} in {model.name!r}, or its name. Received: "
            f"{projection!r}, which fits {len(matches)} of {[x.layer.name for x in finals]}."
        )
    return matches[0]


def _run_once(
    model: keras.Model, finals: list[FinalLayer], example: Nested
) -> tuple[Nested, Nested, list[_Projection]]:
    """Inputs that the model accepts, its outputs for them, and its calls of `finals`."""
    calls: list[_Projection] = []

    def note(
        layer: keras.Layer, call: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        final, result = FinalLayer(layer), call(*args, **kwargs)
        if final.projects(kwargs) and tf.executing_eagerly():
            states = first_argument(args, kwargs)
            calls.append(_Projection(final, states, tf.TensorSpec.from_tensor(result)))
        return result

    errors = []
    given = [keras.tree.map_structure(tf.convert_to_tensor, example)] if example is not None else []
    for inputs in given or possible_inputs(model):
        calls.clear()
        try:
            with keras.StatelessScope(), intercepting_calls([x.layer for x in finals], note):
                return inputs, model(inputs, training=False), calls
        except _UNFIT_INPUT as error:
            errors.append(error)
    advice = "" if given else " Pass a batch of real inputs as `example`."
    raise ValueError(
        f"`model` must run on {'`example`' if given else 'made-up inputs'}, which shows where its "
        f"logits come from.{advice} Received: this error from {model.name!r}. {errors[0]}"
    ) from errors[0]


def _last_projection(
    model: keras.Model, calls: list[_Projection], output: tf.Tensor, named: FinalLayer | None
) -> _Projection:
    if len(output.shape) not in (2, 3):
        raise ValueError(
            f"The logits of `model` must be [B, T, V] or [B, V]. Received: shape {output.shape}."
        )
    width = output.shape[-1]
    fitting = [x for x in calls if (x.final == named if named else x.logits.shape[-1] == width)]
    if not fitting:
        wanted = f"`projection`, {named.layer.name!r}" if named else f"a {KINDS} with {width} units"
        raise ValueError(
            f"`model` must get its logits from {wanted}, outside any tf.function or loop of its "
            f"own. Received: {model.name!r}, which makes no such call. Its last layer is "
            f"{layers_of(model)[-1].name!r}. For any other ending, join the rest of the model to a "
            "SampledSoftmax in a SequenceModel."
        )
    return fitting[-1]


def _find_mask_source(model: keras.Model, approach: Approach, inputs: Nested) -> int | None:
    """The layer whose mask would reach the final one, if Keras's recurrent layers passed masks on.

    Making them do so for good could change the model's logits, so the trunk takes the mask there.
    """
    layers = mask_dropping_layers(model)
    if all(layer.supports_masking for layer in layers):
        return None

    def arriving_mask(marked: keras.Layer | None) -> tuple[tf.Tensor | None, Masks]:
        with keras.StatelessScope(), intercepting_calls([marked] if marked else [], _marking):
            states, masks = run_watching(approach, inputs, False, layers)
        return keras_mask(states), masks

    with contextlib.suppress(*_UNFIT_INPUT), _passing_masks(layers):
        arriving, masks = arriving_mask(None)
        for layer, mask in masks:  # Equal values alone may be chance, as for a source and a target.
            if _are_equal(arriving, mask) and _are_equal(arriving_mask(layer)[0], _marked(mask)):
                return layers.index(layer)
    return None


def _marking(_: keras.Layer, call: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Gives a layer's sequence of states a mask that can be recognised later."""
    mask, result = mask_given(args, kwargs), call(*args, **kwargs)
    states = keras.tree.flatten(result)[0]
    if mask is not None and len(states.shape) == 3:
        set_keras_mask(states, _marked(mask))
    return result


def _marked(mask: tf.Tensor) -> tf.Tensor:
    return tf.concat([mask[:, :-1], tf.concat([~mask[:1, -1:], mask[1:, -1:]], 0)], 1)


def _are_equal(one: tf.Tensor | None, other: tf.Tensor) -> bool:
    return one is not None and np.array_equal(one, other)


@contextlib.contextmanager
def _passing_masks(layers: list[keras.Layer]) -> Iterator[None]:
    dropping = [layer for layer in layers if not layer.supports_masking]
    try:
        for layer in dropping:
            layer.supports_masking = True
        yield
    finally:
        for layer in dropping:
            layer.supports_masking = False
