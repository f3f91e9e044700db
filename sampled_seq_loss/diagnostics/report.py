"""How well a sample stands in for the full softmax, on one batch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.types import (
    Gradient,
    Negatives,
    RaggedLike,
    ScalarLike,
    SeedLike,
    Similarity,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.diagnostics.advice import (
    ADVICE_ON_GUIDED,
    advise_on_bursts,
    advise_on_size,
)
from sampled_seq_loss.losses.guided import Guided, guided_losses
from sampled_seq_loss.losses.scoring import Scoring, score
from sampled_seq_loss.projection.computed import ComputedTable, Embeddings
from sampled_seq_loss.projection.exact import exact_losses
from sampled_seq_loss.projection.inputs import OutputLayer, Projection, pack_inputs
from sampled_seq_loss.projection.targets import Penalties
from sampled_seq_loss.sampling.candidates import Candidates
from sampled_seq_loss.sampling.drawing import Sampling, draw
from sampled_seq_loss.sampling.in_batch import InBatchSampler
from sampled_seq_loss.sampling.request import Sampler


class Row(NamedTuple):
    """The figures of one sample size."""

    num_sampled: int
    loss: float
    coverage: float
    hidden_cosine: float
    table_cosine: float


@dataclasses.dataclass(frozen=True, repr=False)
class SamplingReport:
    """The result of `sampling_report`. It prints as a table, with the advice below it.

    Attributes:
        exact_loss: The full softmax's mean loss on the batch.
        rows: One for each sample size, in ascending order. A row has `num_sampled`; the sampled
            `loss`; `coverage`, the mean share of the model's probability that lies on a token's
            label and candidates; and `hidden_cosine` and `table_cosine`, between the sampled and
            the exact gradient of `hidden` and of `embeddings`.
        advice: Sentences that say what to change.

    Examples:
        >>> report = sampling_report([[0, 1]], tf.ones([1, 2, 4]), tf.eye(4), num_sampled=4)
        >>> round(report.exact_loss, 3), report.rows[0].coverage  # ln 4, and every class
        (1.386, 1.0)
    """

    exact_loss: float
    rows: tuple[Row, ...]
    advice: tuple[str, ...]

    def __repr__(self) -> str:
        lines = ["num_sampled     loss  coverage  hidden cosine  table cosine"]
        for size, *figures in [*self.rows, ("exact", self.exact_loss, 1, 1, 1)]:
            lines.append("{:>11}{:9.3f}{:10.1%}{:15.3f}{:14.3f}".format(size, *figures))
        return "\n".join([*lines, "", *self.advice])


def sampling_report(
    labels: RaggedLike,
    hidden: RaggedLike,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    num_sampled: int | Sequence[int | None] | None = (256, 1024, 4096, 16384),
    weights: RaggedLike | None = None,
    lengths: TensorLike | None = None,
    ignore_class: int | None = None,
    sampler: Sampler | None = None,
    negatives: Negatives = "batch",
    seed: SeedLike | None = (0, 0),
    likely: RaggedLike | None = None,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
    exclude: RaggedLike | None = None,
) -> SamplingReport:
    """Compares the sampled softmax with the exact one on a batch, and says what to change.

    Call it eagerly, on a training batch and a model that has trained for a while. It costs a step
    of the full softmax, and changes neither the weights nor a learning sampler.

    Args:
        labels: `[B, T]` ids, dense or ragged; `[B]` for each row's last real step; or `[N]` with
            `hidden` of `[N, H]`. A further axis holds several true classes a step, and the result
            is the mean over the real ones.
        hidden: `[B, T, H]`, dense or ragged: the input of the output projection. Its time axis
            may differ from that of `labels` by padding. A Keras mask on it marks padding.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        num_sampled: The sample size to measure, or several. None is the loss's default.
        weights: A scalar, `[B, 1]` or `[B, T]` that scales each loss. Zero or False marks padding.
        lengths: `[B]`, the number of real steps in each row. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        sampler: Draws the candidates, as in the loss.
        negatives: Which tokens share a draw: those of the `"batch"`, of a `"sequence"` or of a
            `"timestep"`. With `"token"`, each has its own.
        seed: None, an int, a `keras.random.SeedGenerator` or a pair of ints. With a pair, as by
            default, the same call gives the same report.
        likely: `[K]`, `[B, K]` or `[B, J, K]` ids, dense or ragged, that are candidates for
            certain, beside the drawn ones. -1 is padding. They must not depend on the labels.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.
        exclude: Ids that get no probability: `[K]` for the batch or `[B, K]` for each row, dense
            or ragged. -1 is padding.

    Returns:
        The figures for each size, and advice. The result prints as a table.

    Examples:
        >>> labels, hidden, table = [[999, 3, 999, 999]], tf.ones([1, 4, 8]), tf.eye(1000, 8)
        >>> report = sampling_report(labels, hidden, table, num_sampled=[16, 64])
        >>> [row.num_sampled for row in report.rows]
        [16, 64]
    """
    if not tf.executing_eagerly():
        raise RuntimeError(
            "`sampling_report` must run eagerly. Received: a call inside a tf.function or a graph."
        )
    sizes: list[Any] = [*num_sampled] if np.iterable(num_sampled) else [num_sampled]
    samplings = [
        Sampling(x, sampler, negatives, seed, likely=likely) for x in sizes or [num_sampled]
    ]
    layer = OutputLayer(embeddings, bias, similarity, temperature, soft_cap)
    padding = Padding(weights, lengths, ignore_class)
    comparison = _Comparison(*pack_inputs(labels, hidden, layer, padding, exclude))
    by_size = {comparison.size_of(sampling): sampling for sampling in samplings}
    rows = tuple(comparison.measure(by_size[size]) for size in sorted(by_size))
    return SamplingReport(comparison.exact.mean, rows, comparison.advise(rows, sampler))


class _Result(NamedTuple):
    losses: tf.Tensor
    mean: float
    gradients: list[Gradient]  # Of the packed states, then of each shard of the table.


class _Comparison:
    """One batch's exact loss and gradients, to hold sampled ones against."""

    def __init__(self, tokens: Tokens, projection: Projection) -> None:
        if not len(tokens.rows):
            raise ValueError("`labels` must have a real token. Received: nothing but padding.")
        if isinstance(projection.given.embeddings, ComputedTable):  # Gradients are of its rows.
            projection = projection.read_once()
        self._tokens, self._projection = tokens, projection
        self.exact = self._differentiate(lambda: exact_losses(tokens, projection))
        if not math.isfinite(self.exact.mean):
            raise ValueError(
                "`hidden`, `embeddings` and `bias` must be finite. "
                f"Received: a loss of {self.exact.mean}."
            )

    def size_of(self, sampling: Sampling) -> int:
        return int(sampling.size(self._projection.table.vocab_size, self._tokens))

    def measure(self, sampling: Sampling) -> Row:
        size, exact = self.size_of(sampling), self.exact
        if size >= self._projection.table.vocab_size:
            return Row(size, exact.mean, 1.0, 1.0, 1.0)
        sampled, shares = self._guided(sampling) if sampling.is_guided else self._static(sampling)
        coverage = min(float(reduce(shares, self._tokens, "mean")), 1.0)
        hidden_cosine = _cosine(sampled.gradients[:1], exact.gradients[:1])
        table_cosine = _cosine(sampled.gradients[1:], exact.gradients[1:])
        return Row(size, sampled.mean, coverage, hidden_cosine, table_cosine)

    def advise(self, rows: Sequence[Row], sampler: Sampler | None) -> tuple[str, ...]:
        tokens, vocab_size, advice = self._tokens, self._projection.table.vocab_size, []
        if isinstance(sampler, InBatchSampler):
            advice = advise_on_bursts(tokens.labels[tokens.real_labels()].numpy(), sampler.counts)
        if not np.any(self.exact.gradients[0]):
            return (
                *advice,
                "The gradient of `hidden` is zero. Check again when the model has trained.",
            )
        if Sampling(None, sampler).is_guided:
            return (ADVICE_ON_GUIDED,)
        cosines = {row.num_sampled: row.hidden_cosine for row in rows}
        return *advice, *advise_on_size(cosines, vocab_size)

    def _static(self, sampling: Sampling) -> tuple[_Result, tf.Tensor]:
        """The sampled result, and each token's coverage."""
        candidates = draw(self._tokens, self._projection, sampling, training=False)
        # Without the correction, the two losses differ by the log of the covered share.
        shares = tf.exp(self._score(_uncorrected(candidates)) - self.exact.losses)
        return self._differentiate(lambda: self._score(candidates)), shares

    def _guided(self, sampling: Sampling) -> tuple[_Result, tf.Tensor]:
        calls: list[Guided] = []

        def compute() -> tf.Tensor:
            calls.append(guided_losses(self._tokens, self._projection, sampling, Penalties()))
            return calls[0].losses

        return self._differentiate(compute), calls[0].coverage()

    def _score(self, candidates: Candidates) -> tf.Tensor:
        return score(self._tokens, self._projection, candidates, Scoring()).losses

    def _differentiate(self, compute: Callable[[], tf.Tensor]) -> _Result:
        sources = [self._tokens.hidden, *self._projection.table.shards]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            losses = compute()
            mean = reduce(losses, self._tokens, "mean")
        return _Result(losses, float(mean), tape.gradient(mean, sources))


def _uncorrected(candidates: Candidates) -> Candidates:
    label_counts = tf.ones_like(candidates.label_counts)
    return dataclasses.replace(
        candidates, weights=tf.sign(candidates.copies), label_counts=label_counts
    )


def _cosine(sampled: list[Gradient], exact: list[tf.Tensor]) -> float:
    """Between gradients in parts. A sparse one has each row once. Two zeros count as parallel."""
    sums = np.zeros(3)
    for one, other in zip(sampled, exact, strict=True):
        rows = other
        if isinstance(one, tf.IndexedSlices):
            one, rows = one.values, tf.gather(other, one.indices)
        sums += [_dot(one, rows), _dot(one, one), _dot(other, other)]
    product, *squares = sums
    if not min(squares):
        return float(not max(squares))
    return float(np.clip(product / math.sqrt(math.prod(squares)), -1, 1))


def _dot(one: tf.Tensor, other: tf.Tensor) -> float:
    """Sums in float64, without a float64 copy of the table."""
    return float(np.einsum("ij,ij->", one, other, dtype=np.float64, casting="unsafe"))
