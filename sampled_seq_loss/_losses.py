"""The public losses. Each packs, scores and reduces."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from sampled_seq_loss import _candidates, _reference
from sampled_seq_loss._checks import as_tensor, one_of, poison, require_positive_int
from sampled_seq_loss._exact import exact_losses
from sampled_seq_loss._exclusion import Exclusion, read_exclusion
from sampled_seq_loss._fused import fused_losses
from sampled_seq_loss._groups import AXES, group
from sampled_seq_loss._internals import in_xla
from sampled_seq_loss._packing import Tokens, pack, read_hidden
from sampled_seq_loss._reduction import reduce
from sampled_seq_loss._samplers import LogUniformSampler, SampleRequest
from sampled_seq_loss._scoring import Scoring, read_scoring
from sampled_seq_loss._seeds import next_seed
from sampled_seq_loss._table import Table, read_table
from sampled_seq_loss._tracing import without_autograph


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
        labels: `[B, T]` ids, dense or ragged; or `[N]` with `hidden` of `[N, H]`.
        hidden: `[B, T, H]`, dense or ragged: the input of the output projection. Its time axis
            may differ from that of `labels` by padding. A Keras mask on it marks padding.
        embeddings: `[V, H]`, a tensor or variable, or a list of consecutive blocks of rows.
        bias: `[V]` in the same forms, or None.
        num_sampled: S, the number of ids in a draw. From V on, the loss is the full softmax.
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
    num_sampled = int(num_sampled)
    one_of("implementation", implementation, ("fused", "tf.nn"))
    if sampler is not None and sampled_values is not None:
        raise ValueError("Pass either `sampler` or `sampled_values`. Received: both.")
    training = read_training(training)
    tokens, table, scoring, exclusion = _prepare(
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
    if implementation == "tf.nn":
        _reference.check_supported(tokens, table, scoring, exclusion, negatives)

    def sampled(table: Table) -> tf.Tensor:
        groups = group(tokens, negatives)
        if sampled_values is None:
            request = SampleRequest(
                num_sampled=num_sampled,
                vocab_size=table.vocab_size,
                labels=tokens.labels,
                seed=next_seed(seed),
                num_groups=groups.count,
                groups=groups.of_token,
                streams=groups.streams,
                hidden=tokens.hidden,
                real=tokens.real,
                embeddings=embeddings,
                bias=bias,
            )
            chosen = LogUniformSampler() if sampler is None else sampler
            candidates = _candidates.from_sampler(chosen, request, tokens, groups)
        else:
            candidates = _candidates.from_values(
                sampled_values, negatives, num_sampled, table.vocab_size, tokens, groups
            )
        if implementation == "tf.nn":
            losses = _reference.reference_losses(tokens, table, groups, candidates)
        else:
            losses = fused_losses(tokens, table, scoring, exclusion, groups, candidates)
        return poison(losses, candidates.bad)

    def exact(wanted: Any = True) -> tf.Tensor:
        return exact_losses(tokens, table, scoring, exclusion, wanted)

    if training is False or num_sampled >= table.vocab_size:
        losses = exact()
    elif training is True:
        losses = sampled(table)
    elif in_xla():
        # XLA loses static sizes between a `tf.cond` and its gradient. So both losses are in the
        # program, and the costly one skips its loops when it is not wanted.
        losses = tf.where(training, sampled(table.as_dense()), exact(~training))
    else:
        losses = tf.cond(training, lambda: sampled(table), exact)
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
    tokens, table, scoring, exclusion = _prepare(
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
    return reduce(exact_losses(tokens, table, scoring, exclusion), tokens, reduction, normalizer)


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
        ragged for ragged input, and `[N]` for `hidden` of `[N, H]`.

    >>> labels, hidden, table = [[3, 1], [2, 0]], tf.ones([2, 2, 8]), tf.zeros([4, 8])
    >>> scores = token_log_probs(labels, hidden, table, lengths=[2, 1])
    >>> tf.exp(tf.reduce_sum(scores, 1)).numpy().round(4).tolist()
    [0.0625, 0.25]
    """
    tokens, table, scoring, exclusion = _prepare(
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
    tokens = tokens.unweighted()
    return reduce(-exact_losses(tokens, table, scoring, exclusion), tokens, "none", None)


def _prepare(
    labels: Any,
    hidden: Any,
    embeddings: Any,
    bias: Any,
    *,
    ignore_class: int | None,
    label_smoothing: float,
    similarity: str,
    temperature: Any,
    exclude: Any,
    **padding: Any,
) -> tuple[Tokens, Table, Scoring, Exclusion | None]:
    hidden, mask = read_hidden(hidden)
    table = read_table(embeddings, bias, hidden)
    tokens = pack(
        labels,
        hidden,
        mask,
        vocab_size=table.vocab_size,
        hidden_size=table.hidden_size,
        table_dtype=table.dtype,
        ignore_class=ignore_class,
        **padding,
    )
    exclusion, tokens = read_exclusion(exclude, tokens, table.vocab_size, ignore_class)
    scoring = read_scoring(hidden.dtype, table.dtype, similarity, temperature, label_smoothing)
    return tokens, table, scoring, exclusion


def check_sampling(num_sampled: int, negatives: str, sampler: Any) -> None:
    """Validates the options of the draw."""
    require_positive_int("num_sampled", num_sampled)
    one_of("negatives", negatives, AXES)
    if sampler is not None and (isinstance(sampler, type) or not _takes_one_argument(sampler)):
        raise TypeError(
            "`sampler` must be a sampler object such as UniformSampler(), or a function of a "
            "SampleRequest. The result of TensorFlow's own samplers goes in `sampled_values`. "
            f"Received: {sampler!r}."
        )


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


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
