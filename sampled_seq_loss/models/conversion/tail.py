"""What a model does after its final layer, found by putting known logits in that layer's place."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import (
    first_argument,
    intercepting_calls,
    layers_of,
    unwrap_variable,
)
from sampled_seq_loss.base.types import Nested
from sampled_seq_loss.models import tying
from sampled_seq_loss.models.conversion.final_layer import ENDINGS, FinalLayer
from sampled_seq_loss.models.conversion.trunk import mask_given, vectors_in
from sampled_seq_loss.models.metric_inputs import Ending

# Relative to a token's largest output. The known logits are exact even in half precision.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 0.02


class Tail(NamedTuple):
    """The fields of `Cut` with the same names."""

    ending: Ending
    added_bias: int | None
    reads_matrix: bool


@dataclasses.dataclass
class _Trial:
    """One call of the model, in which the final layer gives `logits` whatever it gets."""

    final: FinalLayer
    logits: tf.Tensor
    scope: keras.StatelessScope
    states: list[tf.Tensor] = dataclasses.field(default_factory=list)
    mask: tf.Tensor | None = None
    earlier_losses: int = 0
    later_layers: list[keras.Layer] = dataclasses.field(default_factory=list)

    def around(
        self, layer: keras.Layer, call: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        if layer is self.final.layer and self.final.projects(kwargs):
            self.states.append(first_argument(args, kwargs))
            self.mask, self.earlier_losses = mask_given(args, kwargs), len(self.scope.losses)
            return keras.activations.get(self.final.activation)(self.logits)
        if self.states:
            self.later_layers.append(layer)
        return call(*args, **kwargs)

    def culprit(self, model: keras.Model) -> str:
        """Who has the logits after the final layer."""
        if self.later_layers:
            return " or ".join(f"the layer {layer.name!r}" for layer in self.later_layers)
        callers = [x for x in layers_of(model) if self.final.layer in layers_of(x)[1:]]
        return " or ".join(f"the code of {layer.name!r}" for layer in callers)


def read_tail(model: keras.Model, final: FinalLayer, inputs: Nested, like: tf.TensorSpec) -> Tail:
    """Refuses a model that does more to its logits, shaped `like`, than a bias and a softmax."""
    tail, in_training = (_try(model, final, inputs, like, training) for training in (False, True))
    if in_training.added_bias != tail.added_bias:
        final.refuse("the model adds another bias to them in training than outside it")
    return tail._replace(reads_matrix=tail.reads_matrix or in_training.reads_matrix)


def _try(
    model: keras.Model, final: FinalLayer, inputs: Nested, like: tf.TensorSpec, training: bool
) -> Tail:
    # A new bias is all zeros, which would hide how it is used.
    rng, vectors = np.random.default_rng(0), vectors_in(model, final.vocab_size)
    biases = [tf.cast(rng.integers(1, 4, x.shape), x.dtype) for x in vectors]
    others = [x for x in model.weights if "float" in x.dtype and not any(x is y for y in vectors)]
    weights = [*biases, *(copy for x in others for copy in _copies_of(x))]
    matrix = _copies_of(final.matrix)

    scope = keras.StatelessScope(list(zip(vectors, biases, strict=True)), collect_losses=True)
    trial = _Trial(final, _known_logits(like), scope)
    with tf.GradientTape() as tape, tf.GradientTape(watch_accessed_variables=False) as of_matrix:
        tape.watch(weights)
        of_matrix.watch(matrix)
        with scope, intercepting_calls(layers_of(model), trial.around):
            outputs = keras.tree.flatten(model(inputs, training=training))

    culprit = trial.culprit(model)
    if len(trial.states) != 1 or len(outputs) != 1:
        final.refuse(
            f"with training={training} the model calls it {len(trial.states)} times, for "
            f"{len(outputs)} outputs"
        )
    if len(scope.losses) > trial.earlier_losses:
        final.refuse(f"{culprit} adds a loss after it. Add that loss before the call of the layer")
    # A weight that does nothing to the logits yet may do so once it is trained.
    used = [i for i, x in enumerate(tape.gradient(outputs[0], weights)) if x is not None]
    takes_bias = final.bias is None and tying.cap_of(final.owner) is None
    added = used[0] if takes_bias and len(used) == 1 and used[0] < len(biases) else None
    logits = _numbers(trial.logits) + (0 if added is None else _numbers(biases[added]))
    ending = _ending_of(outputs[0], logits, trial) if added is not None or not used else None
    if ending is None:
        final.refuse(f"{culprit} changes them{' in training' if training else ''}")
    of_rest = of_matrix.gradient([*trial.states, *scope.losses], matrix)
    return Tail(ending, added, reads_matrix=any(x is not None for x in of_rest))


def _copies_of(variable: keras.Variable) -> list[tf.Variable]:
    """Outside a replica, a tape can follow only these."""
    strategy = tf.distribute.get_strategy()
    return list(strategy.experimental_local_results(unwrap_variable(variable)))


def _known_logits(like: tf.TensorSpec) -> tf.Tensor:
    """Small ones for every other token, and for the rest large ones, which show a cap or a clip."""
    steps = np.random.default_rng(1).integers(-15, 16, like.shape, np.int8)
    sizes = np.resize(np.array([0.25, 8], np.float32), [*like.shape[:-1], 1])
    return tf.cast(steps * sizes, like.dtype)


def _ending_of(outputs: tf.Tensor, logits: np.ndarray, trial: _Trial) -> Ending | None:
    """The function that gives the real tokens' `outputs` from their `logits`, if there is one."""
    if tuple(outputs.shape) != logits.shape:
        return None
    fits = trial.mask is not None and tuple(trial.mask.shape) == logits.shape[:-1]
    real = np.asarray(trial.mask, bool) if fits else ...
    is_half = min(outputs.dtype.size, trial.logits.dtype.size) == 2
    for ending in ENDINGS:
        expected = keras.activations.get(ending)(tf.constant(logits[real])).numpy()
        room = (_HALF_TOLERANCE if is_half else _TOLERANCE) * np.abs(expected).max(
            -1, keepdims=True
        )
        if np.all(np.abs(_numbers(outputs)[real] - expected) <= room):
            return ending
    return None


def _numbers(tensor: tf.Tensor) -> np.ndarray:
    return tf.cast(tensor, tf.float32).numpy()
