"""Keras metrics on the real tokens, without the logits of a whole batch."""

import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.private_apis import as_compiled, rename_metric
from sampled_seq_loss.base.types import Config
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.models.perplexity import Perplexity

MetricLike: TypeAlias = str | keras.metrics.Metric | Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# Metrics get whole rows of about this many logits at a time. Each chunk reads the whole table,
# so there is a least number of rows too.
_CHUNK_LOGITS, _MIN_TOKENS = 2**23, 32
# Keras's other metrics would compare ids with logits, and give a number that means nothing.
_FOR_IDS_AND_LOGITS = (
    keras.metrics.SparseCategoricalAccuracy,
    keras.metrics.SparseTopKCategoricalAccuracy,
    keras.metrics.sparse_categorical_accuracy,
    keras.metrics.sparse_top_k_categorical_accuracy,
    keras.metrics.MeanMetricWrapper,
)


class TokenMetrics:
    """The metrics of one `compile`."""

    def __init__(
        self, metrics: Sequence[MetricLike] | None, weighted_metrics: Sequence[MetricLike] | None
    ) -> None:
        self._plain = _read_metrics("metrics", metrics)
        self._weighted = _read_metrics("weighted_metrics", weighted_metrics)
        taken = ["loss", *(metric.name for metric in self._plain)]
        for metric in self._weighted:
            if metric.name in taken and metric not in self._plain:
                rename_metric(metric, f"weighted_{metric.name}")
            taken.append(metric.name)
        if len(set(taken)) < len(taken):
            raise ValueError(f"Each metric must have its own `name`. Received: {taken[1:]}.")
        self.for_keras = as_compiled([*self._plain, *self._weighted])

    def get_config(self) -> Config:
        """The arguments of `compile` that make these metrics again."""
        lists = {"metrics": self._plain, "weighted_metrics": self._weighted}
        return keras.saving.serialize_keras_object(lists)

    def update(
        self, losses: tf.Tensor, tokens: Tokens, vocab_size: int, project: Callable[..., tf.Tensor]
    ) -> None:
        """Adds a batch, given its `[N]` exact losses and the function from states to logits."""
        ones, weights = (
            nan_where(tf.where(tokens.real, tokens.pick(grid), 0), tokens.any_invalid())
            for grid in (tokens.unweighted().weights, tokens.weights)
        )
        pairs = [(metric, ones) for metric in self._plain]
        pairs += [(metric, weights) for metric in self._weighted]
        on_logits = []
        for metric, shares in pairs:
            if not isinstance(metric, Perplexity):
                if tokens.shares is not None:
                    shares = tf.reshape(shares[:, None] * tokens.shares, [-1])
                on_logits.append((metric, shares))
                continue
            if metric.ignore_class is not None:
                ignored = tokens.by_token(is_ignored(tokens.labels, metric.ignore_class))
                shares *= tf.cast(~tf.reduce_any(ignored, 1), shares.dtype)
            total = tf.reduce_sum(tf.math.multiply_no_nan(losses, shares))
            metric.update_from_sum(total, tf.reduce_sum(shares))
        if on_logits:
            _update_in_chunks(on_logits, tokens, vocab_size, project)


def _update_in_chunks(
    pairs: list[tuple[keras.metrics.Metric, tf.Tensor]],
    tokens: Tokens,
    vocab_size: int,
    project: Callable[..., tf.Tensor],
) -> None:
    size, owners = tf.size(tokens.labels), tokens.per_label(tf.range(tf.size(tokens.rows)))
    width = tf.minimum(max(_CHUNK_LOGITS // vocab_size, _MIN_TOKENS), size)

    def add_chunk(start: tf.Tensor) -> list[tf.Tensor]:
        # Under XLA the last chunk is filled up, with weight zero.
        count = width if tokens.runtime.compiled else tf.minimum(width, size - start)
        places = start + tf.range(count)
        inside, places = places < size, tf.minimum(places, size - 1)
        states = tf.gather(tokens.hidden, tf.gather(owners, places))
        logits = project(tf.cast(states, tokens.source.dtype))
        labels = tf.gather(tokens.labels, places)
        for metric, weights in pairs:
            shares = tf.where(inside, tf.gather(weights, places), 0)
            metric.update_state(labels, logits, sample_weight=shares)
        return [start + width]

    tf.while_loop(lambda start: start < size, add_chunk, [0], parallel_iterations=1)


def _read_metrics(
    name: str, identifiers: Sequence[MetricLike] | None
) -> list[keras.metrics.Metric]:
    if identifiers is None:
        return []
    if not isinstance(identifiers, list | tuple):
        raise TypeError(f"`{name}` must be a list. Received: {identifiers!r}.")
    return [_read_metric(name, identifier) for identifier in identifiers]


def _read_metric(name: str, identifier: MetricLike) -> keras.metrics.Metric:
    if identifier in ("accuracy", "acc"):
        return keras.metrics.SparseCategoricalAccuracy(identifier)
    metric = Perplexity() if identifier == "perplexity" else keras.metrics.get(identifier)
    if not _takes_ids_and_logits(metric):
        raise ValueError(
            f"Each of `{name}` gets ids and logits. Of Keras's own, that suits the sparse "
            "accuracies, and keras.metrics.SparseCategoricalCrossentropy(from_logits=True). "
            f"Received: {identifier!r}."
        )
    if isinstance(metric, keras.metrics.Metric):
        return metric
    label = identifier if isinstance(identifier, str) else getattr(metric, "__name__", None)
    return keras.metrics.MeanMetricWrapper(metric, name=label)


def _takes_ids_and_logits(metric: keras.metrics.Metric) -> bool:
    if type(metric) is keras.metrics.SparseCategoricalCrossentropy:
        return bool(metric.get_config()["from_logits"])
    kind = metric if inspect.isfunction(metric) else type(metric)
    return kind in _FOR_IDS_AND_LOGITS or not kind.__module__.startswith("keras.")
