"""A weight for each class, by which its tokens' own weights are multiplied."""

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.indexing import take
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Size, TensorLike
from sampled_seq_loss.batch.padding import Marks


def with_class_weights(marks: Marks, given: TensorLike, ids: tf.Tensor, vocab_size: Size) -> Marks:
    """The marks for `[B, T]` ids. A class of weight zero becomes padding."""
    if ids.shape.rank != 2:
        raise ValueError(
            "With `class_weights`, each step must have one label. Received: several a step."
        )
    weights = as_tensor("class_weights", given, marks.weights.dtype)
    message = "`class_weights` must be [V] with V={size}. Received: "
    if weights.shape.rank != 1:
        raise ValueError(message.format(size=vocab_size) + f"shape {weights.shape}.")
    bad_size = require_size(
        size_of(weights, 0), [vocab_size], message + "{actual}.", size=vocab_size
    )
    with tf.control_dependencies([bad_size]):
        own = tf.cast(
            (take if weights.dtype.is_floating else tf.gather)(weights, ids), marks.weights.dtype
        )
    bad = fail_if(
        marks.real & ~(tf.math.is_finite(own) & (own >= 0)),
        "`class_weights` must be finite, and 0 or more. Received: {weight} for class {id}.",
        weight=own,
        id=ids,
    )
    real, weights = marks.real & tf.not_equal(own, 0), marks.weights * tf.where(marks.real, own, 0)
    return Marks(real, marks.used, weights, marks.bad | bad_size | bad)
