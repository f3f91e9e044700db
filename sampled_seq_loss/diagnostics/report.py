"""How well a sample stands in for the full softmax, on one batch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.diagnostics.advice import advise_on_ids, advise_on_size
from sampled_seq_loss.losses.objectives import Softmax
from sampled_seq_loss.projection.inputs import Problem, check_sampling, prepare
from sampled_seq_loss.sampling.candidates import Candidates
from sampled_seq_loss.sampling.samplers import LogUniformSampler, SampleRequest


class Row(NamedTuple):
    """The figures of one sample size."""

    num_sampled: int
    loss: float
    coverage: float
    hidden_cosine: float
    table_cosine: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, with the advice below it."""

    exact_loss: float
    rows: tuple[Row, ...]
    advice: tuple[str, ...]

    def __repr__(self) -> str:
        lines = ["num_sampled     loss  coverage  hidden cosine  table cosine"]
        for size, *figures in [*self.rows, ("exact", self.exact_loss, 1, 1, 1)]:
            lines.append("{:>11}{:9.3f}{:10.1%}{:15.3f}{:14.3f}".format(size, *figures))
        return "\n".join([*lines, "", *self.advice])


def sampling_report(
    labels: Any,
    hidden: Any,
    embeddings: Any,
    bias: Any = None,
    *,
    num_sampled: int | Sequence[int] = (256, 1024, 4096, 16384),
    weights: Any = None,
    lengths: Any = None,
    ignore_class: int | None = None,
    sampler: Callable[[SampleRequest], Any] | None = None,
    negatives: str = "batch",
    seed: Any = (0, 0),
    likely: Any = None,
    similarity: str = "dot",
    temperature: Any = 1.0,
    exclude: Any = None,
) -> Report:
    """Compares the sampled softmax with the exact one on a batch, and says what to change.

    Call it eagerly, on a training batch and a model that has trained for a while. It costs a step
    of the full softmax, and changes neither the weights nor a learning sampler. The arguments are
    those of `sampled_softmax_loss`, except that `num_sampled` may list several sizes.

    Returns:
        An object that prints as a table. It has `exact_loss`; `advice`, a tuple of sentences; and
        `rows`, one for each size in ascending order. A row has `num_sampled`; the sampled `loss`;
        `coverage`, the mean share of the model's probability that lies on a token's label and
        candidates; and `hidden_cosine` and `table_cosine`, between the sampled and the exact
        gradient of `hidden` and of `embeddings`.

    >>> labels, hidden, table = [[999, 3, 999, 999]], tf.ones([1, 4, 8]), tf.eye(1000, 8)
    >>> report = sampling_report(labels, hidden, table, num_sampled=[16, 64])
    >>> [row.num_sampled for row in report.rows], "UnigramSampler" in report.advice[0]
    ([16, 64], True)
    """
    if not tf.executing_eagerly():
        raise RuntimeError(
            "`sampling_report` must run eagerly. Received: a call inside a tf.function or a graph."
        )
    sizes: list[Any] = list(num_sampled) if np.iterable(num_sampled) else [num_sampled]
    for size in sizes or [num_sampled]:
        check_sampling(size, negatives, sampler)
    problem = prepare(
        labels,
        hidden,
        embeddings,
        bias,
        weights=weights,
        lengths=lengths,
        ignore_class=ignore_class,
        label_smoothing=0.0,
        similarity=similarity,
        temperature=temperature,
        exclude=exclude,
    )
    tokens, vocab_size = problem.tokens, problem.table.vocab_size
    if not len(tokens.rows):
        raise ValueError("`labels` must have a real token. Received: nothing but padding.")
    exact = _differentiate(problem, problem.exact)
    if not math.isfinite(exact.mean):
        raise ValueError(
            f"`hidden`, `embeddings` and `bias` must be finite. Received: a loss of {exact.mean}."
        )

    def measure(size: int) -> Row:
        if size >= vocab_size:
            return Row(size, exact.mean, 1.0, 1.0, 1.0)
        groups, candidates = problem.draw(size, negatives, sampler, seed, likely, training=False)
        sampled = _differentiate(problem, lambda: problem.sampled(groups, candidates, Softmax))
        # Without the correction, the two losses differ by the log of the covered share.
        shares = tf.exp(problem.sampled(groups, _uncorrected(candidates), Softmax) - exact.losses)
        coverage = min(float(reduce(shares, tokens, "mean", None)), 1.0)
        hidden_cosine = _cosine(sampled.gradients[:1], exact.gradients[:1])
        table_cosine = _cosine(sampled.gradients[1:], exact.gradients[1:])
        return Row(size, sampled.mean, coverage, hidden_cosine, table_cosine)

    rows = tuple(measure(size) for size in sorted(set(map(int, sizes))))
    advice = []
    if sampler is None or isinstance(sampler, LogUniformSampler):
        advice += advise_on_ids(tokens.labels[tokens.real_labels()].numpy(), vocab_size)
    if np.any(exact.gradients[0]):
        advice += advise_on_size({row.num_sampled: row.hidden_cosine for row in rows}, vocab_size)
    else:
        advice.append("The gradient of `hidden` is zero. Check again when the model has trained.")
    return Report(exact.mean, rows, tuple(advice))


class _Result(NamedTuple):
    losses: tf.Tensor
    mean: float
    gradients: list[Any]  # Of the packed states, then of each shard of the table.


def _differentiate(problem: Problem, compute: Callable[[], tf.Tensor]) -> _Result:
    sources = [problem.tokens.hidden, *problem.table.embeddings]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        losses = compute()
        mean = reduce(losses, problem.tokens, "mean", None)
    return _Result(losses, float(mean), tape.gradient(mean, sources))


def _uncorrected(candidates: Candidates) -> Candidates:
    label_counts = tf.ones_like(candidates.label_counts)
    return dataclasses.replace(
        candidates, weights=tf.sign(candidates.copies), label_counts=label_counts
    )


def _cosine(sampled: list[Any], exact: list[tf.Tensor]) -> float:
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


def _dot(one: Any, other: Any) -> float:
    """Sums in float64, without a float64 copy of the table."""
    return float(np.einsum("ij,ij->", one, other, dtype=np.float64, casting="unsafe"))
