"""What a metric gets for a chunk of real tokens, and the update that it makes from that."""

import dataclasses
from collections.abc import Callable
from typing import Literal, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import function_of
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.types import Flag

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
            if type(metric) is keras.metrics.MeanMetricWrapper:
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

    def require_chunks(self, metric: keras.Metric, vocab_size: int) -> None:
        """Refuses a metric that gives a trial batch another value in chunks than as a whole."""
        labels, logits = _trial_batch(vocab_size)
        flat_labels, flat_logits = tf.reshape(labels, [-1]), tf.reshape(logits, [-1, vocab_size])
        whole = (labels, logits) if self.has_time_axis else (flat_labels, flat_logits)

        def in_chunks() -> None:
            for part in (slice(_TRIAL_CUT), slice(_TRIAL_CUT, None)):
                ids = flat_labels[part]
                self.update(metric, ids, flat_logits[part], tf.ones_like(ids, tf.float32))

        actual = _result_of(metric, in_chunks)
        try:
            expected = _result_of(
                metric, lambda: metric.update_state(whole[0], self.outputs(whole[1]))
            )
        except _METRIC_ERRORS:
            expected = np.full_like(actual, np.inf)
        if not np.allclose(actual, expected, rtol=1e-3, atol=1e-7, equal_nan=True):
            raise ValueError(
                f"The metric {metric.name!r} must give the same value however the tokens are "
                "grouped, since it gets them in chunks. Received: one that depends on whole "
                "sequences or batches. Compute it in a callback, from the model itself; for "
                "perplexity, use sampled_seq_loss.Perplexity."
            )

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


def _trial_batch(vocab_size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """`[B, T]` labels and their logits. The labels avoid the low ids, which metrics often mask."""
    rng = np.random.default_rng(0)
    labels = rng.integers(vocab_size // 2, vocab_size, _TRIAL_HITS.shape, np.int32)
    logits = rng.standard_normal([*labels.shape, vocab_size], np.float32)
    np.put_along_axis(logits, labels[..., None], np.where(_TRIAL_HITS, 8, -4)[..., None], -1)
    return tf.constant(labels), tf.constant(logits)


def _result_of(metric: keras.Metric, update: Callable[[], None]) -> np.ndarray:
    """The result of this update alone. The metric's own state stays as it is."""
    with keras.StatelessScope():
        metric.reset_state()
        update()
        return np.concatenate([np.ravel(x) for x in keras.tree.flatten(metric.result())])
