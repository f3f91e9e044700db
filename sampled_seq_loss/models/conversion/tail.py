"""What a model does after its final layer, found by putting known logits in that layer's place."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import (
    first_argument,
    graph_of,
    intercepting_calls,
    keras_mask,
    layers_of,
    mask_dropping_layers,
    unwrap_variable,
)
from sampled_seq_loss.base.types import Nested
from sampled_seq_loss.layers import tying
from sampled_seq_loss.metrics.metric_inputs import Ending
from sampled_seq_loss.models.conversion.final_layer import FinalLayer
from sampled_seq_loss.models.conversion.outputs import Output
from sampled_seq_loss.models.conversion.trunk import mask_given, vectors_in

# Relative to a token's largest output. The known logits are exact even in half precision.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 0.02
# The logits that show a scale and a cap are minus these powers of two, or as many as V allows.
_LEAST_POWER, _MOST_POWER, _RUNGS = -8, 14, 12


class Tail(NamedTuple):
    """The model gives the `ending` of the logits that a head has with this bias and curve."""

    ending: Ending
    added_bias: int | None  # As in `Cut`, like the next two.
    reads_matrix: bool
    keeps_mask: bool
    temperature: float
    soft_cap: float | None


class _Curve(NamedTuple):
    ending: Ending
    scale: float = 1.0
    cap: float | None = None

    def of(self, logits: np.ndarray) -> np.ndarray:
        scaled = logits * np.float32(self.scale)
        capped = scaled if self.cap is None else np.tanh(scaled / self.cap) * self.cap
        return keras.activations.get(self.ending)(tf.constant(capped)).numpy()


@dataclasses.dataclass
class _Trial:
    """One call of the model, in which the final layer's product gives `logits` whatever it gets."""

    model: keras.Model
    final: FinalLayer
    logits: tf.Tensor
    states: list[tf.Tensor] = dataclasses.field(default_factory=list)
    mask: tf.Tensor | None = None
    later_layers: list[keras.Layer] = dataclasses.field(default_factory=list)

    def run(self, inputs: Nested, training: bool, output: Output) -> tf.Tensor:
        with intercepting_calls(layers_of(self.model), self._around):
            return keras.tree.flatten(self.model(inputs, training=training))[output.position]

    def _around(
        self, layer: keras.Layer, call: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        if layer is self.final.layer and self.final.projects(kwargs):
            self.states.append(first_argument(args, kwargs))
            self.mask = mask_given(args, kwargs)
            return self.final.finish(tf.identity(self.logits))
        if self.states:
            self.later_layers.append(layer)
        return call(*args, **kwargs)

    def culprit(self) -> str:
        """Who may have changed the logits."""
        callers = [x for x in layers_of(self.model) if self.final.layer in layers_of(x)[1:]]
        found = [f"the layer {layer.name!r}" for layer in self.later_layers]
        found = found or [f"the code of {x.name!r}" for x in callers if graph_of(x) is None]
        name = getattr(getattr(self.final.owner, "activation", None), "__name__", "linear")
        found += [] if name in get_args(Ending) else [f"its activation {name}"]
        return " or ".join(found) or "an operation after it"


def read_tail(
    model: keras.Model, final: FinalLayer, inputs: Nested, output: Output, like: tf.TensorSpec
) -> Tail:
    """Refuses a model that does more to its logits, shaped `like`, than a head can."""
    tails = [_try(model, final, inputs, output, like, training) for training in (False, True)]
    # Made-up inputs are all alike, which would hide one that is added to the logits.
    varied = keras.tree.map_structure(_varied, inputs)
    if _accepts(model, varied, output, like):
        tails.append(_try(model, final, varied, output, like, False))
    if len({tail._replace(reads_matrix=False) for tail in tails}) > 1:
        final.refuse("what the model does to them depends on `training` or on its inputs")
    return tails[0]._replace(reads_matrix=any(tail.reads_matrix for tail in tails))


def _varied(values: tf.Tensor) -> tf.Tensor:
    """Only smaller ones, so that ids stay valid. Ids that come as floats stay whole."""
    if values.dtype == tf.string or isinstance(values, tf.RaggedTensor):
        return values
    numbers, draws = values.numpy(), np.random.default_rng(2).uniform(0.5, 1, values.shape)
    factors = draws if values.dtype.is_floating and numbers.max(initial=0) <= 1 else draws > 0.6
    return tf.cast(numbers * factors, values.dtype)


def _accepts(model: keras.Model, inputs: Nested, output: Output, like: tf.TensorSpec) -> bool:
    try:
        with keras.StatelessScope():
            result = keras.tree.flatten(model(inputs, training=False))[output.position]
    except (ValueError, tf.errors.OpError):
        return False
    return result.shape == like.shape


def _try(
    model: keras.Model,
    final: FinalLayer,
    inputs: Nested,
    output: Output,
    like: tf.TensorSpec,
    training: bool,
) -> Tail:
    # A new bias is all zeros, which would hide how it is used.
    rng, vectors = np.random.default_rng(0), vectors_in(model, final.vocab_size)
    biases = [tf.cast(rng.integers(1, 4, x.shape), x.dtype) for x in vectors]
    others = [x for x in model.weights if "float" in x.dtype and not any(x is y for y in vectors)]
    others += [x for y in layers_of(model) for x in vars(y).values() if _is_float_variable(x)]
    weights = [*biases, *(copy for x in others for copy in _copies_of(x))]
    matrix = _copies_of(final.matrix)

    scope = keras.StatelessScope(list(zip(vectors, biases, strict=True)), collect_losses=True)
    trial = _Trial(model, final, _known_logits(like))
    with tf.GradientTape() as tape, tf.GradientTape(watch_accessed_variables=False) as of_matrix:
        tape.watch(weights)
        of_matrix.watch(matrix)
        with scope:
            result = trial.run(inputs, training, output)
    if len(trial.states) != 1:
        final.refuse(f"with training={training} the model calls it {len(trial.states)} times")

    def measured_curves() -> Iterator[_Curve]:
        ladder = _Trial(model, final, _ladder(like))
        with keras.StatelessScope([(x, tf.zeros_like(x)) for x in vectors]):
            found = _numbers(ladder.run(inputs, training, output))
        first = (0,) * (found.ndim - 1)
        yield from _curves_through(_numbers(ladder.logits)[first], found[first], result.dtype)

    # A weight that does nothing to the logits yet may do so once it is trained.
    used = [i for i, x in enumerate(tape.gradient(result, weights)) if x is not None]
    added = used[0] if final.bias is None and len(used) == 1 and used[0] < len(biases) else None
    logits = _numbers(trial.logits) + (0 if added is None else _numbers(biases[added]))
    plain = [_Curve(ending, cap=tying.cap_of(final.owner)) for ending in get_args(Ending)]
    is_plausible = (added is not None or not used) and tuple(result.shape) == logits.shape
    curves = itertools.chain(plain, measured_curves()) if is_plausible else ()
    curve = next((x for x in curves if _fits(x, logits, result, trial)), None)
    if curve is None:
        final.refuse(f"{trial.culprit()} changes them{' in training' if training else ''}")
    of_rest = of_matrix.gradient([*trial.states, *scope.losses], matrix)
    reads_matrix = any(x is not None for x in of_rest)
    is_deleted = trial.mask is not None and keras_mask(result) is None
    keeps_mask = not is_deleted or final.layer in mask_dropping_layers(model)
    return Tail(curve.ending, added, reads_matrix, keeps_mask, 1 / curve.scale, curve.cap)


def _is_float_variable(value: object) -> bool:
    """TensorFlow's own are not among a model's weights."""
    return isinstance(value, tf.Variable) and value.dtype.is_floating


def _copies_of(variable: keras.Variable) -> list[tf.Variable]:
    """Outside a replica, a tape can follow only these."""
    strategy = tf.distribute.get_strategy()
    return list(strategy.experimental_local_results(unwrap_variable(variable)))


def _known_logits(like: tf.TensorSpec) -> tf.Tensor:
    """Small ones for every other token, and for the rest large ones, which show a cap or a clip."""
    steps = np.random.default_rng(1).integers(-15, 16, like.shape, np.int8)
    sizes = np.resize(np.array([0.25, 8], np.float32), [*like.shape[:-1], 1])
    return tf.cast(steps * sizes, like.dtype)


def _ladder(like: tf.TensorSpec) -> tf.Tensor:
    """Zero for the first class, and ever lower logits for the next ones."""
    row, count = np.zeros(like.shape[-1], np.float32), min(like.shape[-1] - 1, _RUNGS)
    row[1 : count + 1] = -(2 ** np.linspace(_LEAST_POWER, _MOST_POWER, count).round())
    return tf.cast(np.broadcast_to(row, like.shape), like.dtype)


def _curves_through(ladder: np.ndarray, outputs: np.ndarray, dtype: tf.DType) -> Iterator[_Curve]:
    """For each ending, the scale and cap that would give one token's `outputs`."""
    rungs, digits = -ladder[ladder < 0].astype(np.float64), 2 if dtype.size == 2 else 6
    outputs = outputs[: len(rungs) + 1].astype(np.float64)
    for ending in get_args(Ending):
        with np.errstate(all="ignore"):
            logs = np.log(outputs) if ending == "softmax" else outputs
            drops = logs[0] - logs[1:]
            is_flat = len(drops) > 1 and np.isfinite(drops[-1]) and drops[-1] < 1.01 * drops[-2]
            cap = float(f"{drops[-1]:.{digits}g}") if is_flat else None
        # The largest drop that the cap has not flattened is the most exact.
        usable = np.flatnonzero((drops > 0) & (drops < min((cap or np.inf) * 0.8, 16)))
        if usable.size:
            drop, rung = drops[usable[-1]], rungs[usable[-1]]
            scale = (drop if cap is None else cap * np.arctanh(drop / cap)) / rung
            if abs(scale - 1) < 10.0**-digits:
                yield _Curve(ending, 1.0, cap)
            yield _Curve(ending, float(f"{scale:.6g}"), cap)


def _fits(curve: _Curve, logits: np.ndarray, outputs: tf.Tensor, trial: _Trial) -> bool:
    """Whether it gives the real tokens' `outputs` from their `logits`."""
    has_mask = trial.mask is not None and tuple(trial.mask.shape) == logits.shape[:-1]
    real = np.asarray(trial.mask, bool) if has_mask else ...
    is_half = min(outputs.dtype.size, trial.logits.dtype.size) == 2
    expected = curve.of(logits[real])
    largest = np.abs(expected).max(-1, keepdims=True)
    room = (_HALF_TOLERANCE if is_half else _TOLERANCE) * largest
    return bool(np.all(np.abs(_numbers(outputs)[real] - expected) <= room))


def _numbers(tensor: tf.Tensor) -> np.ndarray:
    return tf.cast(tensor, tf.float32).numpy()
