"""Whether a model's own loss is the trainer's, found by trying it on known logits."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.metrics.metric_inputs import Ending
from sampled_seq_loss.models.conversion.outputs import Output, outputs_of

# From ids, and the output that holds their logits, to the model's loss without its added terms.
Loss: TypeAlias = Callable[[np.ndarray, tf.Tensor], tf.Tensor]

_END_IDS = 16  # Padding is among the first or the last ids, so the trial has this many of each.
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
        if _overrides(model, name):
            _refuse(model, f"it has its own `{name}`")
    *sizes, vocab_size = keras.tree.flatten(results)[output.position].shape
    copies = -(-3 * _END_IDS // int(np.prod(sizes)))
    if _overrides(model, "compute_loss"):
        loss, compiled = _computed_loss(model, inputs, results, output, copies), None
    elif (compiled := _compiled_loss(model, results, output)) is None:
        return {}
    else:
        loss = _as_loss(compiled)
    ids = np.unique(np.arange(-_END_IDS, _END_IDS) % vocab_size).astype(np.int32)
    labels = np.resize(ids, [sizes[0] * copies, *sizes[1:]])
    try:
        with keras.StatelessScope([(x, x) for x in model.weights if x.regularizer]):
            trials = [_try(loss, labels, vocab_size, ending, seed) for seed in (0, 1)]
    except (TypeError, ValueError, LookupError, AttributeError, tf.errors.OpError) as error:
        _refuse(model, f"it fails on ids and the model's outputs: {str(error)[:300]}")
    ignored = np.unique(labels[~trials[0].counts]).tolist()
    if len(ignored) > 1 or np.isin(labels[trials[0].counts], ignored).any():
        _refuse(model, "it leaves out other tokens than those of one label")
    if (smoothing := _smoothing_of(*trials)) is None:
        _refuse(model, f"it gives {trials[0].value:.4g} for a batch, which is not their mean")
    config: Config = getattr(compiled, "get_config", lambda: {})()  # It may name a negative class.
    declared = config.get("ignore_class")
    return {"ignore_class": ignored[0] if ignored else declared, "label_smoothing": smoothing}


def _overrides(model: keras.Model, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)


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
    weights = keras.saving.deserialize_keras_object(model.get_compile_config()["loss_weights"])
    if (weight := output.entry_of(weights)) not in (None, 1):
        _refuse(model, f"its `loss_weights` is {weight}")
    return keras.losses.get(output.entry_of(model.loss))


def _as_loss(compiled: Callable[..., object]) -> Loss:
    """As Keras calls it: with floats, and with a mean over what a function gives."""
    reduce = tf.reduce_sum if isinstance(compiled, keras.Loss) else tf.reduce_mean

    def loss(labels: np.ndarray, outputs: tf.Tensor) -> tf.Tensor:
        with contextlib.suppress(ValueError, tf.errors.InvalidArgumentError):
            return reduce(compiled(tf.cast(labels, tf.float32), outputs))
        return reduce(compiled(tf.one_hot(labels, outputs.shape[-1]), outputs))

    return loss


def _computed_loss(
    model: keras.Model, inputs: Nested, results: Nested, output: Output, copies: int
) -> Loss:
    def repeat(x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x] * copies, 0) if len(x.shape) else x

    def loss(labels: np.ndarray, outputs: tf.Tensor) -> tf.Tensor:
        x, flat = keras.tree.map_structure(repeat, inputs), keras.tree.flatten(results)
        flat = [outputs if i == output.position else repeat(y) for i, y in enumerate(flat)]
        y_pred = keras.tree.pack_sequence_as(results, flat)
        total = model.compute_loss(x=x, y=tf.constant(labels), y_pred=y_pred, sample_weight=None)
        added = sum(tf.reduce_sum(tf.cast(term, tf.float32)) for term in model.losses)
        return tf.cast(tf.reduce_sum(total), tf.float32) - added

    return loss


def _try(loss: Loss, labels: np.ndarray, vocab_size: int, ending: Ending, seed: int) -> _Trial:
    rng, hot = np.random.default_rng(seed), tf.one_hot(labels, vocab_size)
    margins = rng.uniform(0, 3, [*labels.shape, 1]) + 3 * seed
    logits = tf.cast(rng.standard_normal(hot.shape, np.float32) / 2 + 1, tf.float32) + hot * margins
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = loss(labels, keras.activations.get(ending)(logits))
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
