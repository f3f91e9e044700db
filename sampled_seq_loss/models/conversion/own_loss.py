"""Whether a model's own loss is the trainer's, found by trying it on known logits."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import overrides
from sampled_seq_loss.base.private_apis import loss_weights_of
from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.metrics.metric_inputs import Ending
from sampled_seq_loss.models.conversion.outputs import Output, outputs_of

# From ids, and the output that holds their logits, to the model's loss without its added terms.
Loss: TypeAlias = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_IDS = 16  # The trial has this many of the first ids, of the last, and of each list in the loss.
_FAILURES = (TypeError, ValueError, LookupError, AttributeError, RuntimeError, tf.errors.OpError)
_TOLERANCE = 1e-4


class _Trial(NamedTuple):
    value: float
    counts: np.ndarray  # For each label, whether it has a gradient.
    plain: float  # The sum of those labels' cross-entropies,
    smooth: float  # and of their cross-entropies with the uniform distribution.


def read_own_loss(
    model: keras.Model, inputs: Nested, results: Nested, output: Output, ending: Ending
) -> Config:
    """The `ignore_class` and smoothing of the model's loss. Refuses any other kind of loss.

    `results` are the model's outputs for `inputs`.
    """
    for name in ("train_step", "test_step"):
        if overrides(model, keras.Model, name):
            _refuse(model, f"it has its own `{name}`")
    like = keras.tree.flatten(results)[output.position]
    if overrides(model, keras.Model, "compute_loss"):
        loss, compiled = _computed_loss(model, inputs, results, output), None
    elif (compiled := _compiled_loss(model, results, output)) is None:
        return {}
    else:
        loss = _as_loss(compiled)
    try:
        with keras.StatelessScope([(x, x) for x in model.weights if x.regularizer]):
            labels = _trial_labels(loss, *like.shape)
            trials = [_try(loss, labels, like.shape[-1], ending, seed) for seed in (0, 1)]
    except _FAILURES as error:
        _refuse(model, f"it fails on ids, its outputs and weights of 1: {str(error)[:300]}")
    ignored = np.unique(labels[~trials[0].counts]).tolist()
    if len(ignored) > 1 or np.isin(labels[trials[0].counts], ignored).any():
        _refuse(model, "it leaves out other tokens than those of one label")
    if (smoothing := _smoothing_of(*trials)) is None:
        _refuse(
            model,
            f"it gives {trials[0].value:.4g} where that mean is "
            f"{trials[0].plain / trials[0].counts.sum():.4g}. See its reduction and `from_logits`",
        )
    config: Config = getattr(compiled, "get_config", lambda: {})()  # It may name a negative class.
    declared = config.get("ignore_class")
    return {"ignore_class": ignored[0] if ignored else declared, "label_smoothing": smoothing}


def _refuse(model: keras.Model, reason: str) -> NoReturn:
    raise ValueError(
        "The loss of `model` must be the mean cross-entropy of its logits, which is what the "
        f"trainer computes. Received: {model.name!r}, but {reason}. To train with the trainer's "
        "loss in its place, pass replace_loss=True."
    )


def _compiled_loss(
    model: keras.Model, results: Nested, output: Output
) -> Callable[..., object] | None:
    if not model.compiled or model.loss is None:
        return None
    for other in outputs_of(model, results):
        if other != output and other.entry_of(model.loss) is not None:
            _refuse(model, f"its output {other.names[-1]!r} has a loss too")
    if (weight := output.entry_of(loss_weights_of(model))) not in (None, 1):
        _refuse(model, f"its `loss_weights` is {weight}")
    return keras.losses.get(output.entry_of(model.loss))


def _as_loss(compiled: Callable[..., object]) -> Loss:
    """As Keras calls it: with floats, and with a mean over what a function gives."""
    reduce = tf.reduce_sum if isinstance(compiled, keras.Loss) else tf.reduce_mean

    def loss(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        ids = tf.cast(labels, tf.float32)
        with contextlib.suppress(*_FAILURES):
            return reduce(compiled(ids, outputs))
        with contextlib.suppress(*_FAILURES):
            return reduce(compiled(tf.one_hot(labels, outputs.shape[-1]), outputs))
        return reduce(compiled(labels, outputs))

    return loss


def _computed_loss(model: keras.Model, inputs: Nested, results: Nested, output: Output) -> Loss:
    def loss(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        flat = keras.tree.flatten(results)
        copies = labels.shape[0] // flat[output.position].shape[0]

        def repeat(x: tf.Tensor) -> tf.Tensor:
            return tf.concat([x] * copies, 0) if len(x.shape) else x

        flat = [outputs if i == output.position else repeat(y) for i, y in enumerate(flat)]
        total = model.compute_loss(
            x=keras.tree.map_structure(repeat, inputs),
            y=labels,
            y_pred=keras.tree.pack_sequence_as(results, flat),
            sample_weight=tf.ones(labels.shape),
        )
        added = sum(tf.reduce_sum(tf.cast(term, tf.float32)) for term in model.losses)
        return tf.cast(tf.reduce_sum(total), tf.float32) - added

    return loss


def _trial_labels(loss: Loss, rows: int, *sizes: int) -> np.ndarray:
    """They have each id that the loss may treat otherwise, as far as its own numbers tell."""
    *steps, vocab_size = sizes
    ids, values = {i % vocab_size for i in range(-_IDS, _IDS)}, []
    specs = tf.TensorSpec([rows, *steps], tf.int32), tf.TensorSpec([rows, *sizes])
    with contextlib.suppress(*_FAILURES):  # It may run only eagerly.
        traced = tf.function(loss).get_concrete_function(*specs)
        constants = [op.outputs[0] for op in traced.graph.get_operations() if op.type == "Const"]
        values = [*map(tf.get_static_value, constants), *traced.variables]
        values += [x for x in traced.captured_inputs if x.dtype != tf.resource]
    for numbers in (np.ravel(x) for x in values if np.asarray(x).dtype.kind in "biuf"):
        if numbers.size == vocab_size:  # Weights of the classes.
            numbers = np.flatnonzero(numbers != numbers[-1])
        ids |= {int(x) for x in numbers[:_IDS] if 0 <= x < vocab_size}
    copies = -(-3 * len(ids) // (2 * rows * int(np.prod(steps))))
    return np.resize(np.array(sorted(ids), np.int32), [rows * copies, *steps])


def _try(loss: Loss, labels: np.ndarray, vocab_size: int, ending: Ending, seed: int) -> _Trial:
    rng, hot = np.random.default_rng(seed), tf.one_hot(labels, vocab_size)
    margins = rng.uniform(0, 3, [*labels.shape, 1]) + 3 * seed
    logits = tf.cast(rng.standard_normal(hot.shape, np.float32) / 2 + 1, tf.float32) + hot * margins
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = loss(tf.constant(labels), keras.activations.get(ending)(logits))
    gradient = tape.gradient(value, logits, unconnected_gradients="zero")
    counts = np.any(tf.convert_to_tensor(gradient), -1)
    surprises = -tf.nn.log_softmax(tf.cast(logits, tf.float64)).numpy()[counts]
    plain = surprises[np.arange(len(surprises)), labels[counts]].sum()
    return _Trial(float(value), counts, plain, surprises.mean(-1).sum())


def _smoothing_of(first: _Trial, second: _Trial) -> float | None:
    """The one with which both are a mean: over the real tokens, or over the padding too."""
    replicas = tf.distribute.get_strategy().num_replicas_in_sync  # Keras's losses divide by it.
    for count in (first.counts.sum(), first.counts.size):
        for divisor in (count, count * replicas):
            solved = (second.value * divisor - second.plain) / (second.smooth - second.plain)
            share = min(max(round(float(solved), 4), 0.0), 1.0)
            means = [((1 - share) * x.plain + share * x.smooth) / divisor for x in (first, second)]
            if np.allclose(means, [first.value, second.value], _TOLERANCE, _TOLERANCE / 2):
                return share
    return None
