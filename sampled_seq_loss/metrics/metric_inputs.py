"""What a metric gets for a chunk of real tokens, and the update that it makes from that."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Literal, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import function_of
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.types import Flag
from sampled_seq_loss.search.standing import standing_in_logits

# Keras's name for what follows a model's logits.
Ending: TypeAlias = Literal["linear", "softmax", "log_softmax"]

_METRIC_ERRORS = (TypeError, ValueError, IndexError, tf.errors.InvalidArgumentError)
# The trial batch: which labels are the best class, and where it is cut into chunks.
_TRIAL_HITS, _TRIAL_CUT = np.array([[1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 1]], bool), 5


@dataclasses.dataclass(frozen=True)
class MetricInputs:
    """By default `[n]` ids and `[n, V]` logits. With a time axis each token is a sequence."""

    ending: Ending = "linear"
    has_time_axis: bool = False

    def outputs(self, logits: tf.Tensor) -> tf.Tensor:
        """The `[n, V]` numbers that the model itself would give."""
        return keras.activations.get(self.ending)(logits)

    def update(
        self, metric: keras.Metric, labels: tf.Tensor, logits: tf.Tensor, shares: tf.Tensor
    ) -> None:
        """Adds `[n]` labels with their `[n, V]` logits and `[n]` weights."""
        try:
            if k := _k_of(metric):
                keras.metrics.Mean.update_state(metric, _in_top_k(labels, logits, k), shares)
            elif type(metric) is keras.metrics.MeanMetricWrapper:
                self._update_mean(metric, labels, logits, shares)
            else:
                labels, logits, shares = map(self._shaped, (labels, logits, shares))
                metric.update_state(labels, self.outputs(logits), sample_weight=shares)
        except _METRIC_ERRORS as error:
            axes = "N, 1" if self.has_time_axis else "N"
            kind = "logits" if self.ending == "linear" else f"outputs of a {self.ending}"
            raise ValueError(
                f"The metric {metric.name!r} must take the real tokens as [{axes}] ids and "
                f"[{axes}, V] {kind}. Received: this error from it. {error}"
            ) from error

    def require_chunks(self, metric: keras.Metric, vocab_size: int, padding: int | None) -> None:
        """Refuses a metric that gives a trial batch another value in chunks than as a whole."""
        labels, logits = _trial_batch(vocab_size, padding)
        flat_labels, flat_logits = tf.reshape(labels, [-1]), tf.reshape(logits, [-1, vocab_size])
        if not self.has_time_axis:
            labels, logits = flat_labels, flat_logits

        def in_chunks() -> None:
            for part in (slice(_TRIAL_CUT), slice(_TRIAL_CUT, None)):
                ids = flat_labels[part]
                self.update(metric, ids, flat_logits[part], tf.ones_like(ids, tf.float32))

        try:
            expected = _result_of(metric, lambda: metric.update_state(labels, self.outputs(logits)))
        except _METRIC_ERRORS as error:
            raise ValueError(
                f"The metric {metric.name!r} must take labels as ids, with the model's outputs. "
                f"Received: this error from it. {error}"
            ) from error
        agrees = np.allclose(_result_of(metric, in_chunks), expected, 1e-3, 1e-7, equal_nan=True)
        if not agrees or self._is_by_sequence(metric, labels, logits):
            raise ValueError(
                f"The metric {metric.name!r} must give the same value however the tokens are "
                "grouped, since it gets them in chunks. Received: one that depends on whole "
                "sequences or batches. Write it as a Metric that keeps sums over the tokens, or "
                "compute it in a callback. For perplexity, use sampled_seq_loss.Perplexity."
            )

    def _is_by_sequence(self, metric: keras.Metric, labels: tf.Tensor, logits: tf.Tensor) -> bool:
        """A mean for each sequence differs only where their lengths do."""
        if not self.has_time_axis or type(metric) is not keras.metrics.MeanMetricWrapper:
            return False
        inputs = (tf.cast(x, metric.dtype) for x in (labels, self.outputs(logits)))
        return np.size(function_of(metric)(*inputs)) == len(labels)

    def _shaped(self, values: tf.Tensor) -> tf.Tensor:
        return values[:, None] if self.has_time_axis else values

    def _update_mean(
        self, metric: keras.Metric, labels: tf.Tensor, logits: tf.Tensor, shares: tf.Tensor
    ) -> None:
        def function(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
            return function_of(metric)(self._shaped(labels), self.outputs(self._shaped(logits)))

        # As in Keras, the function gets both in the metric's type.
        inputs = (tf.cast(x, metric.dtype) for x in (labels, logits))
        values, is_masked = _for_each_token(function, *inputs)
        shares = tf.where(is_masked, tf.zeros_like(shares), shares)
        values = tf.where(tf.not_equal(shares, 0), values, tf.zeros([], values.dtype))
        keras.metrics.Mean.update_state(metric, values, sample_weight=shares)


def _k_of(metric: keras.Metric) -> int | None:
    """The k of Keras's sparse top-k accuracy, as a class or as a function."""
    if type(metric) is keras.metrics.SparseTopKCategoricalAccuracy:
        return metric.k
    if type(metric) is not keras.metrics.MeanMetricWrapper:
        return None
    function = function_of(metric)
    if function.func is not keras.metrics.sparse_top_k_categorical_accuracy:
        return None
    return inspect.signature(function).parameters["k"].default


def _in_top_k(labels: tf.Tensor, logits: tf.Tensor, k: int) -> tf.Tensor:
    """The chance of it, if tied classes are in a random order. Keras counts each tie as a hit."""
    standing = standing_in_logits(logits, labels)
    return tf.clip_by_value((k - standing.ahead) / standing.tied, 0, 1)


def _for_each_token(
    function: Callable[..., tf.Tensor], labels: tf.Tensor, logits: tf.Tensor
) -> tuple[tf.Tensor, Flag]:
    """The `[N]` values of a metric's function, and the tokens that it has masked itself."""
    values = tf.convert_to_tensor(function(labels, logits))
    if values.shape.rank:
        axes = list(range(1, values.shape.rank))
        return (tf.reduce_mean(tf.cast(values, logits.dtype), axes) if axes else values), False
    if current_runtime().compiled:  # The chunk has filling, which must not enter the mean.
        each = labels[:, None], logits[:, None]
        values = tf.map_fn(lambda token: function(*token), each, fn_output_signature=values.dtype)
    values = tf.broadcast_to(values, tf.shape(labels))
    # A scalar is a mean over the tokens. If the function masks all of them, it is 0 / 0.
    is_nan = tf.math.is_nan(tf.cast(values, logits.dtype))
    return values, is_nan & ~tf.reduce_any(tf.math.is_nan(logits), 1)


def _trial_batch(vocab_size: int, padding: int | None) -> tuple[tf.Tensor, tf.Tensor]:
    """`[B, T]` labels that are not padding, and their logits."""
    rng = np.random.default_rng(0)
    labels = rng.integers(vocab_size // 2, vocab_size, _TRIAL_HITS.shape, np.int32)
    # A metric that leaves out an unknown word or an end id gives its chunks other weights.
    special = [i for i in range(1, min(4, vocab_size)) if i != padding]
    labels[0, : len(special)] = special
    logits = rng.standard_normal([*labels.shape, vocab_size], np.float32)
    np.put_along_axis(logits, labels[..., None], np.where(_TRIAL_HITS, 8, -4)[..., None], -1)
    return tf.constant(labels), tf.constant(logits)


def _result_of(metric: keras.Metric, update: Callable[[], None]) -> np.ndarray:
    """The result of this update alone. The metric's own state stays as it is."""
    with keras.StatelessScope():
        metric.reset_state()
        update()
        return np.concatenate([np.ravel(x) for x in keras.tree.flatten(metric.result())])
