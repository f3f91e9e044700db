"""TensorFlow's CTC loss, with its input checked and its sums in float64."""

from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import (
    as_tensor,
    is_integer,
    one_of,
    refuse,
    require_bool,
    require_size,
    reworded,
    size_of,
)
from sampled_seq_loss.base.indexing import take
from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.packing import PADDING_ADVICE, Tokens, pack, pack_labels, read_hidden
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.projection.logits import drop

_REDUCTIONS = ("mean_over_sequences", "mean", "sum", "per_sequence", "none")
_SUM_TOLERANCE = 0.02  # bfloat16 needs 0.004.
_UNDERFLOW = 708  # The kernel takes a softmax, in which a logit this far below the peak is 0.
_ADVICE = "If that is padding, set `label_lengths` or `ignore_class`."
_FOR_LABELS = {"`lengths`": "`label_lengths`", "V)": "C)", "V=": "C=", PADDING_ADVICE: _ADVICE}
_FOR_FRAMES = {
    "`lengths`": "`logit_lengths`",
    "steps of `labels`": "frames of `logits`",
    "`hidden`": "`logits`",
}


@without_autograph
def ctc_loss(
    labels: Any,
    logits: Any,
    *,
    label_lengths: Any = None,
    logit_lengths: Any = None,
    blank: int = 0,
    from_logits: bool = True,
    infeasible: str = "raise",
    reduction: str = "mean_over_sequences",
    ignore_class: int | None = -1,
) -> tf.Tensor:
    """Connectionist temporal classification: minus the log-probability of all alignments.

    It runs on the CPU, and not under XLA.

    Args:
        labels: `[B, L]` ids: padded, ragged or a `tf.SparseTensor`; integers or whole floats.
        logits: `[B, T, C]`, dense or ragged, with C counting the blank. A Keras mask on them marks
            padding.
        label_lengths: `[B]` or `[B, 1]`, integers or whole floats. Later labels are padding.
        logit_lengths: The same for the frames.
        blank: The id of the blank. A negative one counts from the end.
        from_logits: False if `logits` holds probabilities, which may be exactly zero.
        infeasible: For a row with no alignment, `"raise"` an error, or give it a loss and a
            gradient of `"zero"`.
        reduction: The sum over B (`"mean_over_sequences"`) or over the number of labels
            (`"mean"`); or `"sum"`; or `"per_sequence"` or `"none"` for `[B]` losses.
        ignore_class: A label that marks padding at the end of a row. It may be the blank.

    Returns:
        The loss, in float64 if `logits` is, and otherwise in float32.

    Raises:
        tf.errors.InvalidArgumentError: For a bad value, with its batch row.

    >>> round(float(ctc_loss([[1, 2, 2]], tf.zeros([1, 4, 3]))), 3)  # One path of 81.
    4.394

    Reference: Graves et al. 2006, "Connectionist Temporal Classification".
    """
    one_of("infeasible", infeasible, ("raise", "zero"))
    one_of("reduction", reduction, _REDUCTIONS)
    require_bool("from_logits", from_logits)
    if in_xla():
        raise NotImplementedError(
            "`ctc_loss` does not run under XLA, which has neither TensorFlow's CTC kernel nor a "
            "way to raise its errors. Pass jit_compile=False."
        )
    frames = _read_frames(logits, logit_lengths)
    num_classes = size_of(frames.hidden, 1)
    blank = _read_blank(blank, num_classes)
    targets = _read_labels(labels, label_lengths, ignore_class, blank, frames)
    scores = _read_scores(frames, from_logits)

    have, (needed, count) = _count(frames), _frames_needed(targets)
    too_short = have < needed
    if infeasible == "raise":
        too_short = refuse(
            too_short,
            "A row needs a frame for each label, and one for a blank between repeats. Received: "
            "{have} frames at row {row}, where {needed} frames are needed for its {count} labels. "
            'To skip such rows, pass infeasible="zero".',
            have=have,
            needed=needed,
            count=count,
        )
    losses = _run_kernel(scores, frames, targets, blank, tf.where(too_short, 0, have))
    impossible = tf.math.is_inf(losses)
    with tf.control_dependencies([_refuse_underflow(scores, frames, impossible)]):
        impossible = tf.identity(impossible)
    if infeasible == "raise":
        impossible = refuse(
            impossible,
            "Some alignment of a row's labels must have a probability above zero. Received: zeros "
            'in `logits` that leave none at row {row}. To skip such rows, pass infeasible="zero".',
        )
    losses = tf.cast(tf.where(~impossible, losses, 0), frames.hidden.dtype)
    rows = pack(tf.zeros_like(have), losses[:, None], None, vocab_size=1, weights=None)
    normalizer = tf.maximum(tf.reduce_sum(count), 1) if reduction == "mean" else None
    return reduce(rows.hidden[:, 0], rows, reduction, normalizer)


def _read_frames(logits: Any, lengths: Any) -> Tokens:
    with reworded(_FOR_FRAMES):
        shape = as_tensor("logits", logits, ragged=True).shape
        if shape.rank != 3:
            raise ValueError(f"`logits` must be [B, T, C]. Received: shape {shape}.")
        logits, mask = read_hidden(logits)
        if is_ragged(logits):
            places = logits.with_values(tf.zeros([size_of(logits.values, 0)], tf.int32))
        else:
            places = tf.zeros([size_of(logits, 0), size_of(logits, 1)], tf.int32)
        options = {"vocab_size": 1, "hidden_size": shape[-1], "weights": None, "lengths": lengths}
        return pack(places, logits, mask, **options)


def _read_blank(blank: Any, num_classes: Any) -> tf.Tensor:
    message = "`blank` must be an int below the C={size} classes of `logits`, or from -C on. "
    if not is_integer(blank) or (
        is_integer(num_classes) and not -num_classes <= blank < num_classes
    ):
        size = num_classes if is_integer(num_classes) else None
        raise ValueError(f"{message.format(size=size)}Received: {blank!r}.")
    outside = tf.logical_or(blank < -num_classes, blank >= num_classes)
    with tf.control_dependencies(
        [refuse(outside, f"{message}Received: {blank}.", size=num_classes)]
    ):
        return tf.math.floormod(int(blank), num_classes)


def _read_labels(
    labels: Any, lengths: Any, ignore_class: Any, blank: Any, frames: Tokens
) -> Tokens:
    if isinstance(labels, tf.SparseTensor):
        labels = tf.RaggedTensor.from_sparse(labels)
    labels = as_tensor("labels", labels, ragged=True)
    if labels.shape.rank != 2:
        raise ValueError(f"`labels` must be [B, L] ids. Received: shape {labels.shape}.")
    rows = labels.nrows(tf.int32) if is_ragged(labels) else size_of(labels, 0)
    misfit = require_size(
        frames.batch_size,
        [rows],
        "`logits` must be [B, T, C], with a row for each of `labels`; transpose time-major ones. "
        "Received: {actual} rows for {rows}.",
        rows=rows,
    )
    padding = {"ignore_class": ignore_class, "lengths": lengths}
    with reworded(_FOR_LABELS), tf.control_dependencies([misfit]):
        targets = pack_labels(labels, size_of(frames.hidden, 1), **padding)
    bad = targets.refuse(
        tf.equal(targets.labels, blank),
        "`labels` must not hold the blank. Received: {id} at row {row}, step {step}. "
        f"{_ADVICE} If it is a class, set `blank`.",
        id=targets.labels,
    )
    bad |= targets.refuse(
        tf.not_equal(targets.steps, _places(targets)),
        f"In `labels`, the padding {ignore_class} must come last. Received: {{id}} after it, at "
        "row {row}, step {step}.",
        id=targets.labels,
    )
    return targets.spoil(bad)


def _read_scores(frames: Tokens, from_logits: bool) -> tf.Tensor:
    """`[N, C]` float64 logits. In float32 the kernel's long sums spoil the gradient."""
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
        checked = frames.refuse(bad, message, value=found) | refuse(
            tf.reduce_all(are_shares) & tf.reduce_any(are_shares),
            "With from_logits=True, `logits` must not be probabilities. Received: frames that all "
            "sum to 1. Remove the softmax, or pass from_logits=False.",
        )
    else:
        checked = frames.refuse(
            ~are_shares,
            "With from_logits=False, a frame of `logits` must hold probabilities that sum to 1. "
            "Received: a sum of {total} and a minimum of {least} at row {row}, frame {step}.",
            total=total,
            least=least,
        )
        values = drop(tf.math.log(tf.where(values > 0, values, 1)), values <= 0)
    with tf.control_dependencies([checked]):
        return tf.identity(values)


def _refuse_underflow(scores: tf.Tensor, frames: Tokens, impossible: tf.Tensor) -> tf.Tensor:
    """A model that has diverged must not pass for one whose rows have no alignment."""
    suspects = tf.cast(tf.where(tf.gather(impossible, frames.rows))[:, 0], tf.int32)
    scores = tf.gather(tf.stop_gradient(scores), suspects)
    gaps = tf.reduce_max(scores, 1, keepdims=True) - scores
    gaps = tf.reduce_max(tf.where(tf.math.is_finite(gaps), gaps, 0), 1)
    return refuse(
        gaps > _UNDERFLOW,
        f"The `logits` that a row's labels need must be within {_UNDERFLOW} of their frame's "
        "largest. Received: a gap of {gap} at row {row}, frame {step}. The model may have "
        "diverged; to rule a class out, give it -inf.",
        gap=gaps,
        row=tf.gather(frames.rows, suspects),
        step=tf.gather(frames.steps, suspects),
    )


def _run_kernel(
    scores: tf.Tensor, frames: Tokens, targets: Tokens, blank: tf.Tensor, lengths: tf.Tensor
) -> tf.Tensor:
    """The `[B]` losses: 0 for a length of 0, and infinite where no alignment has a probability."""
    # The kernel wants the blank last, time first, a frame, a row, and a label in every row.
    scores = tf.concat([scores[:, :blank], scores[:, blank + 1 :], scores[:, blank, None]], 1)
    shape = [tf.maximum(frames.num_steps, 1), frames.batch_size + 1, size_of(frames.hidden, 1)]
    is_empty = tf.pad(_count(targets), [[0, 1]]) == 0
    stand_ins = tf.cast(tf.where(is_empty)[:, 0], tf.int32)
    rows = tf.concat([targets.rows, stand_ins], 0)
    ids = targets.labels - tf.cast(targets.labels > blank, tf.int32)
    steps, ids = (tf.pad(x, [[0, tf.size(stand_ins)]]) for x in (targets.steps, ids))
    order = tf.argsort(rows, stable=True)
    with tf.control_dependencies([targets.weights]):  # They carry the checks.
        losses = tf.raw_ops.CTCLoss(
            inputs=tf.scatter_nd(tf.stack([_places(frames), frames.rows], 1), scores, shape),
            labels_indices=tf.cast(tf.gather(tf.stack([rows, steps], 1), order), tf.int64),
            labels_values=tf.gather(ids, order),
            sequence_length=tf.where(is_empty, 0, tf.pad(lengths, [[0, 1]])),
            ignore_longer_outputs_than_inputs=True,
        ).loss
    # A row without labels has one alignment, all blanks.
    silent = tf.cast(tf.where(tf.gather(is_empty, frames.rows))[:, 0], tf.int32)
    blanks = tf.nn.log_softmax(take(scores, silent))[:, -1]
    owners = tf.gather(frames.rows, silent)
    return losses[:-1] - tf.math.unsorted_segment_sum(blanks, owners, frames.batch_size)


def _count(tokens: Tokens, values: Any = None) -> tf.Tensor:
    """Each row's sum of `[N]` ints, by default of ones."""
    values = tf.ones_like(tokens.rows) if values is None else values
    return tf.math.unsorted_segment_sum(values, tokens.rows, tokens.batch_size)


def _places(tokens: Tokens) -> tf.Tensor:
    """Each token's number among the real ones of its row."""
    starts = tf.cumsum(_count(tokens), exclusive=True)
    return tf.range(tf.size(tokens.rows)) - tf.gather(starts, tokens.rows)


def _frames_needed(targets: Tokens) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's least number of frames, and its number of labels."""
    repeats = tf.equal(targets.labels, tf.pad(targets.labels, [[1, 0]])[:-1]) & (targets.steps > 0)
    count = _count(targets)
    return count + _count(targets, tf.cast(repeats, tf.int32)), count
