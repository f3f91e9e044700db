"""Per-token losses for callers that already hold the `[B, T, V]` logits."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, poison, require_size, size_of
from sampled_seq_loss.batch.packing import Tokens, pack, read_hidden
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.projection.table import MAX_VOCAB_SIZE


def logit_losses(
    labels: Any, logits: Any, from_logits: bool = True, **padding: Any
) -> tuple[tf.Tensor, Tokens]:
    """The `[N]` cross-entropies of ids, and the packed tokens."""
    logits, mask = read_hidden(logits)
    tokens = pack(labels, logits, mask, vocab_size=_count_classes(logits), **padding)
    if not from_logits:
        places = tf.stack([tf.range(tf.size(tokens.labels)), tokens.labels], 1)
        return -tf.math.log(tf.gather_nd(tokens.hidden, places)), tokens
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tokens.labels, tokens.hidden), tokens


def function_losses(
    function: Callable[..., Any] | None, targets: Any, logits: Any, weights: Any
) -> tuple[tf.Tensor, Tokens]:
    """The `[N]` results of `function` on the packed tokens, and those tokens.

    `targets` are ids or `[B, T, V]` distributions. Without a function they must be the latter.
    """
    logits, mask = read_hidden(logits)
    one_hot = is_one_hot(targets)
    ids = tf.zeros(tf.shape(targets)[:2], tf.int32) if one_hot else targets
    # `logits` may be the input of a projection inside the function, so V is unknown.
    tokens = pack(ids, logits, mask, vocab_size=tf.constant(MAX_VOCAB_SIZE), weights=weights)
    labels, misfit = tf.cast(tokens.labels, targets.dtype), tf.constant(False)
    if one_hot:
        labels = tokens.pick(targets)
        labels = tf.where(tokens.real[:, None], labels, tf.zeros_like(labels))
    if function is None:
        width = _count_classes(logits)
        message = "One-hot `labels` must have the {width} classes of `hidden`. Received: {actual}."
        misfit = require_size(size_of(labels, 1), [width], message, width=width)
        with tf.control_dependencies([misfit]):
            labels = tf.cast(labels, tokens.hidden.dtype)
            losses = tf.nn.softmax_cross_entropy_with_logits(labels, tokens.hidden)
        return poison(losses, misfit), tokens

    name = "softmax_loss_function"
    losses = as_tensor(name, function(labels=labels, logits=tf.cast(tokens.hidden, logits.dtype)))
    rule = f"`{name}` must return one loss for each row that it gets."
    if losses.shape.rank != 1:
        raise ValueError(f"{rule} Received: shape {losses.shape}.")
    rows = size_of(tokens.labels, 0)
    message = rule + " Received: {actual} for {rows} rows."
    misfit = require_size(size_of(losses, 0), [rows], message, rows=rows)
    return poison(tf.cast(losses, tokens.hidden.dtype), misfit), tokens


def is_one_hot(targets: Any) -> bool:
    """Whether `targets` has an axis of classes. `[B, T, 1]` holds ids."""
    return targets.shape.rank == 3 and targets.shape.as_list()[2] != 1


def _count_classes(logits: Any) -> Any:
    return size_of(logits.values if is_ragged(logits) else logits, -1)
