"""TensorFlow's CTC loss, with its input checked and its sums in float64."""

from typing import Literal, TypeAlias, get_args

import tensorflow as tf

from sampled_seq_loss.base.checks import one_of, require_bool
from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.indexing import take
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import RaggedLike, TensorLike
from sampled_seq_loss.batch.packing import Classes, pack
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.batch.states import States
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.ctc_inputs import (
    count_by_row,
    places_in_row,
    read_blank,
    read_frames,
    read_scores,
    read_targets,
)

Infeasible: TypeAlias = Literal["raise", "zero"]
CtcReduction: TypeAlias = Literal["mean_over_sequences", "mean", "sum", "per_sequence", "none"]

_UNDERFLOW = 708  # The kernel takes a softmax, in which a logit this far below the peak is 0.


@without_autograph
def ctc_loss(
    labels: RaggedLike | tf.SparseTensor,
    logits: RaggedLike,
    *,
    label_lengths: TensorLike | None = None,
    logit_lengths: TensorLike | None = None,
    blank: int = 0,
    from_logits: bool = True,
    infeasible: Infeasible = "raise",
    reduction: CtcReduction = "mean_over_sequences",
    ignore_class: int | None = -1,
) -> tf.Tensor:
    """Connectionist temporal classification: minus the log-probability of all alignments.

    It runs on the CPU. It does not run under XLA, which lacks TensorFlow's CTC kernel and could
    not raise an error for a row that has no alignment.

    Args:
        labels: `[B, L]` ids: padded, ragged or a `tf.SparseTensor`; integers or whole floats.
        logits: `[B, T, C]`, dense or ragged, with C counting the blank. A Keras mask on them marks
            padding.
        label_lengths: `[B]` or `[B, 1]`, integers or whole floats. Later labels are padding.
            A row may have none.
        logit_lengths: The same for the frames.
        blank: The id of the blank. A negative one counts from the end.
        from_logits: False if `logits` holds probabilities, which may be exactly zero. Each frame
            must sum to 1 within 0.02, and is divided by its sum. A zero gets no gradient, and in
            float16 the others' may overflow.
        infeasible: For a row with no alignment, `"raise"` an error, or give it a loss and a
            gradient of `"zero"`. It still counts in a mean. A logit over 708 below its frame's
            largest counts as minus infinity, and if that leaves no alignment it is always an error.
        reduction: The sum over B (`"mean_over_sequences"`) or over the number of labels
            (`"mean"`); or `"sum"`; or `"per_sequence"` or `"none"` for `[B]` losses.
        ignore_class: A label that marks padding at the end of a row. It may be the blank.

    Returns:
        The loss, in float64 if `logits` is, and otherwise in float32.

    Raises:
        tf.errors.InvalidArgumentError: For a bad value, with its batch row.

    Examples:
        >>> round(float(ctc_loss([[1, 2, 2]], tf.zeros([1, 4, 3]))), 3)  # One path of 81.
        4.394

    Reference: Graves et al. 2006, "Connectionist Temporal Classification".
    """
    one_of("infeasible", infeasible, get_args(Infeasible))
    one_of("reduction", reduction, get_args(CtcReduction))
    require_bool("from_logits", from_logits)
    if current_runtime().compiled:
        raise NotImplementedError(
            "`ctc_loss` does not run under XLA, which has neither TensorFlow's CTC kernel nor a "
            "way to raise its errors. Pass jit_compile=False."
        )
    frames = read_frames(logits, logit_lengths)
    blank_id = read_blank(blank, size_of(frames.hidden, 1))
    padding = Padding(lengths=label_lengths, ignore_class=ignore_class)
    targets = read_targets(labels, padding, blank_id, frames)
    scores = read_scores(frames, from_logits)

    lengths = _usable_lengths(frames, targets, infeasible)
    losses = _run_kernel(scores, frames, targets, blank_id, lengths)
    losses = tf.cast(_without_impossible(losses, scores, frames, infeasible), frames.hidden.dtype)
    # Each sequence counts as one token of the reduction.
    rows = pack(tf.zeros_like(lengths), States(losses[:, None]), Classes(1), Padding())
    normalizer = tf.maximum(tf.size(targets.rows), 1) if reduction == "mean" else None
    return reduce(rows.hidden[:, 0], rows, reduction, normalizer)


def _usable_lengths(frames: Tokens, targets: Tokens, infeasible: Infeasible) -> tf.Tensor:
    """Each row's number of frames, or 0 if they are too few for its labels."""
    repeats = tf.equal(targets.labels, tf.pad(targets.labels, [[1, 0]])[:-1]) & (targets.steps > 0)
    have, count = count_by_row(frames), count_by_row(targets)
    needed = count + count_by_row(targets, tf.cast(repeats, tf.int32))
    too_short = have < needed
    if infeasible == "raise":
        too_short = fail_if(
            too_short,
            "A row needs a frame for each label, and one for a blank between repeats. Received: "
            "{have} frames at row {row}, where {needed} frames are needed for its {count} labels. "
            'To skip such rows, pass infeasible="zero".',
            have=have,
            needed=needed,
            count=count,
        )
    return tf.where(too_short, 0, have)


def _without_impossible(
    losses: tf.Tensor, scores: tf.Tensor, frames: Tokens, infeasible: Infeasible
) -> tf.Tensor:
    """`losses` with 0 for each row whose alignments all have no probability."""
    impossible = tf.math.is_inf(losses)
    with tf.control_dependencies([_check_underflow(scores, frames, impossible)]):
        impossible = tf.identity(impossible)
    if infeasible == "raise":
        impossible = fail_if(
            impossible,
            "Some alignment of a row's labels must have a probability above zero. Received: zeros "
            'in `logits` that leave none at row {row}. To skip such rows, pass infeasible="zero".',
        )
    return tf.where(~impossible, losses, 0)


def _check_underflow(scores: tf.Tensor, frames: Tokens, impossible: tf.Tensor) -> tf.Tensor:
    """A model that has diverged must not pass for one whose rows have no alignment."""
    affected = tf.cast(tf.where(tf.gather(impossible, frames.rows))[:, 0], tf.int32)
    scores = tf.gather(tf.stop_gradient(scores), affected)
    gaps = tf.reduce_max(scores, 1, keepdims=True) - scores
    gaps = tf.reduce_max(tf.where(tf.math.is_finite(gaps), gaps, 0), 1)
    return fail_if(
        gaps > _UNDERFLOW,
        f"The `logits` that a row's labels need must be within {_UNDERFLOW} of their frame's "
        "largest. Received: a gap of {gap} at row {row}, frame {step}. The model may have "
        "diverged; to rule a class out, give it -inf.",
        gap=gaps,
        row=tf.gather(frames.rows, affected),
        step=tf.gather(frames.steps, affected),
    )


def _run_kernel(
    scores: tf.Tensor, frames: Tokens, targets: Tokens, blank: tf.Tensor, lengths: tf.Tensor
) -> tf.Tensor:
    """The `[B]` losses: 0 for a length of 0, and infinite where no alignment has a probability."""
    # The kernel wants the blank last, time first, a frame, a row, and a label in every row.
    scores = tf.concat([scores[:, :blank], scores[:, blank + 1 :], scores[:, blank, None]], 1)
    shape = [tf.maximum(frames.num_steps, 1), frames.batch_size + 1, size_of(frames.hidden, 1)]
    is_empty = tf.equal(tf.pad(count_by_row(targets), [[0, 1]]), 0)
    stand_ins = tf.cast(tf.where(is_empty)[:, 0], tf.int32)
    rows = tf.concat([targets.rows, stand_ins], 0)
    ids = targets.labels - tf.cast(targets.labels > blank, tf.int32)
    steps, ids = (tf.pad(x, [[0, tf.size(stand_ins)]]) for x in (targets.steps, ids))
    order = tf.argsort(rows, stable=True)
    with tf.control_dependencies([targets.weights]):  # They carry the checks.
        losses = tf.raw_ops.CTCLoss(
            inputs=tf.scatter_nd(tf.stack([places_in_row(frames), frames.rows], 1), scores, shape),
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
