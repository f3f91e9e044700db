"""Softmax, log-softmax and cross-entropy over the allowed entries alone."""

from typing import Any

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import (
    FLOAT_TYPES,
    as_tensor,
    is_integer,
    poison,
    require_size,
    reworded,
    size_of,
    type_of_sums,
)
from sampled_seq_loss.base.private_apis import in_xla, is_keras_softmax, keras_mask, set_keras_mask
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.packing import pack
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.losses.class_masks import last_to, read_allowed
from sampled_seq_loss.projection.logits import drop


@without_autograph
def masked_softmax(logits: Any, mask: Any = None, axis: int = -1, *, indices: Any = None) -> Any:
    """The softmax of the allowed entries. The others get exactly 0, and no gradient.

    What they hold does not matter, NaN included. A row with no allowed entry is all zeros.

    Args:
        logits: Floats of any shape.
        mask: True or 1 where allowed; dense or a `tf.SparseTensor`. It has the rank of `logits`
            and broadcasts; or it has just their axes up to `axis`; or it has rank 1 and lies along
            `axis`.
        axis: That of the softmax.
        indices: In place of `mask`, the allowed places along `axis`, ragged or filled up with -1.
            `[K]` for all rows, or with leading axes that are the first of the logits' other axes.

    Returns:
        Probabilities with the shape and type of `logits`.

    >>> masked_softmax([[2.0, 2.0, float("nan")], [1, 2, 3]], [[1, 1, 0], [0, 0, 0]]).numpy()
    array([[0.5, 0.5, 0. ],
           [0. , 0. , 0. ]], dtype=float32)
    """
    return _over_allowed(logits, mask, axis, indices, log=False)


@without_autograph
def masked_log_softmax(
    logits: Any, mask: Any = None, axis: int = -1, *, indices: Any = None
) -> Any:
    """The log of `masked_softmax`, which has the arguments.

    A masked entry gets the lowest finite number of the type. Its exponential is exactly 0, and
    so is its product with 0, as in an entropy; that of minus infinity would be NaN.

    >>> log_probs = masked_log_softmax([[1.0, 5.0, 1.0]], indices=[0, 2])
    >>> round(float(-tf.reduce_sum(tf.exp(log_probs) * log_probs)), 3)  # ln 2
    0.693
    """
    return _over_allowed(logits, mask, axis, indices, log=True)


@without_autograph
def masked_cross_entropy(
    labels: Any,
    logits: Any,
    mask: Any = None,
    axis: int = -1,
    *,
    indices: Any = None,
    weights: Any = None,
    lengths: Any = None,
    ignore_class: int | None = None,
    reduction: str = "mean",
    normalizer: Any = None,
) -> Any:
    """The cross-entropy of each label under `masked_softmax`.

    A label that is not allowed is an error, except in a row with no allowed entry, which is
    padding. `logits`, `mask`, `axis` and `indices` are as for `masked_softmax`, and the other
    arguments and the result as for `full_softmax_loss`. `labels` has the shape of `logits` without
    `axis`. If that leaves more than two axes, all but the first count as time.

    >>> loss = masked_cross_entropy([2, 0], tf.zeros([2, 3]), [[1, 0, 1], [0, 0, 0]])
    >>> round(float(loss), 3)  # ln 2
    0.693
    """
    unmasked = keras_mask(logits)
    logits, axis = _read_logits(logits, axis)
    allowed, bad = read_allowed(logits, mask, indices, axis)
    rank = logits.shape.rank
    if rank < 2:
        raise ValueError(f"`logits` must have a batch axis. Received: shape {logits.shape}.")
    allowed = tf.broadcast_to(allowed, tf.shape(logits))
    if axis != rank - 1:
        order, unmasked = np.argsort(last_to(axis, rank)), None
        logits, allowed = tf.transpose(logits, order), tf.transpose(allowed, order)
    sizes = [size_of(logits, i) for i in range(rank)]
    if rank > 3:
        labels, weights, misfit = _as_sequences(labels, weights, sizes[:-1])
        shape = [sizes[0], tf.reduce_prod(sizes[1:-1]), sizes[-1]]
        logits, allowed, bad = tf.reshape(logits, shape), tf.reshape(allowed, shape), bad | misfit
    real = tf.reduce_any(allowed, -1)
    if unmasked is not None and unmasked.shape.rank == rank - 1:
        real &= tf.reshape(tf.cast(unmasked, tf.bool), tf.shape(real))

    padding = {"weights": weights, "lengths": lengths, "ignore_class": ignore_class}
    with reworded({"`hidden`": "`logits`", "hidden state": "row of logits"}):
        tokens = pack(labels, logits, real, vocab_size=sizes[-1], **padding)
    allowed = tokens.pick(allowed[:, None] if tokens.one_step else allowed)
    places = tf.stack([tf.range(tf.size(tokens.labels)), tokens.labels], 1)
    outside = tokens.refuse(
        ~tf.gather_nd(allowed, places),
        f"A real label must be allowed by `{'mask' if indices is None else 'indices'}`. Received: "
        "{id} at row {row}, step {step}.",
        id=tokens.labels,
    )
    log_probs = _normalise(tf.nn.log_softmax, tokens.hidden, allowed, False, 1, 0)
    result = reduce(
        -tf.gather_nd(log_probs, places), tokens.spoil(outside | bad), reduction, normalizer
    )
    return tf.reshape(result, sizes[:-1]) if rank > 3 and reduction == "none" else result


def _over_allowed(given: Any, mask: Any, axis: Any, indices: Any, log: bool) -> tf.Tensor:
    logits, axis = _read_logits(given, axis)
    allowed, bad = read_allowed(logits, mask, indices, axis)
    function, fill = (tf.nn.log_softmax, logits.dtype.min) if log else (tf.nn.softmax, 0)
    result = _normalise(function, logits, allowed, bad, axis, fill)
    set_keras_mask(result, keras_mask(given))
    return result


def _normalise(
    function: Any, logits: tf.Tensor, allowed: tf.Tensor, bad: Any, axis: int, fill: Any
) -> tf.Tensor:
    wide = tf.cast(logits, type_of_sums(logits.dtype))
    # A row of nothing but minus infinity would give NaN, so an empty one gets zeros.
    has_any = tf.reduce_any(allowed, axis, keepdims=True)
    masked = tf.where(allowed, wide, drop(tf.zeros_like(has_any, wide.dtype), has_any))
    result = tf.cast(function(masked, axis), logits.dtype)
    result = tf.where(allowed, result, tf.constant(fill, logits.dtype))
    return tf.ensure_shape(poison(result, bad) if in_xla() else result, logits.shape)


def _read_logits(logits: Any, axis: Any) -> tuple[tf.Tensor, int]:
    if is_keras_softmax(logits):
        raise ValueError(
            "`logits` must not be probabilities. Received: the output of a softmax or a sigmoid. "
            "Remove that activation; or, if you mean it, pass tf.identity(logits)."
        )
    logits = as_tensor("logits", logits)
    if logits.dtype not in FLOAT_TYPES:
        raise TypeError(f"`logits` must have a float type. Received: {logits.dtype.name}.")
    if not is_integer(axis) or not -logits.shape.rank <= axis < logits.shape.rank:
        raise ValueError(
            f"`axis` must be an int that names an axis of `logits`. Received: {axis!r} with logits "
            f"{logits.shape}."
        )
    return logits, int(axis) % logits.shape.rank


def _as_sequences(labels: Any, weights: Any, sizes: list[Any]) -> tuple[Any, Any, tf.Tensor]:
    """Labels and weights with `sizes`, as of images, as `[B, T]`; and a flag for other sizes."""
    labels, misfit = as_tensor("labels", labels), tf.constant(False)
    rule = "`labels` must have the shape of `logits` without `axis`"
    if labels.shape.rank != len(sizes):
        raise ValueError(f"{rule}. Received: shape {labels.shape}.")
    for i, size in enumerate(sizes):
        message = f"{rule}, with {{size}} on axis {i}. Received: {{actual}}."
        misfit |= require_size(size_of(labels, i), [size], message, size=size)
    shape = [sizes[0], tf.reduce_prod(sizes[1:])]
    if weights is not None and (weights := as_tensor("weights", weights)).shape.rank:
        if weights.shape.rank != len(sizes):
            raise ValueError(
                "`weights` must be a scalar, or have the rank of `labels`. "
                f"Received: weights {weights.shape} and labels {labels.shape}."
            )
        weights = tf.reshape(tf.broadcast_to(weights, sizes), shape)
    with tf.control_dependencies([misfit]):
        return tf.reshape(labels, shape), weights, misfit
