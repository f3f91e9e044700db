"""The ranks that `tf.compat.v1.losses` takes, unknown ones included, as `[B, T]` sequences."""

from collections.abc import Callable

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import fail_if, nan_where
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike
from sampled_seq_loss.batch.sequences import is_ragged


def as_sequences(
    given_labels: RaggedLike, given_logits: RaggedLike, given_weights: RaggedLike
) -> tuple[DenseOrRagged, DenseOrRagged, RaggedLike, Callable[[DenseOrRagged], DenseOrRagged]]:
    """Labels, logits and weights that `pack` takes, and the way back for a `[B, T]` result.

    The first axis is B, and all later ones of the labels together are T.
    """
    named = {"labels": given_labels, "logits": given_logits, "weights": given_weights}
    labels, logits, weights = (
        value if isinstance(value, tf.Tensor) else as_tensor(name, value, ragged=True)
        for name, value in named.items()
    )
    if logits.shape.rank == 0:
        raise ValueError("`logits` must have an axis of classes. Received: a scalar.")
    if _needs_no_reshaping(labels, logits, weights):
        return labels, logits, given_weights, lambda grid: grid

    # With the 1 at the end, labels and weights may each have a last axis of that size.
    shape = tf.shape(logits)[:-1]
    padded = tf.concat([shape, [1]], 0)

    def on_grid(
        name: str, value: tf.Tensor, rule: str, broadcasts: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        sizes = tf.concat([tf.shape(value), tf.ones_like(padded)], 0)[: tf.size(padded)]
        spare_axes = tf.rank(value) - tf.size(shape)
        fits = tf.reduce_all(tf.equal(sizes, padded) | (tf.equal(sizes, 1) & broadcasts))
        fits &= (spare_axes >= 0) & (spare_axes <= 1) | (tf.equal(tf.rank(value), 0) & broadcasts)
        message = f"`{name}` must {rule}. Received: {name} {value.shape} and logits {logits.shape}."
        if tf.get_static_value(~fits):
            raise ValueError(message)
        bad = fail_if(~fits, message)
        with tf.control_dependencies([bad]):
            return tf.reshape(tf.broadcast_to(tf.reshape(value, sizes), padded), grid), bad

    grid = [tf.reduce_prod(shape[:1]), tf.reduce_prod(shape[1:])]
    labels, bad = on_grid("labels", labels, "have the leading axes of `logits`", False)
    rule = "be a scalar, or have the labels' rank with each size theirs or 1"
    weights, bad_weights = on_grid("weights", weights, rule, True)
    weights = nan_where(tf.cast(weights, tf.float64), bad | bad_weights)
    width = None if logits.shape.rank is None else logits.shape.as_list()[-1]
    states = tf.reshape(logits, [*grid, tf.shape(logits)[-1] if width is None else width])
    return (
        labels,
        states,
        weights,
        lambda losses: tf.ensure_shape(tf.reshape(losses, shape), logits.shape[:-1]),
    )


def _needs_no_reshaping(
    labels: DenseOrRagged, logits: DenseOrRagged, weights: DenseOrRagged
) -> bool:
    """Such input goes to `pack` as it is, where the time axes may differ."""
    if is_ragged(labels) or is_ragged(logits):
        return True
    if (labels.shape.rank, logits.shape.rank) != (2, 3):
        return False
    # With one weight for all, nothing is padding, and unequal lengths are a mistake.
    same_length = labels.shape[1:].is_fully_defined() and labels.shape[1:] == logits.shape[1:2]
    return weights.shape.rank == 2 or (weights.shape.rank == 0 and same_length)
