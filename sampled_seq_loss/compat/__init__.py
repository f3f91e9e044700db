"""Drop-ins for `tf.compat.v1.losses` and `tfa.seq2seq`, which can also sample."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, one_of, reworded
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, restore, serializable
from sampled_seq_loss.base.replicas import count_replicas, share_of_replica, sum_over_replicas
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.packing import PADDING_ADVICE, Tokens
from sampled_seq_loss.batch.padding import from_sample_weight
from sampled_seq_loss.batch.reduction import UNREDUCED, legacy_mean, reduce
from sampled_seq_loss.compat.shapes import as_sequences
from sampled_seq_loss.losses.from_logits import function_losses, is_one_hot, logit_losses
from sampled_seq_loss.losses.sampled import sampled_softmax_loss
from sampled_seq_loss.projection.inputs import check_sampling

__all__ = ["SequenceLoss", "sampled_loss_function", "sequence_loss", "sparse_softmax_cross_entropy"]

_Reduction = tf.compat.v1.losses.Reduction
_WORDING = {
    PADDING_ADVICE: "If that is padding, give it a weight of 0.",
    "`hidden`": "`logits`",
    "hidden (": "logits (",
}
_FLAGS = (
    "average_across_timesteps",
    "average_across_batch",
    "sum_over_timesteps",
    "sum_over_batch",
)
# What `sampled_softmax_loss` takes beyond its data, padding and reduction.
_OPTIONS = (
    "sampler",
    "negatives",
    "seed",
    "likely",
    "objective",
    "label_smoothing",
    "similarity",
    "temperature",
    "exclude",
    "max_tokens",
    "training",
)


@without_autograph
def sparse_softmax_cross_entropy(
    labels: Any,
    logits: Any,
    weights: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = tf.compat.v1.GraphKeys.LOSSES,
    reduction: str = _Reduction.SUM_BY_NONZERO_WEIGHTS,
    *,
    embeddings: Any = None,
    bias: Any = None,
    num_sampled: int | None = None,
    **options: Any,
) -> tf.Tensor:
    """`tf.compat.v1.losses.sparse_softmax_cross_entropy`, sampled if it is given `embeddings`.

    Beyond the original, a token of weight zero is inert whatever its label and logits, and with
    `[B, T]` labels and weights the logits' time axis may differ, as after a dynamic decoder.

    Args:
        labels: `[d0, ..., dk]` ids, with or without a last axis of size 1.
        logits: `[d0, ..., dk, V]`. With `embeddings`, the projection's input, `[d0, ..., dk, H]`.
        weights: A scalar, or of the labels' rank with each size theirs or 1.
        scope: The name scope of the ops.
        loss_collection: In a graph, the collection that the loss joins, or None.
        reduction: A `tf.compat.v1.losses.Reduction`.
        embeddings: `[V, H]`, as for `sampled_softmax_loss`.
        bias: `[V]` or None.
        num_sampled: The number of ids in a draw. `embeddings` needs it.
        **options: Those of `sampled_loss_function`, such as `sampler` and `training`.

    Returns:
        The loss in the type of `logits`: a scalar, or with `NONE` shaped like the labels.

    >>> labels, weights = [[3, 1, -100]], [[1, 1, 0]]
    >>> round(float(sparse_softmax_cross_entropy(labels, tf.zeros([1, 3, 10]), weights)), 4)
    2.3026
    >>> hidden, table = tf.ones([1, 3, 8]), tf.zeros([40000, 8])
    >>> loss = sparse_softmax_cross_entropy(
    ...     labels, hidden, weights, embeddings=table, num_sampled=64, training=False
    ... )
    >>> round(float(loss), 3)  # ln 40,000
    10.597
    """
    one_of("reduction", reduction, dict.fromkeys(_Reduction.all()))
    function = None
    if embeddings is not None:
        function = sampled_loss_function(embeddings, bias, num_sampled, **options)
    elif bias is not None or num_sampled is not None or options:
        given = {"bias": bias, "num_sampled": num_sampled}
        names = [*(name for name, value in given.items() if value is not None), *options]
        raise TypeError(f"Without `embeddings` the loss takes no options. Received: {names}.")

    with tf.compat.v1.name_scope(scope, "sparse_softmax_cross_entropy_loss"), reworded(_WORDING):
        labels, logits, weights, like_labels = as_sequences(labels, logits, weights)
        if function is None:
            losses, tokens = logit_losses(labels, _without_mask(logits), weights=weights)
        else:
            losses, tokens = _token_losses(function, labels, _without_mask(logits), weights)
        if reduction == _Reduction.NONE:
            loss = like_labels(reduce(losses, tokens, "none", None))
        elif reduction == _Reduction.SUM:
            loss = reduce(losses, tokens, "sum", None)
        else:
            shares = {
                _Reduction.MEAN: tokens.weights,
                _Reduction.SUM_BY_NONZERO_WEIGHTS: tf.not_equal(tokens.weights, 0),
                _Reduction.SUM_OVER_BATCH_SIZE: tf.ones_like(tokens.weights),
            }
            loss = legacy_mean(losses, tokens, shares[reduction])
        loss = tf.cast(loss, logits.dtype)
    tf.compat.v1.losses.add_loss(loss, loss_collection)
    return loss


@without_autograph
def sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., Any] | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """The weighted cross-entropy of `tfa.seq2seq.sequence_loss`.

    Beyond the original, a token of weight zero is inert whatever its target and logits, and the
    time axes may differ by such tokens, as they do after a dynamic decoder.

    Both kinds of flag give a mean. `average_*` divides by the sum of the weights, and `sum_*` by
    the number of non-zero weights; they cannot be mixed.

    Args:
        logits: `[B, T, V]`, or whatever `softmax_loss_function` takes on its last axis.
        targets: `[B, T]` ids, or `[B, T, V]` one-hot rows.
        weights: `[B, T]` like the targets.
        average_across_timesteps: Reduces T.
        average_across_batch: Reduces B.
        sum_over_timesteps: Reduces T.
        sum_over_batch: Reduces B.
        softmax_loss_function: Gets the N real tokens as `labels=` and `logits=`, and returns
            their `[N]` losses. `sampled_loss_function` makes one.
        name: The name scope of the ops.

    Returns:
        A scalar, `[B]`, `[T]` or `[B, T]`, with the T of `targets` and the type of `logits`.

    >>> targets, weights = [[3, 1, 0, 0, 0]], [[1.0, 1.0, 0.0, 0.0, 0.0]]
    >>> round(float(sequence_loss(tf.zeros([1, 2, 10]), targets, weights)), 4)
    2.3026
    """
    flags = average_across_timesteps, average_across_batch, sum_over_timesteps, sum_over_batch
    logits = _without_mask(as_tensor("logits", logits, ragged=True))
    with tf.name_scope(name or "sequence_loss"):
        loss, _ = _sequence_loss(logits, targets, weights, flags, softmax_loss_function)
        return tf.cast(loss, logits.dtype)


@serializable
class SequenceLoss(keras.losses.Loss):
    """`sequence_loss` as a Keras loss, like `tfa.seq2seq.SequenceLoss`.

    Its defaults are the opposite of the function's: both `sum_*` flags are true. `sample_weight`
    may be None, a Keras mask on the logits marks padding, and half precision gives float32. With
    several replicas, scalar results and their gradients add up to the mean over all tokens.

    >>> loss = SequenceLoss()([[3, 1, 0]], tf.zeros([1, 3, 10]), sample_weight=[[2.0, 2.0, 0.0]])
    >>> round(float(loss), 4)
    4.6052
    """

    def __init__(
        self,
        average_across_timesteps: bool = False,
        average_across_batch: bool = False,
        sum_over_timesteps: bool = True,
        sum_over_batch: bool = True,
        softmax_loss_function: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        require_tensorflow_backend("SequenceLoss")
        super().__init__(name=name, reduction=None)
        self.average_across_timesteps = average_across_timesteps
        self.average_across_batch = average_across_batch
        self.sum_over_timesteps = sum_over_timesteps
        self.sum_over_batch = sum_over_batch
        self.softmax_loss_function = softmax_loss_function
        _check_flags(self._flags)

    @property
    def _flags(self) -> tuple[bool, ...]:
        return tuple(getattr(self, flag) for flag in _FLAGS)

    @without_autograph
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        wording = {"`targets`": "`y_true`", "`logits`": "`y_pred`", "`weights`": "`sample_weight`"}
        with tf.name_scope(self.name), reworded(wording):
            weights = from_sample_weight(sample_weight)
            loss, shares = _sequence_loss(
                y_pred, y_true, weights, self._flags, self.softmax_loss_function
            )
            if loss.shape.rank or count_replicas() == 1:
                return loss
            part = loss * share_of_replica(tf.reduce_sum(shares))
            # Keras weights the replicas' logs by their rows, so all report the same value.
            return part + tf.stop_gradient(sum_over_replicas(part) / count_replicas() - part)

    def get_config(self) -> dict[str, Any]:
        if isinstance(self.softmax_loss_function, _SampledLoss):
            raise TypeError(
                "A SequenceLoss with a sampled `softmax_loss_function` holds variables, and cannot "
                "be saved. Use model.save_weights, or a SequenceModel."
            )
        function = keras.saving.serialize_keras_object(self.softmax_loss_function)
        flags = dict(zip(_FLAGS, self._flags, strict=True))
        return {**flags, "softmax_loss_function": function, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SequenceLoss":
        return cls(**config | {"softmax_loss_function": restore(config["softmax_loss_function"])})


def sampled_loss_function(
    embeddings: Any, bias: Any, num_sampled: Any, **options: Any
) -> Callable[..., tf.Tensor]:
    """A `softmax_loss_function` that samples. Pass the projection's input as the logits.

    Args:
        embeddings: `[V, H]`, as for `sampled_softmax_loss`.
        bias: `[V]` or None.
        num_sampled: The number of ids in a draw.
        **options: `sampler`, `negatives`, `seed`, `likely`, `objective`, `label_smoothing`,
            `similarity`, `temperature`, `exclude`, `max_tokens` and `training`, as for
            `sampled_softmax_loss`.

    Returns:
        A function from `labels` `[N]` and `logits` `[N, H]` to `[N]` losses.

    >>> function = sampled_loss_function(tf.zeros([40000, 8]), None, 64, training=False)
    >>> loss = sequence_loss(tf.ones([1, 2, 8]), [[3, 1]], [[1, 1]], softmax_loss_function=function)
    >>> round(float(loss), 3)  # ln 40,000
    10.597
    """
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(
            f"The sampled loss takes the options {list(_OPTIONS)}. Received: {unknown}."
        )
    negatives = options.get("negatives", "batch")
    check_sampling(num_sampled, negatives, options.get("sampler"))
    return _SampledLoss(embeddings=embeddings, bias=bias, num_sampled=num_sampled, **options)


class _SampledLoss:
    """The drop-ins recognise it and hand it whole sequences, which some options need."""

    def __init__(self, **arguments: Any) -> None:
        self.on_sequences: Callable[..., Any] = functools.partial(sampled_softmax_loss, **arguments)

    @without_autograph
    def __call__(self, labels: Any, logits: Any) -> tf.Tensor:
        with reworded(_WORDING):
            return self.on_sequences(labels, logits, reduction="none")


def _token_losses(function: Any, labels: Any, logits: Any, weights: Any) -> tuple[Any, Tokens]:
    if isinstance(function, _SampledLoss):
        return function.on_sequences(labels, logits, weights=weights, reduction=UNREDUCED)
    if function is None and not is_one_hot(labels):
        return logit_losses(labels, logits, weights=weights)
    return function_losses(function, labels, logits, weights)


def _sequence_loss(
    logits: Any, targets: Any, weights: Any, flags: tuple[bool, ...], function: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss, and each token's `[B, T]` share of its denominator."""
    _check_flags(flags)
    average_time, average_batch, sum_time, sum_batch = flags
    targets = as_tensor("targets", targets, ragged=True)
    if (shape := as_tensor("logits", logits, ragged=True).shape).rank != 3:
        raise ValueError(f"`logits` must be [B, T, V]. Received: shape {shape}.")
    with reworded({**_WORDING, "`labels`": "`targets`"}):
        losses, tokens = _token_losses(function, targets, logits, weights)
    shares = (tokens.unweighted() if sum_time or sum_batch else tokens).weights
    over_time, over_batch = average_time or sum_time, average_batch or sum_batch
    if not over_time and not over_batch:
        return reduce(losses, tokens, "none", None), shares
    axis = None if over_time and over_batch else 1 if over_time else 0
    return legacy_mean(losses, tokens, shares, axis), shares


def _check_flags(flags: tuple[bool, ...]) -> None:
    if any(flags[:2]) and any(flags[2:]):
        chosen = [name for name, flag in zip(_FLAGS, flags, strict=True) if flag]
        raise ValueError(
            f"`average_across_*` and `sum_over_*` cannot be mixed. Received: True for {chosen}. "
            "Set the kind that you do not want to False."
        )


def _without_mask(logits: Any) -> Any:
    """The original functions know nothing of Keras masks."""
    return tf.identity(logits)
