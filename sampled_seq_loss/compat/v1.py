"""The drop-in for `tf.compat.v1.losses`."""

from typing import Any, Literal, TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.checks import one_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import RaggedLike, TableLike
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import legacy_mean, reduce
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.compat.sampled_function import (
    COMPAT_NAMES,
    sampled_loss_function,
    token_losses,
    without_mask,
)
from sampled_seq_loss.compat.shapes import as_sequences
from sampled_seq_loss.losses.from_logits import logit_losses

_Reduction = tf.compat.v1.losses.Reduction
# The values of that class's constants.
V1Reduction: TypeAlias = Literal[
    "none",
    "weighted_sum",
    "weighted_mean",
    "weighted_sum_over_batch_size",
    "weighted_sum_by_nonzero_weights",
]


@without_autograph
def sparse_softmax_cross_entropy(
    labels: RaggedLike,
    logits: RaggedLike,
    weights: RaggedLike = 1.0,
    scope: str | None = None,
    loss_collection: str | None = tf.compat.v1.GraphKeys.LOSSES,
    reduction: V1Reduction = _Reduction.SUM_BY_NONZERO_WEIGHTS,
    *,
    embeddings: TableLike | None = None,
    bias: TableLike | None = None,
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
        embeddings: The `[V, H]` table: a tensor, a variable, or a list of consecutive blocks of
            its rows.
        bias: `[V]` in the same forms, or None.
        num_sampled: The number of ids in a draw. By default the library chooses.
        **options: Those of `sampled_loss_function`, such as `sampler` and `training`.

    Returns:
        The loss in the type of `logits`: a scalar, or with `NONE` shaped like the labels.

    Examples:
        >>> labels, weights = [[3, 1, -100]], [[1, 1, 0]]
        >>> loss = sparse_softmax_cross_entropy(labels, tf.zeros([1, 3, 10]), weights)
        >>> round(float(loss), 4)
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

    with tf.compat.v1.name_scope(scope, "sparse_softmax_cross_entropy_loss"):
        ids, states, weights, like_labels = as_sequences(labels, logits, weights)
        if function is None:
            losses, tokens = logit_losses(ids, without_mask(states), Padding(weights), COMPAT_NAMES)
        else:
            losses, tokens = token_losses(
                function, ids, without_mask(states), weights, COMPAT_NAMES
            )
        if reduction == _Reduction.NONE:
            loss = like_labels(reduce(losses, tokens, "none"))
        else:
            loss = _to_scalar(losses, tokens, reduction)
        loss = tf.cast(loss, states.dtype)
    tf.compat.v1.losses.add_loss(loss, loss_collection)
    return loss


def _to_scalar(losses: tf.Tensor, tokens: Tokens, reduction: V1Reduction) -> tf.Tensor:
    if reduction == _Reduction.SUM:
        return reduce(losses, tokens, "sum")
    shares = {
        _Reduction.MEAN: tokens.weights,
        _Reduction.SUM_BY_NONZERO_WEIGHTS: tf.not_equal(tokens.weights, 0),
        _Reduction.SUM_OVER_BATCH_SIZE: tf.ones_like(tokens.weights),
    }
    return legacy_mean(losses, tokens, shares[reduction])
