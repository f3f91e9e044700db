"""Keras metrics of where the label ranks among all classes."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import require_int
from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, serializable
from sampled_seq_loss.base.private_apis import higher_is_better
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Config, RaggedLike
from sampled_seq_loss.batch.padding import Padding, check_ignore_class, from_sample_weight
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.from_logits import pack_logits
from sampled_seq_loss.metrics.perplexity import METRIC_NAMES
from sampled_seq_loss.projection.table import MAX_VOCAB_SIZE
from sampled_seq_loss.search.standing import Standing, standing_in_logits

_MOST_K = 1_000_000  # NDCG keeps a number for each rank up to k.


class StepLabels(NamedTuple):
    """How L labels belong to N steps."""

    owners: tf.Tensor  # [L]
    shares: tf.Tensor  # [L]: 0 for one that does not count, and 1 / n for each of n copies
    num_steps: tf.Tensor

    @classmethod
    def of(cls, tokens: Tokens, counts: tf.Tensor) -> "StepLabels":
        """The labels of `tokens`, of which those with a true flag in `counts` count."""
        owners, shares = tokens.owners(), tf.cast(counts, tf.float64)
        if tokens.several is not None:
            keys = tf.cast(owners, tf.int64) * MAX_VOCAB_SIZE + tf.cast(tokens.labels, tf.int64)
            places = tokens.runtime.distinct(keys)[1]
            copies = tf.math.unsorted_segment_sum(shares, places, tf.size(keys))
            shares = tf.math.divide_no_nan(shares, tf.gather(copies, places))
        return cls(owners, shares, tf.size(tokens.rows))

    def sums(self, values: tf.Tensor) -> tf.Tensor:
        """`[L]` as `[N]`."""
        terms = tf.math.multiply_no_nan(values, self.shares)
        return tf.math.unsorted_segment_sum(terms, self.owners, self.num_steps)


class RankingMetric(keras.metrics.Metric):
    """The mean over the real labels of a gain that depends on the label's rank."""

    def __init__(
        self,
        stem: str,
        k: int | None,
        ignore_class: int | None,
        name: str | None,
        dtype: str | None,
    ) -> None:
        require_tensorflow_backend(type(self).__name__)
        check_ignore_class(ignore_class)
        super().__init__(name=name or (stem if k is None else f"{stem}_at_{k}"), dtype=dtype)
        higher_is_better(self)
        self.k, self.ignore_class = k, ignore_class
        self._total, self._count = (
            self.add_variable((), "zeros", self.dtype, name=name) for name in ("total", "count")
        )

    def _gains_up_to(self, ranks: tf.Tensor) -> tf.Tensor:
        """The sum of the gains of all ranks from 1 to each of `ranks`, which are at most k."""
        raise NotImplementedError

    def _of_steps(self, gains: tf.Tensor, labels: StepLabels) -> tuple[tf.Tensor, tf.Tensor]:
        """What each step adds to the total and to the count, given its labels' gains."""
        return labels.sums(gains), labels.sums(tf.ones_like(gains))

    @without_autograph
    def update_state(
        self, y_true: RaggedLike, y_pred: RaggedLike, sample_weight: RaggedLike | None = None
    ) -> None:
        """Adds `[B, T]` ids with `[B, T, V]` scores, or `[B]` ids with `[B, V]` scores."""
        padding = Padding(from_sample_weight(sample_weight), ignore_class=self.ignore_class)
        tokens = pack_logits(y_true, y_pred, padding, METRIC_NAMES)
        weights = tf.where(tokens.real, tokens.pick(tokens.weights), 0)
        standing = standing_in_logits(tokens.hidden, tokens.labels)
        labels = StepLabels.of(tokens, tokens.real)
        add_standing(self, standing, labels, nan_where(weights, tokens.any_invalid()))

    def result(self) -> tf.Tensor:
        """The mean since the last `reset_state`. Before the first label it is NaN."""
        return tf.convert_to_tensor(self._total) / tf.convert_to_tensor(self._count)

    def get_config(self) -> Config:
        return super().get_config() | {"k": self.k, "ignore_class": self.ignore_class}


def add_standing(
    metric: RankingMetric, standing: Standing, labels: StepLabels, weights: tf.Tensor
) -> None:
    """Adds N weighted steps. A label has the mean gain of the ranks that its tie covers."""
    first, last = (
        metric._gains_up_to(tf.clip_by_value(ranks, 0, metric.k or np.inf))
        for ranks in (standing.ahead, standing.ahead + standing.tied)
    )
    gains = tf.where(standing.missed, tf.zeros_like(first), (last - first) / standing.tied)
    weights = tf.cast(weights, tf.float64)
    totals, counts = metric._of_steps(gains, labels)
    is_bad = labels.sums(tf.ones_like(gains) * tf.cast(standing.bad, tf.float64)) > 0
    total = tf.reduce_sum(tf.math.multiply_no_nan(nan_where(totals, is_bad), weights))
    metric._total.assign_add(tf.cast(total, metric.dtype))
    metric._count.assign_add(tf.cast(tf.reduce_sum(counts * weights), metric.dtype))


@serializable
class RecallAtK(RankingMetric):
    """The share of the labels that are among the best `k` classes, logged as `recall_at_10`.

    A `SequenceModel` ranks all classes but its `seen` ones, without holding their logits. In any
    other Keras model the metric takes ids and scores. Ties never flatter: a label counts as it
    would on average if the tied classes were in a random order.

    Args:
        k: The length of the list, from 1 to 1,000,000.
        ignore_class: A label that is not scored.
        name: The name in the logs.
        dtype: That of the sums and the result.

    Examples:
        >>> metric = RecallAtK(2)
        >>> metric.update_state([0, 1], [[0.9, 0.1, 0.2, 0.3], [0.0, 0.0, 0.0, 0.0]])
        >>> metric.name, float(metric.result())  # A hit, and a chance of 2 in 4.
        ('recall_at_2', 0.75)
    """

    def __init__(
        self,
        k: int = 10,
        ignore_class: int | None = None,
        name: str | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__("recall", require_int("k", k, 1, _MOST_K), ignore_class, name, dtype)

    def _gains_up_to(self, ranks: tf.Tensor) -> tf.Tensor:
        return ranks


@serializable
class NDCG(RankingMetric):
    """The mean of `1 / log2(1 + rank)`, with 0 beyond rank `k`, logged as `ndcg_at_10`.

    A step with several labels has the sum of their gains, over that of a perfect ranking.

    A `SequenceModel` ranks all classes but its `seen` ones, without holding their logits. In any
    other Keras model the metric takes ids and scores. Ties never flatter: a label counts as it
    would on average if the tied classes were in a random order.

    Args:
        k: The length of the list, from 1 to 1,000,000.
        ignore_class: A label that is not scored.
        name: The name in the logs.
        dtype: That of the sums and the result.

    Examples:
        >>> metric = NDCG(10)
        >>> metric.update_state([2], [[0.9, 0.1, 0.2, 0.3]])
        >>> metric.name, float(metric.result())  # Rank 3
        ('ndcg_at_10', 0.5)

    Reference: Järvelin and Kekäläinen 2002, "Cumulated Gain-Based Evaluation of IR Techniques".
    """

    def __init__(
        self,
        k: int = 10,
        ignore_class: int | None = None,
        name: str | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__("ndcg", require_int("k", k, 1, _MOST_K), ignore_class, name, dtype)
        self._sums = np.cumsum(np.append(0.0, 1 / np.log2(np.arange(2, k + 2))))

    def _gains_up_to(self, ranks: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._sums, tf.cast(ranks, tf.int32))

    def _of_steps(self, gains: tf.Tensor, labels: StepLabels) -> tuple[tf.Tensor, tf.Tensor]:
        totals, counts = super()._of_steps(gains, labels)
        ideal = self._gains_up_to(tf.minimum(tf.round(counts), self.k))
        return tf.math.divide_no_nan(totals, ideal), tf.sign(counts)


@serializable
class MeanReciprocalRank(RankingMetric):
    """The mean of `1 / rank`, logged as `mrr`. A step with several labels has its best rank.

    A `SequenceModel` ranks all classes but its `seen` ones, without holding their logits. In any
    other Keras model the metric takes ids and scores. Ties never flatter: a label counts as it
    would on average if the tied classes were in a random order.

    Args:
        k: If set, a rank beyond it counts as 0, and the name is like `mrr_at_10`.
        ignore_class: A label that is not scored.
        name: The name in the logs.
        dtype: That of the sums and the result.

    Examples:
        >>> metric = MeanReciprocalRank()
        >>> metric.update_state([3], [[0.9, 0.1, 0.2, 0.3]])
        >>> metric.name, float(metric.result())
        ('mrr', 0.5)
    """

    def __init__(
        self,
        k: int | None = None,
        ignore_class: int | None = None,
        name: str | None = None,
        dtype: str | None = None,
    ) -> None:
        k = None if k is None else require_int("k", k, 1, _MOST_K)
        super().__init__("mrr", k, ignore_class, name, dtype)

    def _gains_up_to(self, ranks: tf.Tensor) -> tf.Tensor:
        return tf.math.digamma(ranks + 1) + np.euler_gamma  # The harmonic numbers.

    def _of_steps(self, gains: tf.Tensor, labels: StepLabels) -> tuple[tf.Tensor, tf.Tensor]:
        counted = gains * tf.sign(labels.shares)
        best = tf.math.unsorted_segment_max(counted, labels.owners, labels.num_steps)
        return tf.maximum(best, 0), tf.sign(labels.sums(tf.ones_like(gains)))
