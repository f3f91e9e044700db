"""The frames and labels of the CTC loss, validated and packed."""

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_integer
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tensors import drop, size_of
from sampled_seq_loss.base.types import RaggedLike, Size, TensorLike
from sampled_seq_loss.batch.packing import Classes, pack, pack_labels
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.batch.tokens import Tokens

_SUM_TOLERANCE = 0.02  # bfloat16 needs 0.004.
_ADVICE = "If that is padding, set `label_lengths` or `ignore_class`."
_LABEL_NAMES = ArgumentNames(lengths="`label_lengths`", vocab_size="C", padding_advice=_ADVICE)
_FRAME_NAMES = ArgumentNames(
    labels="`logits`", hidden="`logits`", lengths="`logit_lengths`", steps="frames"
)


def read_frames(logits: RaggedLike, lengths: TensorLike | None) -> Tokens:
    """The real frames, as tokens whose hidden states are their logits."""
    shape = as_tensor("logits", logits, ragged=True).shape
    if shape.rank != 3:
        raise ValueError(f"`logits` must be [B, T, C]. Received: shape {shape}.")
    states = read_states(logits, _FRAME_NAMES)
    values = states.values
    if is_ragged(values):
        no_labels = values.with_values(tf.zeros([size_of(values.values, 0)], tf.int32))
    else:
        no_labels = tf.zeros([size_of(values, 0), size_of(values, 1)], tf.int32)
    return pack(no_labels, states, Classes(1, shape[-1]), Padding(lengths=lengths), _FRAME_NAMES)


def read_blank(blank: int, num_classes: Size) -> tf.Tensor:
    """The id of the blank, counted from 0."""
    message = "`blank` must be an int below the C={size} classes of `logits`, or from -C on. "
    if not is_integer(blank) or (
        is_integer(num_classes) and not -num_classes <= blank < num_classes
    ):
        size = num_classes if is_integer(num_classes) else None
        raise ValueError(f"{message.format(size=size)}Received: {blank!r}.")
    outside = tf.logical_or(blank < -num_classes, blank >= num_classes)
    with tf.control_dependencies(
        [fail_if(outside, f"{message}Received: {blank}.", size=num_classes)]
    ):
        return tf.math.floormod(int(blank), num_classes)


def read_targets(
    given: RaggedLike | tf.SparseTensor, padding: Padding, blank: tf.Tensor, frames: Tokens
) -> Tokens:
    """The real labels, as tokens without hidden states."""
    if isinstance(given, tf.SparseTensor):
        given = tf.RaggedTensor.from_sparse(given)
    labels = as_tensor("labels", given, ragged=True)
    if labels.shape.rank != 2:
        raise ValueError(f"`labels` must be [B, L] ids. Received: shape {labels.shape}.")
    rows = labels.nrows(tf.int32) if is_ragged(labels) else size_of(labels, 0)
    bad_shape = require_size(
        frames.batch_size,
        [rows],
        "`logits` must be [B, T, C], with a row for each of `labels`; transpose time-major ones. "
        "Received: {actual} rows for {rows}.",
        rows=rows,
    )
    with tf.control_dependencies([bad_shape]):
        targets = pack_labels(labels, size_of(frames.hidden, 1), padding, _LABEL_NAMES)
    bad = targets.fail_if(
        tf.equal(targets.labels, blank),
        "`labels` must not hold the blank. Received: {id} at row {row}, step {step}. "
        f"{_ADVICE} If it is a class, set `blank`.",
        id=targets.labels,
    )
    bad |= targets.fail_if(
        tf.not_equal(targets.steps, places_in_row(targets)),
        f"In `labels`, the padding {padding.ignore_class} must come last. Received: {{id}} after "
        "it, at row {row}, step {step}.",
        id=targets.labels,
    )
    return targets.mark_invalid(bad)


def read_scores(frames: Tokens, from_logits: bool) -> tf.Tensor:
    """`[N, C]` float64 logits. In float32 the kernel's long sums ruin the gradient."""
    values = tf.cast(frames.hidden, tf.float64)
    least, total = tf.reduce_min(values, 1), tf.reduce_sum(values, 1)
    are_shares = (least >= 0) & (tf.abs(total - 1) <= _SUM_TOLERANCE)
    if from_logits:
        found = tf.reduce_max(values, 1)
        bad = ~tf.math.is_finite(found)
        message = (
            "A frame of `logits` must have a finite maximum. Received: {value} at row {row}, "
            "frame {step}."
        )
        checked = frames.fail_if(bad, message, value=found) | fail_if(
            tf.reduce_all(are_shares) & tf.reduce_any(are_shares),
            "With from_logits=True, `logits` must not be probabilities. Received: frames that all "
            "sum to 1. Remove the softmax, or pass from_logits=False.",
        )
    else:
        checked = frames.fail_if(
            ~are_shares,
            "With from_logits=False, a frame of `logits` must hold probabilities that sum to 1. "
            "Received: a sum of {total} and a minimum of {least} at row {row}, frame {step}.",
            total=total,
            least=least,
        )
        values = drop(tf.math.log(tf.where(values > 0, values, 1)), values <= 0)
    with tf.control_dependencies([checked]):
        return tf.identity(values)


def count_by_row(tokens: Tokens, values: tf.Tensor | None = None) -> tf.Tensor:
    """Each row's sum of `[N]` ints, by default of ones."""
    values = tf.ones_like(tokens.rows) if values is None else values
    return tf.math.unsorted_segment_sum(values, tokens.rows, tokens.batch_size)


def places_in_row(tokens: Tokens) -> tf.Tensor:
    """Each token's number among the real ones of its row."""
    starts = tf.cumsum(count_by_row(tokens), exclusive=True)
    return tf.range(tf.size(tokens.rows)) - tf.gather(starts, tokens.rows)
