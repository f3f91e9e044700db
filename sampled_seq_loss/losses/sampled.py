"""The public losses. Each packs, scores and reduces."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_number, one_of, poison
from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.losses import reference as _reference
from sampled_seq_loss.losses.objectives import OBJECTIVES
from sampled_seq_loss.projection.inputs import Problem, check_sampling, prepare
from sampled_seq_loss.sampling.samplers import SampleRequest


@without_autograph
def sampled_softmax_loss(
    labels: Any,
    hidden: Any,
    embeddings: Any,
    bias: Any = None,
    *,
    num_sampled: int,
    weights: Any = None,
    lengths: Any = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    sampler: Callable[[SampleRequest], Any] | None = None,
    negatives: str = "batch",
    seed: Any = None,
    sampled_values: Any = None,
    likely: Any = None,
    objective: str = "softmax",
    reduction: str = "mean",
    normalizer: Any = None,
    label_smoothing: float = 0.0,
    similarity: str = "dot",
    temperature: Any = 1.0,
    exclude: Any = None,
    training: Any = True,
    implementation: str = "fused",
) -> Any:
    """Softmax cross-entropy of each label against a sample of the other classes.

    With `z[c] = (similarity(hidden, embeddings[c]) + bias[c]) / temperature - log(Q[c])`, where
    `Q[c]` is how often class `c` is expected in the sample, a token's loss is
    `log(exp(z[label]) + sum(exp(z[c]) for c in sample if c != label)) - z[label]`.

    This is a training objective, and its value is not comparable with the full softmax's. For
    perplexity use `training=False` or `full_softmax_loss`.

    Args:
        labels: `[B, T]` ids, dense or ragged; or `[N]` with `hidden` of `[N, H]`. A further
            axis holds several true classes a step, and the loss is the mean over the real ones.
        hidden: `[B, T, H]`, dense or ragged: the input of the output projection. Its time axis
            may differ from that of `labels` by padding. A Keras mask on it marks padding.
        embeddings: `[V, H]`, a tensor or variable, or a list of consecutive blocks of rows.
        bias: `[V]` in the same forms, or None.
        num_sampled: S, the number of ids in a draw. From V on, the loss is the full softmax.
            With `likely` it may be 0.
        weights: A scalar, `[B, 1]` or `[B, T]`. Zero or False marks padding.
        lengths: `[B]`. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        max_tokens: The most real tokens that a batch may have. Under XLA the loss then pays for
            that many, and not for all `B * T` positions.
        sampler: `LogUniformSampler()` by default, which needs ids sorted from most to least
            frequent. For any other order pass a `UnigramSampler`. See `SampleRequest` for
            writing your own.
        negatives: Which tokens share a draw: those of the `"batch"`, of a `"sequence"` or of a
            `"timestep"`; or with `"token"`, none.
        seed: None or an int, for new negatives at every call, reproducible outside XLA; a
            `keras.random.SeedGenerator`, reproducible everywhere; or a `[2]` integer tensor,
            which makes the call a pure function.
        sampled_values: Your own draw, `(ids, true_expected_count, sampled_expected_count)`,
            shaped `[S]`, `[B, T]`, `[S]`. The first and last are `[B, S]`, `[T, S]` or
            `[B, T, S]` with negatives per sequence, timestep or token.
        likely: `[K]`, `[B, K]` or `[B, J, K]` ids, dense or ragged, that are candidates for
            certain, beside the S drawn ones. -1 is padding. They must not depend on the labels.
        objective: `"softmax"`, or `"nce"` for the loss of `tf.nn.nce_loss`.
        reduction: The weighted sum over that of the weights (`"mean"`), over the number of real
            tokens (`"mean_nonzero"`) or over B (`"mean_over_sequences"`); or `"sum"`,
            `"per_sequence"` (`[B]` sums) or `"none"` (`[B, T]`, zero at padding).
        normalizer: A scalar that replaces a mean's denominator.
        label_smoothing: The share of the target that is spread evenly over the classes.
        similarity: `"dot"` or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        exclude: `[K]` or `[B, K]` ids, dense or ragged, that get no probability.
        training: A bool or a scalar tensor. False gives the exact loss.
        implementation: `"fused"`, or `"tf.nn"`, the slower reference that calls TensorFlow's op.

    Returns:
        The loss, in float64 if an input is float64 and otherwise in float32. The gradient of a
        table variable is `tf.IndexedSlices` with each row once.

    Raises:
        ValueError, TypeError: For a bad option, shape or type.
        tf.errors.InvalidArgumentError: For a bad value. Under XLA its token's loss is NaN.

    >>> labels = tf.constant([[3, 1, 4], [5, 0, 0]])
    >>> hidden, table = tf.random.normal([2, 3, 8]), tf.Variable(tf.zeros([40000, 8]))
    >>> with tf.GradientTape() as tape:
    ...     loss = sampled_softmax_loss(labels, hidden, table, num_sampled=64, ignore_class=0)
    >>> len(tape.gradient(loss, table).indices) <= 64 + 4
    True

    Reference: Jean et al. 2015, "On Using Very Large Target Vocabulary for Neural Machine
    Translation".
    """
    check_sampling(num_sampled, negatives, sampler)
    check_objective(objective, label_smoothing)
    num_sampled = int(num_sampled)
    one_of("implementation", implementation, ("fused", "tf.nn"))
    if sampler is not None and sampled_values is not None:
        raise ValueError("Pass either `sampler` or `sampled_values`. Received: both.")
    training = read_training(training)
    problem = prepare(
        labels,
        hidden,
        embeddings,
        bias,
        weights=weights,
        lengths=lengths,
        max_tokens=max_tokens,
        ignore_class=ignore_class,
        label_smoothing=label_smoothing,
        similarity=similarity,
        temperature=temperature,
        exclude=exclude,
    )
    tokens, table = problem.tokens, problem.table
    if implementation == "tf.nn":
        _reference.check_supported(tokens, table, problem.scoring, problem.exclusion, negatives)

    def sampled(problem: Problem) -> tf.Tensor:
        draw = problem.draw(num_sampled, negatives, sampler, seed, likely, sampled_values, training)
        if implementation == "tf.nn":
            losses = _reference.reference_losses(tokens, table, *draw, objective)
        else:
            losses = problem.sampled(*draw, OBJECTIVES[objective])
        return poison(losses, draw[1].bad)

    if training is False or num_sampled >= table.vocab_size:
        losses = problem.exact()
    elif training is True:
        losses = sampled(problem)
    elif in_xla():
        # XLA loses static sizes between a `tf.cond` and its gradient. So both losses are in the
        # program, and the costly one skips its loops when it is not wanted.
        dense = dataclasses.replace(problem, table=table.as_dense())
        losses = tf.where(training, sampled(dense), problem.exact(~training))
    else:
        losses = tf.cond(training, lambda: sampled(problem), problem.exact)
    return reduce(losses, tokens, reduction, normalizer)


@without_autograph
def full_softmax_loss(
    labels: Any,
    hidden: Any,
    embeddings: Any,
    bias: Any = None,
    *,
    weights: Any = None,
    lengths: Any = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    reduction: str = "mean",
    normalizer: Any = None,
    label_smoothing: float = 0.0,
    similarity: str = "dot",
    temperature: Any = 1.0,
    exclude: Any = None,
) -> Any:
    """Exact softmax cross-entropy, without ever holding the `[B, T, V]` logits.

    With `z[c] = (similarity(hidden, embeddings[c]) + bias[c]) / temperature`, a token's loss is
    `log(sum(exp(z))) - z[label]`. The classes are visited in blocks, forward and backward, so it
    serves for evaluation and for training at any V.

    The arguments, result and errors are those of `sampled_softmax_loss`, except that the
    table's gradient is dense.

    >>> labels, hidden, table = [[3, 1, 4], [5, 0, 0]], tf.ones([2, 3, 8]), tf.zeros([50000, 8])
    >>> loss = full_softmax_loss(labels, hidden, table, lengths=[3, 1])
    >>> round(float(loss), 3)  # ln 50,000
    10.82
    """
    problem = prepare(
        labels,
        hidden,
        embeddings,
        bias,
        weights=weights,
        lengths=lengths,
        max_tokens=max_tokens,
        ignore_class=ignore_class,
        label_smoothing=label_smoothing,
        similarity=similarity,
        temperature=temperature,
        exclude=exclude,
    )
    return reduce(problem.exact(), problem.tokens, reduction, normalizer)


@without_autograph
def token_log_probs(
    labels: Any,
    hidden: Any,
    embeddings: Any,
    bias: Any = None,
    *,
    weights: Any = None,
    lengths: Any = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    similarity: str = "dot",
    temperature: Any = 1.0,
    exclude: Any = None,
) -> Any:
    """The exact natural log of each label's probability, for scoring.

    The arguments and errors are those of `sampled_softmax_loss`, except that `weights` only
    marks padding and scales nothing.

    Returns:
        `[B, T]`, zero at padding, so that a row's sum is its sequence's log-probability. It is
        ragged for ragged input, and `[N]` for `hidden` of `[N, H]`. A step with several labels
        gets their mean.

    >>> labels, hidden, table = [[3, 1], [2, 0]], tf.ones([2, 2, 8]), tf.zeros([4, 8])
    >>> scores = token_log_probs(labels, hidden, table, lengths=[2, 1])
    >>> tf.exp(tf.reduce_sum(scores, 1)).numpy().round(4).tolist()
    [0.0625, 0.25]
    """
    problem = prepare(
        labels,
        hidden,
        embeddings,
        bias,
        weights=weights,
        lengths=lengths,
        max_tokens=max_tokens,
        ignore_class=ignore_class,
        label_smoothing=0.0,
        similarity=similarity,
        temperature=temperature,
        exclude=exclude,
    )
    return reduce(-problem.exact(), problem.tokens.unweighted(), "none", None)


def check_objective(objective: str, label_smoothing: Any) -> None:
    """Requires a known objective that has the other options."""
    one_of("objective", objective, OBJECTIVES)
    if objective == "nce" and is_number(label_smoothing) and label_smoothing:
        raise ValueError(
            f"With objective='nce', `label_smoothing` must be 0. Received: {label_smoothing!r}."
        )


def read_training(training: Any) -> Any:
    """True, False, or a tensor whose value is not known yet."""
    if isinstance(training, bool | np.bool_):
        return bool(training)
    message = "`training` must be a bool or a scalar bool tensor. Received: {!r}."
    if training is None:
        raise TypeError(message.format(None) + " In a Keras `call`, pass bool(training).")
    flag = as_tensor("training", training)
    if flag.dtype != tf.bool or flag.shape.rank != 0:
        raise TypeError(message.format(training))
    known = tf.get_static_value(flag)
    return flag if known is None else bool(known)
