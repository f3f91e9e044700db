"""What a student learns from: another model's logits, or the best of them as they were stored."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from sampled_seq_loss.base.checks import as_scalar, as_tensor, as_whole_numbers
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.indexing import after_zeros
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tensors import EMPTY, drop, size_of
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike, ScalarLike, Similarity, TableLike
from sampled_seq_loss.batch.last_steps import last_states, last_steps
from sampled_seq_loss.batch.padding import is_ignored, read_mask
from sampled_seq_loss.batch.sequences import flatten, is_ragged
from sampled_seq_loss.batch.states import States, read_states
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import BlockSize, Walk
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.exclusion import Exclusion, read_sets
from sampled_seq_loss.projection.inputs import OutputLayer, Projection, read_projection
from sampled_seq_loss.projection.spans import ListedSpan, Span
from sampled_seq_loss.projection.table import pieces
from sampled_seq_loss.projection.targets import Targets

_NAMES = ArgumentNames(hidden="the teacher's `hidden`")


@dataclasses.dataclass(frozen=True)
class Teacher:
    """A model's states and output layer, for `distillation_loss`. None of them gets a gradient.

    Args:
        hidden: `[B, T, H]`, dense or ragged, for the same steps as the student's. H may differ.
        embeddings: The `[V, H]` table, in any form that a loss takes. V is the student's.
        bias: `[V]`, or None.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: The model's own, which divides its logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.
        exclude: `[K]` or `[B, K]` ids to which the teacher alone gives no probability.

    Examples:
        >>> from sampled_seq_loss import distillation_loss
        >>> teacher = Teacher(tf.ones([2, 3, 16]), tf.zeros([1000, 16]))
        >>> float(distillation_loss(teacher, tf.ones([2, 3, 8]), tf.zeros([1000, 8])))
        0.0
    """

    hidden: RaggedLike
    embeddings: Embeddings
    bias: TableLike | None = None
    similarity: Similarity = "dot"
    temperature: ScalarLike = 1.0
    soft_cap: float | None = None
    exclude: RaggedLike | None = None


class StoredTop(Protocol):
    """A `TopK`, or the result of `tf.math.top_k`."""

    @property
    def values(self) -> RaggedLike: ...

    @property
    def indices(self) -> RaggedLike: ...


@dataclasses.dataclass(frozen=True)
class PackedTeacher:
    """A `Teacher` for the N tokens of the student."""

    queries: tf.Tensor
    projection: Projection
    exclusions: Sequence[Exclusion]

    def walk(self, span: Span, block_size: BlockSize) -> Walk:
        """The pass over the classes of one of the student's spans."""
        projection, table, scorer = self.projection, self.projection.table, self.projection.scorer
        if isinstance(span, ListedSpan):
            rows, bias = table.read(tf.minimum(span.ids, table.vocab_size - 1), scorer.dtype)
            offsets = scorer.offsets(bias)
        else:
            rows = tf.concat(pieces(table, span.first, span.size), 0)
            offsets = projection.offsets_on("", span.first, span.size)
        own = dataclasses.replace(span, rows=rows, offsets=offsets).without_gradient()
        return Walk(own, scorer.operand(self.queries), scorer, self.exclusions, block_size)


def read_teacher(
    teacher: Teacher,
    divisor: ScalarLike,
    tokens: Tokens,
    student: Projection,
    students_states: States,
) -> tuple[PackedTeacher, Tokens]:
    """Validates it against the student, and divides its logits."""
    states = read_states(teacher.hidden, _NAMES)
    layer = OutputLayer(
        teacher.embeddings, teacher.bias, teacher.similarity, teacher.temperature, teacher.soft_cap
    )
    try:
        projection = read_projection(layer.divided(divisor), states.values)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In `teacher`: {error}") from None
    if (size := projection.table.vocab_size) != student.table.vocab_size:
        raise ValueError(
            f"`teacher` must have the student's V={student.table.vocab_size} classes. Received: "
            f"a table of {size}."
        )
    if tokens.source.one_step:
        states = _at_last_steps(states, students_states)
    hidden, tokens = _of_tokens(_NAMES.hidden, states.values, tokens)
    if not tokens.source.one_step:
        tokens = _check_same_steps(states, students_states, tokens)
    exclusions: list[Exclusion] = [] if student.exclusion is None else [student.exclusion]
    if teacher.exclude is not None:
        own, _, bad = read_sets("the teacher's `exclude`", teacher.exclude, tokens, size)
        exclusions, tokens = [*exclusions, own], tokens.mark_invalid(bad)
    queries = tf.stop_gradient(projection.scorer.queries(hidden))
    return PackedTeacher(queries, projection.read_once(), exclusions), tokens


def _at_last_steps(states: States, student: States) -> States:
    """A teacher that does not mark its padding has the student's."""
    if states.one_step or states.mask is not None or is_ragged(states.values):
        return last_states(states, _NAMES)
    if student.one_step:
        return states  # Nothing says which step is meant, so it is refused.
    mask = student.mask
    if is_ragged(student.values):
        mask = tf.sequence_mask(student.values.row_lengths(), size_of(states.values, 1))
    return last_states(States(states.values, mask), _NAMES)


def _check_same_steps(states: States, student: States, tokens: Tokens) -> Tokens:
    """A teacher with a prefix, or with padding elsewhere, would teach the wrong steps."""
    lengths = flatten(states.values)[2]
    if states.mask is not None and not is_ragged(states.values):
        mask, bad = read_mask(states, size_of(states.values, 1), _NAMES)
        flags = tf.expand_dims(mask, -1)
        is_real, tokens = _of_tokens(_NAMES.hidden, flags, tokens.mark_invalid(bad))
        message = (
            "The teacher's `hidden` must be real at each real token. Received: a mask that marks "
            "padding at row {row}, step {step}."
        )
        bad = fail_if(tokens.real & ~is_real[:, 0], message, row=tokens.rows, step=tokens.steps)
        lengths, tokens = last_steps(mask) + 1, tokens.mark_invalid(bad)
    if is_ragged(student.values):
        return tokens
    message = (
        "The teacher's `hidden` must have the student's {steps} steps, or mask any further ones. "
        "Received: {length} in row {row}. Cut off what comes before or after."
    )
    steps = size_of(student.values, 1)
    return tokens.mark_invalid(
        tf.reduce_any(fail_if(lengths > steps, message, steps=steps, length=lengths))
    )


def read_stored(
    stored: StoredTop, divisor: ScalarLike, tokens: Tokens, student: Projection
) -> tuple[Targets, Tokens]:
    """The softmax of each token's K scores over `divisor`, without the ids that are excluded."""
    name, size = "the teacher's `indices`", student.table.vocab_size
    scores, tokens = _of_tokens("the teacher's `values`", stored.values, tokens)
    given, tokens = _of_tokens(name, stored.indices, tokens)
    if not scores.dtype.is_floating:
        raise TypeError(
            f"The teacher's `values` must be floats, and come first. Received: {scores.dtype.name}."
        )
    width = size_of(scores, 1)
    message = (
        "The teacher's `values` and `indices` must have one K. Received: {values} and {actual}."
    )
    bad = require_size(size_of(given, 1), [width], message, values=width)

    def fail_where(flags: tf.Tensor, message: str, **values: tf.Tensor) -> tf.Tensor:
        place = {"row": tokens.rows[:, None], "step": tokens.steps[:, None]}
        message += " at row {row}, step {step}."
        return tf.reduce_any(fail_if(flags & tokens.real[:, None], message, **place, **values), 1)

    with tf.control_dependencies([bad]):
        ids, not_an_id = as_whole_numbers(name, given, size)
        scores = tf.stop_gradient(tf.cast(scores, tokens.hidden.dtype))
    rule = f"The teacher's `indices` must be ids in [0, V) with V={size}, or -1. Received: {{id}}"
    bad |= fail_where(not_an_id & ~is_ignored(given, EMPTY), rule, id=given)
    used = ~not_an_id & tf.not_equal(scores, -math.inf) & tokens.real[:, None]
    ascending = tf.sort(tf.where(used, ids, EMPTY))
    is_copy = tf.equal(ascending[:, 1:], ascending[:, :-1]) & (ascending[:, 1:] >= 0)
    rule = "A token's ids in the teacher's `indices` must differ. Received: {id} twice"
    bad |= fail_where(is_copy, rule, id=ascending[:, 1:])
    if student.exclusion is not None:
        used &= ~student.exclusion.for_each_token(ids)
    rule = "The teacher must have a class that is not excluded for each real token. Received: none"
    with tf.control_dependencies([bad]):
        bad |= fail_where(~tf.reduce_any(used, 1, keepdims=True), rule)

    scores /= as_scalar("temperature", divisor, scores.dtype)
    shares = tf.where(used, tf.nn.softmax(drop(scores, ~used)), 0)
    # An unused place repeats a class of its token, so that it touches no other row.
    ids = tf.where(used, ids, tf.reduce_max(tf.where(used, ids, 0), 1, keepdims=True))
    owners = tf.range(tf.size(ids)) // tf.maximum(width, 1)
    targets = Targets(tf.reshape(ids, [-1]), owners, tf.reshape(shares, [-1]), None, 0.0, False)
    return targets, tokens.mark_invalid(bad)


def _of_tokens(name: str, given: RaggedLike, tokens: Tokens) -> tuple[tf.Tensor, Tokens]:
    """The `[N, K]` vectors at the tokens' steps."""
    values: DenseOrRagged = as_tensor(name, given, ragged=True)
    subject, one_step = name[0].upper() + name[1:], tokens.source.one_step
    if (
        values.shape.rank != (2 if one_step else 3)
        or getattr(values, "ragged_rank", 0) > 1 - one_step
    ):
        raise ValueError(
            f"{subject} must have a vector for each {'row' if one_step else 'row and step'} of the "
            f"student's. Received: shape {values.shape}."
        )
    flat, starts, lengths = flatten(values[:, None] if one_step else values)
    message = f"{subject} must have the student's {{rows}} rows. Received: {{actual}}."
    bad = require_size(size_of(starts, 0), [tokens.batch_size], message, rows=tokens.batch_size)
    with tokens.runtime.on_host(), tf.control_dependencies([bad]):
        starts, lengths = tf.gather(starts, tokens.rows), tf.gather(lengths, tokens.rows)
        is_missing = fail_if(
            tokens.real & (tokens.steps >= lengths),
            f"{subject} must reach each real token. Received: {{steps}} steps, and a token at row "
            "{row}, step {step}.",
            steps=lengths,
            row=tokens.rows,
            step=tokens.steps,
        )
        places = tf.where(tokens.real & ~is_missing, starts + tokens.steps + 1, 0)
    found = tf.gather(after_zeros(tf.stop_gradient(flat)), places)
    return found, tokens.mark_invalid(bad | is_missing)
