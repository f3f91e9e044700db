"""`distillation_loss`: a student learns a teacher's whole distribution."""

import dataclasses
from typing import get_args

import tensorflow as tf

from sampled_seq_loss.base.checks import as_scalar, is_number, one_of, require_positive_int
from sampled_seq_loss.base.names import LOSS_NAMES
from sampled_seq_loss.base.tensors import sizes_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    Divergence,
    RaggedLike,
    Reduction,
    ScalarLike,
    SeedLike,
    Similarity,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import is_sum, reduce
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.divergences import divergences
from sampled_seq_loss.losses.guided import guided_losses
from sampled_seq_loss.losses.guiding import real_ids
from sampled_seq_loss.projection.computed import ComputedTable, Embeddings
from sampled_seq_loss.projection.exact import exact_losses
from sampled_seq_loss.projection.exclusion import read_sets
from sampled_seq_loss.projection.inputs import OutputLayer, Projection, pack_inputs
from sampled_seq_loss.projection.targets import Penalties
from sampled_seq_loss.projection.teachers import StoredTop, Teacher, read_stored, read_teacher
from sampled_seq_loss.sampling.drawing import Sampling

_WITHOUT_LABELS = dataclasses.replace(LOSS_NAMES, labels="`hidden`")


@without_autograph
def distillation_loss(
    teacher: Teacher | StoredTop,
    hidden: RaggedLike,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    divergence: Divergence = "forward",
    temperature: ScalarLike = 1.0,
    num_sampled: int | None = None,
    seed: SeedLike | None = None,
    labels: RaggedLike | None = None,
    weights: RaggedLike | None = None,
    class_weights: TensorLike | None = None,
    lengths: TensorLike | None = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    reduction: Reduction = "mean",
    normalizer: ScalarLike | None = None,
    similarity: Similarity = "dot",
    student_temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
    exclude: RaggedLike | None = None,
) -> DenseOrRagged:
    """The exact divergence of the student's softmax from the teacher's, without either's logits.

    Args:
        teacher: A `Teacher`. Or, for the forward divergence, a `TopK` of `[B, T, K]` scores and
            ids, whose softmax over those K is the target. The id -1 is filling there.
        hidden: The student's `[B, T, H]` states, dense or ragged, or `[N, H]`. A Keras mask on
            them marks padding.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        divergence: `"forward"` is KL(teacher || student), `"reverse"` is KL(student || teacher),
            and `"jensen_shannon"` is the mean of both sides' KL to their mean.
        temperature: Divides both sides' finished logits. The result is not multiplied by its
            square. It gets no gradient, and may be a scalar tensor unless a side has a cap.
        num_sampled: With a number, the forward divergence keeps its exact value, and gets an
            unbiased, sparse gradient from that many classes, the labels and any stored ids.
        seed: For that sample, as in `sampled_softmax_loss`.
        labels: `[B, T]` ids, or `[B]` for each row's last real step. They add no loss. They serve
            `ignore_class` and `class_weights`, and make a sample better.
        weights: A scalar, `[B, 1]` or `[B, T]` that scales each loss. Zero or False marks padding.
        class_weights: `[V]` numbers of 0 or more. Each token's weight is multiplied by that of its
            label, in a mean's denominator too.
        lengths: `[B]`, the number of real steps in each row. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        max_tokens: The most real tokens that a batch may have. Under XLA the call then pays for
            that many, and not for all `B * T` positions.
        reduction: As in `full_softmax_loss`. The default is the weighted mean over the real tokens.
        normalizer: A scalar that replaces a mean's denominator.
        similarity: The student's: `"dot"` or `"cosine"`.
        student_temperature: What `temperature` is to the student's other losses.
        soft_cap: The student's, which comes before `temperature`.
        exclude: Ids that get no probability on either side: `[K]` for the batch or `[B, K]` for
            each row, dense or ragged. -1 is padding.

    Returns:
        The loss in nats, in float64 if the student has that type and otherwise in float32.

    Raises:
        ValueError: For a bad option or shape.
        TypeError: For a bad type.
        tf.errors.InvalidArgumentError: For a bad value. Under XLA its token's result is NaN.

    Examples:
        >>> from sampled_seq_loss import TopK
        >>> stored = TopK(values=[[[2.0, 2.0]]], indices=[[[5, 3]]])
        >>> round(float(distillation_loss(stored, tf.ones([1, 1, 4]), tf.zeros([8, 4]))), 3)  # ln 4
        1.386

    Reference: Hinton, Vinyals and Dean 2015, "Distilling the Knowledge in a Neural Network".
    """
    _check_options(teacher, embeddings, divergence, num_sampled)
    if not is_number(temperature):  # Its gradient would need the teacher's.
        temperature = tf.stop_gradient(as_scalar("temperature", temperature, tf.float64))
    layer = OutputLayer(embeddings, bias, similarity, student_temperature, soft_cap)
    padding = Padding(weights, lengths, ignore_class, max_tokens, class_weights)
    tokens, projection = _pack(labels, hidden, layer.divided(temperature), padding, exclude)
    is_exact = num_sampled is None or num_sampled >= projection.table.vocab_size
    sampling = None if is_exact else Sampling(num_sampled, seed=seed)

    if isinstance(teacher, Teacher):
        packed, tokens = read_teacher(teacher, temperature, tokens, projection, read_states(hidden))
        ids = real_ids(tokens.labels, tokens.real_labels())
        certain = ids[:0] if labels is None else ids
        losses = divergences(divergence, tokens, projection, packed, sampling, certain)
        return reduce(losses, tokens, reduction, normalizer)

    targets, tokens = read_stored(teacher, temperature, tokens, projection)
    if sampling is None:
        losses = exact_losses(tokens, projection, summed=is_sum(reduction), targets=targets)
    else:
        losses = guided_losses(tokens, projection, sampling, Penalties(), targets).losses
    losses += targets.per_token(tf.math.xlogy(targets.shares, targets.shares), losses)
    return reduce(losses, tokens, reduction, normalizer)


def _check_options(
    teacher: object, embeddings: Embeddings, divergence: Divergence, num_sampled: int | None
) -> None:
    is_stored = getattr(teacher, "_fields", None) == ("values", "indices")
    if not (is_stored or isinstance(teacher, Teacher)):
        raise TypeError(
            "`teacher` must be a Teacher(hidden, embeddings, bias) or a TopK(values, indices). "
            f"Received: a {type(teacher).__name__}."
        )
    one_of("divergence", divergence, get_args(Divergence))
    if divergence != "forward" and (is_stored or num_sampled is not None):
        cause = "a stored `teacher`" if is_stored else "`num_sampled`"
        raise ValueError(f"With {cause}, `divergence` must be 'forward'. Received: {divergence!r}.")
    if num_sampled is not None:
        require_positive_int("num_sampled", num_sampled)
        if isinstance(embeddings, ComputedTable):
            raise ValueError(
                "With a ComputedTable or a tower, all rows are computed anyway, so `num_sampled` "
                f"must be None. Received: {num_sampled}."
            )


def _pack(
    labels: RaggedLike | None,
    hidden: RaggedLike,
    layer: OutputLayer,
    padding: Padding,
    exclude: RaggedLike | None,
) -> tuple[Tokens, Projection]:
    """`pack_inputs`, where labels are optional, and may be excluded."""
    names = LOSS_NAMES
    if labels is None:
        for name in ("ignore_class", "class_weights"):
            if getattr(padding, name) is not None:
                raise ValueError(f"With `{name}`, `labels` must be given. Received: None.")
        states, names = read_states(hidden).values, _WITHOUT_LABELS
        zeros = tf.zeros(sizes_of(states.values if is_ragged(states) else states)[:-1], tf.int32)
        labels = states.with_values(zeros) if is_ragged(states) else zeros
    tokens, projection = pack_inputs(labels, hidden, layer, padding, None, names)
    if exclude is None:
        return tokens, projection
    exclusion, _, bad = read_sets("exclude", exclude, tokens, projection.table.vocab_size)
    return tokens.mark_invalid(bad), dataclasses.replace(projection, exclusion=exclusion)
