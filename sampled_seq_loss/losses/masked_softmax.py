"""Softmax, log-softmax and cross-entropy over the allowed entries alone."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_integer
from sampled_seq_loss.base.guards import nan_where, require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.private_apis import is_keras_softmax, keras_mask, set_keras_mask
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import FLOAT_TYPES, drop, size_of, sizes_of, type_of_sums
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    RaggedLike,
    Reduction,
    ScalarLike,
    Size,
    TensorLike,
)
from sampled_seq_loss.batch.packing import Classes, pack
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.batch.states import States
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.class_masks import MaskLike, last_to, read_allowed

_NAMES = ArgumentNames(hidden="`logits`", state="row of logits")


@without_autograph
def masked_softmax(
    logits: TensorLike,
    mask: MaskLike | None = None,
    axis: int = -1,
    *,
    indices: RaggedLike | None = None,
) -> tf.Tensor:
    """The softmax of the allowed entries. The others get exactly 0, and no gradient.

    What they hold does not matter, NaN included. A row with no allowed entry is all zeros.

    Args:
        logits: Floats of any shape.
        mask: True or 1 where allowed, as a dense tensor or a `tf.SparseTensor`. It has the rank
            of `logits` and broadcasts; or just their axes up to `axis`; or rank 1, along `axis`.
        axis: The axis of the classes.
        indices: In place of `mask`, the allowed places along `axis`, ragged or filled up with -1.
            `[K]` for all rows, or with leading axes that are the first of the logits' other axes.

    Returns:
        Probabilities with the shape, type and Keras mask of `logits`. Sums run in at least float32.

    Examples:
        >>> masked_softmax([[2.0, 2.0, float("nan")], [1, 2, 3]], [[1, 1, 0], [0, 0, 0]]).numpy()
        array([[0.5, 0.5, 0. ],
               [0. , 0. , 0. ]], dtype=float32)
    """
    return _over_allowed(logits, mask, axis, indices, log=False)


@without_autograph
def masked_log_softmax(
    logits: TensorLike,
    mask: MaskLike | None = None,
    axis: int = -1,
    *,
    indices: RaggedLike | None = None,
) -> tf.Tensor:
    """The log of the softmax of the allowed entries.

    A masked entry gets the lowest finite number of the type. Its exponential is exactly 0, and
    so is its product with 0, as in an entropy; that of minus infinity would be NaN.

    Args:
        logits: Floats of any shape.
        mask: True or 1 where allowed, as a dense tensor or a `tf.SparseTensor`. It has the rank
            of `logits` and broadcasts; or just their axes up to `axis`; or rank 1, along `axis`.
        axis: The axis of the classes.
        indices: In place of `mask`, the allowed places along `axis`, ragged or filled up with -1.
            `[K]` for all rows, or with leading axes that are the first of the logits' other axes.

    Returns:
        Log-probabilities with the shape, type and Keras mask of `logits`. Sums run in at least
        float32.

    Examples:
        >>> log_probs = masked_log_softmax([[1.0, 5.0, 1.0]], indices=[0, 2])
        >>> round(float(-tf.reduce_sum(tf.exp(log_probs) * log_probs)), 3)  # ln 2
        0.693
    """
    return _over_allowed(logits, mask, axis, indices, log=True)


@without_autograph
def masked_cross_entropy(
    labels: RaggedLike,
    logits: TensorLike,
    mask: MaskLike | None = None,
    axis: int = -1,
    *,
    indices: RaggedLike | None = None,
    weights: RaggedLike | None = None,
    lengths: TensorLike | None = None,
    ignore_class: int | None = None,
    reduction: Reduction = "mean",
    normalizer: ScalarLike | None = None,
) -> DenseOrRagged:
    """The cross-entropy of each label under the softmax of the allowed entries.

    A label that is not allowed is an error, except in a row with no allowed entry, which is
    padding. Under XLA its token's loss is NaN instead.

    Args:
        labels: Ids in the shape of `logits` without `axis`. If that leaves more than two axes,
            all but the first count as time.
        logits: Floats with a batch axis. A Keras mask on them marks padding.
        mask: True or 1 where allowed, as a dense tensor or a `tf.SparseTensor`. It has the rank
            of `logits` and broadcasts; or just their axes up to `axis`; or rank 1, along `axis`.
        axis: The axis of the classes.
        indices: In place of `mask`, the allowed places along `axis`, ragged or filled up with -1.
            `[K]` for all rows, or with leading axes that are the first of the logits' other axes.
        weights: A scalar, `[B, 1]` or `[B, T]` that scales each loss. Zero or False marks padding.
        lengths: `[B]`, the number of real steps in each row. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        reduction: `"mean"` divides the weighted sum by that of the weights, `"mean_nonzero"` by
            the number of real tokens, and `"mean_over_sequences"` by B. `"sum"` does not divide,
            `"per_sequence"` gives `[B]` sums, and `"none"` gives `[B, T]` with zero at padding.
        normalizer: A scalar that replaces a mean's denominator.

    Returns:
        The loss, in float64 if `logits` is, and otherwise in float32.

    Examples:
        >>> loss = masked_cross_entropy([2, 0], tf.zeros([2, 3]), [[1, 0, 1], [0, 0, 0]])
        >>> round(float(loss), 3)  # ln 2
        0.693
    """
    values, axis = _read_logits(logits, axis)
    allowed, bad = read_allowed(values, mask, indices, axis, current_runtime())
    values, allowed, real = _classes_last(values, allowed, keras_mask(logits), axis)
    *sizes, num_classes = sizes_of(values)
    if len(sizes) > 2:
        labels, weights, bad_shape = _as_sequences(labels, weights, sizes)
        grid, bad = [sizes[0], tf.reduce_prod(sizes[1:])], bad | bad_shape
        values, allowed = (tf.reshape(x, [*grid, num_classes]) for x in (values, allowed))
        real = tf.reshape(real, grid)

    padding = Padding(weights, lengths, ignore_class)
    tokens = pack(labels, States(values, real), Classes(num_classes), padding, _NAMES)
    losses, outside = _token_losses(tokens, allowed, "mask" if indices is None else "indices")
    result = reduce(losses, tokens.mark_invalid(outside | bad), reduction, normalizer)
    return tf.reshape(result, sizes) if len(sizes) > 2 and reduction == "none" else result


def _classes_last(
    logits: tf.Tensor, allowed: tf.Tensor, unmasked: tf.Tensor | None, axis: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The logits and their flags with `axis` at the end, and which of their rows are real."""
    rank = logits.shape.rank
    if rank < 2:
        raise ValueError(f"`logits` must have a batch axis. Received: shape {logits.shape}.")
    allowed = tf.broadcast_to(allowed, tf.shape(logits))
    if axis != rank - 1:
        order, unmasked = np.argsort(last_to(axis, rank)), None
        logits, allowed = tf.transpose(logits, order), tf.transpose(allowed, order)
    real = tf.reduce_any(allowed, -1)
    if unmasked is not None and unmasked.shape.rank == rank - 1:
        real &= tf.reshape(tf.cast(unmasked, tf.bool), tf.shape(real))
    return logits, allowed, real


def _token_losses(tokens: Tokens, allowed: tf.Tensor, name: str) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[N]` losses, and flags for the labels that the argument `name` does not allow."""
    allowed = tokens.pick(allowed[:, None] if tokens.source.one_step else allowed)
    places = tf.stack([tf.range(tf.size(tokens.labels)), tokens.labels], 1)
    outside = tokens.fail_if(
        ~tf.gather_nd(allowed, places),
        f"A real label must be allowed by `{name}`. "
        "Received: {id} at row {row}, step {step}.",
        id=tokens.labels,
    )
    log_probs = _normalise(tf.nn.log_softmax, tokens.hidden, allowed, 1, 0)
    return -tf.gather_nd(log_probs, places), outside


def _over_allowed(
    given: TensorLike, mask: MaskLike | None, axis: int, indices: RaggedLike | None, log: bool
) -> tf.Tensor:
    (logits, axis), runtime = _read_logits(given, axis), current_runtime()
    allowed, bad = read_allowed(logits, mask, indices, axis, runtime)
    function, fill = (tf.nn.log_softmax, logits.dtype.min) if log else (tf.nn.softmax, 0)
    result = _normalise(function, logits, allowed, axis, fill)
    result = tf.ensure_shape(nan_where(result, bad) if runtime.compiled else result, logits.shape)
    set_keras_mask(result, keras_mask(given))
    return result


def _normalise(
    function: Callable[[tf.Tensor, int], tf.Tensor],
    logits: tf.Tensor,
    allowed: tf.Tensor,
    axis: int,
    fill: float,
) -> tf.Tensor:
    wide = tf.cast(logits, type_of_sums(logits.dtype))
    # A row of nothing but minus infinity would give NaN, so an empty one gets zeros.
    has_any = tf.reduce_any(allowed, axis, keepdims=True)
    masked = tf.where(allowed, wide, drop(tf.zeros_like(has_any, wide.dtype), has_any))
    result = tf.cast(function(masked, axis), logits.dtype)
    return tf.where(allowed, result, tf.constant(fill, logits.dtype))


def _read_logits(given: TensorLike, axis: int) -> tuple[tf.Tensor, int]:
    if is_keras_softmax(given):
        raise ValueError(
            "`logits` must not be probabilities. Received: the output of a softmax or a sigmoid. "
            "Remove that activation; or, if you mean it, pass tf.identity(logits)."
        )
    logits = as_tensor("logits", given)
    if logits.dtype not in FLOAT_TYPES:
        raise TypeError(f"`logits` must have a float type. Received: {logits.dtype.name}.")
    if not is_integer(axis) or not -logits.shape.rank <= axis < logits.shape.rank:
        raise ValueError(
            f"`axis` must be an int that names an axis of `logits`. Received: {axis!r} with logits "
            f"{logits.shape}."
        )
    return logits, int(axis) % logits.shape.rank


def _as_sequences(
    given_labels: RaggedLike, given_weights: RaggedLike | None, sizes: list[Size]
) -> tuple[tf.Tensor, tf.Tensor | None, tf.Tensor]:
    """Labels and weights with `sizes`, as of images, as `[B, T]`; and a flag for other sizes."""
    labels, bad_shape = as_tensor("labels", given_labels), tf.constant(False)
    rule = "`labels` must have the shape of `logits` without `axis`"
    if labels.shape.rank != len(sizes):
        raise ValueError(f"{rule}. Received: shape {labels.shape}.")
    for i, size in enumerate(sizes):
        message = f"{rule}, with {{size}} on axis {i}. Received: {{actual}}."
        bad_shape |= require_size(size_of(labels, i), [size], message, size=size)
    shape = [sizes[0], tf.reduce_prod(sizes[1:])]
    weights = None if given_weights is None else as_tensor("weights", given_weights)
    if weights is not None and weights.shape.rank:
        if weights.shape.rank != len(sizes):
            raise ValueError(
                "`weights` must be a scalar, or have the rank of `labels`. "
                f"Received: weights {weights.shape} and labels {labels.shape}."
            )
        weights = tf.reshape(tf.broadcast_to(weights, sizes), shape)
    with tf.control_dependencies([bad_shape]):
        return tf.reshape(labels, shape), weights, bad_shape
