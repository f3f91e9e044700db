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
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.metrics.metric_inputs import MetricInputs
from sampled_seq_loss.metrics.perplexity import Perplexity
from sampled_seq_loss.metrics.ranking import RankingMetric, StepLabels, add_standing
from sampled_seq_loss.search.standing import Standing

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
        self,
        metrics: Sequence[MetricLike] | None,
        weighted_metrics: Sequence[MetricLike] | None,
        inputs: MetricInputs | None = None,
    ) -> None:
        """`inputs` are those that the metrics were written for, if not ids and logits."""
        self._inputs, on_logits = inputs or MetricInputs(), inputs is None
        self._plain = _read_metrics("metrics", metrics, on_logits)
        self._weighted = _read_metrics("weighted_metrics", weighted_metrics, on_logits)
        # Keras would load a wrapper's name as the custom function of that name.
        given = zip(
            [*(metrics or ()), *(weighted_metrics or ())], self._plain + self._weighted, strict=True
        )
        self.as_given = [x if inspect.isfunction(x) else metric for x, metric in given]
        taken = ["loss", *(metric.name for metric in self._plain)]
        for metric in self._weighted:
            if metric.name in taken and metric not in self._plain:
                rename_metric(metric, f"weighted_{metric.name}")
            taken.append(metric.name)
        if len(set(taken)) < len(taken):
            raise ValueError(f"Each metric must have its own `name`. Received: {taken[1:]}.")
        self.for_keras = as_compiled([*self._plain, *self._weighted])

    @property
    def need_ranks(self) -> bool:
        """Whether `update` needs the labels' standing."""
        return any(isinstance(x, RankingMetric) for x in (*self._plain, *self._weighted))

    def require_chunks(self, vocab_size: int, ignore_class: int | None) -> None:
        """Refuses a metric whose value depends on how the tokens are grouped."""
        for metric in (*self._plain, *self._weighted):
            if not isinstance(metric, Perplexity | RankingMetric):
                self._inputs.require_chunks(metric, vocab_size, ignore_class)

    def get_config(self) -> Config:
        """The arguments of `compile` that make these metrics again."""
        count = len(self._plain)
        lists = {"metrics": self.as_given[:count], "weighted_metrics": self.as_given[count:]}
        return keras.saving.serialize_keras_object(lists)

    def update(
        self, losses: tf.Tensor, standing: Standing | None, tokens: Tokens, head: SampledSoftmax
    ) -> None:
        """Adds a batch, given its `[N]` exact losses."""
        ones, weights = (
            nan_where(tf.where(tokens.real, tokens.pick(grid), 0), tokens.any_invalid())
            for grid in (tokens.unweighted().weights, tokens.weights)
        )
        pairs = [(metric, ones) for metric in self._plain]
        pairs += [(metric, weights) for metric in self._weighted]
        on_logits = []
        for metric, shares in pairs:
            if isinstance(metric, Perplexity):
                ignored = tokens.any_label(_is_ignored_by(metric, tokens))
                shares *= tf.cast(~ignored, shares.dtype)
                total = tf.reduce_sum(tf.math.multiply_no_nan(losses, shares))
                metric.update_from_sum(total, tf.reduce_sum(shares))
            elif isinstance(metric, RankingMetric) and standing is not None:
                counts = tokens.real_labels() & ~_is_ignored_by(metric, tokens)
                add_standing(metric, standing, StepLabels.of(tokens, counts), shares)
            else:
                on_logits.append((metric, tokens.share_among_labels(shares)))
        if on_logits:
            _update_in_chunks(on_logits, tokens, head, self._inputs)


def _is_ignored_by(metric: Perplexity | RankingMetric, tokens: Tokens) -> tf.Tensor:
    if metric.ignore_class is None:
        return tf.zeros_like(tokens.labels, tf.bool)
    return is_ignored(tokens.labels, metric.ignore_class)


def _update_in_chunks(
    pairs: list[tuple[keras.metrics.Metric, tf.Tensor]],
    tokens: Tokens,
    head: SampledSoftmax,
    inputs: MetricInputs,
) -> None:
    """Updates each metric with its `[L]` weights."""
    size, owners = tf.size(tokens.labels), tokens.owners()
    width = tf.minimum(max(_CHUNK_LOGITS // head.vocab_size, _MIN_TOKENS), size)

    def add_chunk(start: tf.Tensor) -> list[tf.Tensor]:
        # Under XLA the last chunk is filled up, with weight zero.
        count = width if tokens.runtime.compiled else tf.minimum(width, size - start)
        places = start + tf.range(count)
        inside, places = places < size, tf.minimum(places, size - 1)
        states = tf.gather(tokens.hidden, tf.gather(owners, places))
        logits = head(tf.cast(states, tokens.source.dtype))
        labels = tf.gather(tokens.labels, places)
        for metric, weights in pairs:
            shares = tf.where(inside, tf.gather(weights, places), 0)
            inputs.update(metric, labels, logits, shares)
        return [start + width]

    tf.while_loop(lambda start: start < size, add_chunk, [0], parallel_iterations=1)


def _read_metrics(
    name: str, identifiers: Sequence[MetricLike] | None, on_logits: bool
) -> list[keras.metrics.Metric]:
    if identifiers is None:
        return []
    if not isinstance(identifiers, list | tuple):
        raise TypeError(f"`{name}` must be a list. Received: {identifiers!r}.")
    return [_read_metric(name, identifier, on_logits) for identifier in identifiers]


def _read_metric(name: str, identifier: MetricLike, on_logits: bool) -> keras.metrics.Metric:
    if identifier in ("accuracy", "acc"):
        return keras.metrics.SparseCategoricalAccuracy(identifier)
    metric = Perplexity() if identifier == "perplexity" else keras.metrics.get(identifier)
    if on_logits and not _takes_ids_and_logits(metric):
        raise ValueError(
            f"Each of `{name}` gets ids and logits. Of Keras's own, that suits the sparse "
            "accuracies, and keras.metrics.SparseCategoricalCrossentropy(from_logits=True). "
            f"Received: {identifier!r}."
        )
    if isinstance(metric, keras.metrics.Metric):
        return metric
    label = identifier if isinstance(identifier, str) else getattr(metric, "__name__", None)
    label = label or getattr(metric, "name", None)  # A loss has one.
    return keras.metrics.MeanMetricWrapper(metric, name=label)


def _takes_ids_and_logits(metric: keras.metrics.Metric) -> bool:
    if type(metric) is keras.metrics.SparseCategoricalCrossentropy:
        return bool(metric.get_config()["from_logits"])
    kind = metric if inspect.isfunction(metric) else type(metric)
    return kind in _FOR_IDS_AND_LOGITS or not kind.__module__.startswith("keras.")
