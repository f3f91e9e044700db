"""Per-token losses for callers that already hold the `[B, T, V]` logits."""

from collections.abc import Callable

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import nan_where, require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike, Size
from sampled_seq_loss.batch.packing import Classes, pack
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.batch.states import States, read_states
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.table import MAX_VOCAB_SIZE


def pack_logits(
    labels: RaggedLike, logits: RaggedLike, padding: Padding, names: ArgumentNames
) -> Tokens:
    """The real tokens, whose `hidden` holds their `[N, V]` logits."""
    states = read_states(logits, names)
    return pack(labels, states, Classes(_count_classes(states)), padding, names)


def logit_losses(
    labels: RaggedLike,
    logits: RaggedLike,
    padding: Padding,
    names: ArgumentNames,
    from_logits: bool = True,
) -> tuple[tf.Tensor, Tokens]:
    """The `[N]` cross-entropies of ids, and the packed tokens."""
    tokens = pack_logits(labels, logits, padding, names)
    if not from_logits:
        places = tf.stack([tf.range(tf.size(tokens.labels)), tokens.labels], 1)
        return -tf.math.log(tf.gather_nd(tokens.hidden, places)), tokens
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tokens.labels, tokens.hidden), tokens


def function_losses(
    function: Callable[..., tf.Tensor] | None,
    targets: DenseOrRagged,
    logits: RaggedLike,
    padding: Padding,
    names: ArgumentNames,
) -> tuple[tf.Tensor, Tokens]:
    """The `[N]` results of `function` on the packed tokens, and those tokens.

    `targets` are ids or `[B, T, V]` distributions. Without a function they must be the latter.
    """
    states, one_hot = read_states(logits, names), is_one_hot(targets)
    ids = tf.zeros(tf.shape(targets)[:2], tf.int32) if one_hot else targets
    # `logits` may be the input of a projection inside the function, so V is unknown.
    tokens = pack(ids, states, Classes(tf.constant(MAX_VOCAB_SIZE)), padding, names)
    labels = tf.cast(tokens.labels, targets.dtype)
    if one_hot:
        labels = tokens.pick(targets)
        labels = tf.where(tokens.real[:, None], labels, tf.zeros_like(labels))
    if function is None:
        return _one_hot_losses(labels, tokens, _count_classes(states)), tokens
    result = function(labels=labels, logits=tf.cast(tokens.hidden, states.values.dtype))
    return _read_losses(result, tokens), tokens


def is_one_hot(targets: DenseOrRagged) -> bool:
    """Whether `targets` has an axis of classes. `[B, T, 1]` holds ids."""
    return targets.shape.rank == 3 and targets.shape.as_list()[2] != 1


def _one_hot_losses(labels: tf.Tensor, tokens: Tokens, width: Size) -> tf.Tensor:
    names = tokens.source.names
    rule = f"One-hot {names.labels} must have the {{width}} classes of {names.hidden}."
    bad = require_size(size_of(labels, 1), [width], rule + " Received: {actual}.", width=width)
    with tf.control_dependencies([bad]):
        labels = tf.cast(labels, tokens.hidden.dtype)
        return nan_where(tf.nn.softmax_cross_entropy_with_logits(labels, tokens.hidden), bad)


def _read_losses(result: tf.Tensor, tokens: Tokens) -> tf.Tensor:
    losses = as_tensor("softmax_loss_function", result)
    rule = "`softmax_loss_function` must return one loss for each row that it gets."
    if losses.shape.rank != 1:
        raise ValueError(f"{rule} Received: shape {losses.shape}.")
    rows = size_of(tokens.labels, 0)
    message = rule + " Received: {actual} for {rows} rows."
    bad = require_size(size_of(losses, 0), [rows], message, rows=rows)
    return nan_where(tf.cast(losses, tokens.hidden.dtype), bad)


def _count_classes(logits: States) -> Size:
    return size_of(logits.values.values if is_ragged(logits.values) else logits.values, -1)
