"""`SequenceModel(check_finite=True)`: skips a step with a fault, and reports it afterwards."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import keras_mask, layers_of
from sampled_seq_loss.base.replicas import sum_over_replicas
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Flag, Gradient, Nested
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.diagnostics import faults
from sampled_seq_loss.diagnostics.faults import (
    FIELDS,
    CheckedTensor,
    is_float,
    may_have_faults,
    name_of,
)
from sampled_seq_loss.models.findings import Findings, StepFunction
from sampled_seq_loss.models.recording import Recording

_LINES = 3
# The first faults, then the first tensor with bad padding. A row has that tensor's number,
# counted from 1, and its fields.
_SHAPE = (_LINES + 1, 1 + len(FIELDS))
_ELSEWHERE = -1  # As the first number: the fault is on another replica.


@dataclasses.dataclass(frozen=True)
class Step:
    """What a training step has computed before its update."""

    inputs: Nested
    recording: Recording
    losses: tf.Tensor  # [N]
    tokens: Tokens
    added: list[tf.Tensor]
    gradients: list[Gradient | None]  # Of the trainable variables.
    output_gradients: list[Gradient | None]  # Of the recorded outputs.


class StepCheck:
    """One model's findings, on each replica."""

    def __init__(self) -> None:
        self._findings, self._wordings = Findings(_SHAPE, tf.int64), list[tuple[str, str]]()

    @without_autograph
    def inspect(self, model: keras.Model, step: Step, has_bad_input: Flag) -> tf.Tensor:
        """Whether any replica has a fault. Only if this one may have, it looks at every tensor."""
        may_overflow = faults.skips_overflows(model.optimizer)
        forward = may_have_faults([step.losses, step.tokens.weights, *step.added])
        backward = may_have_faults([x for x in step.gradients if x is not None])
        in_doubt = forward | (backward & tf.logical_not(may_overflow))
        findings = tf.cond(
            in_doubt & tf.logical_not(has_bad_input),  # That has its own error.
            lambda: self._summarise(_tensors_of(model, step, may_overflow)),
            lambda: tf.zeros(_SHAPE, tf.int64),
        )
        found = findings[0, 0] > 0
        stops = sum_over_replicas(tf.cast(found, tf.float32)) > 0
        self._findings.keep(tf.where(stops & ~found, tf.constant(_ELSEWHERE, tf.int64), findings))
        return stops

    def _summarise(self, tensors: list[CheckedTensor]) -> tf.Tensor:
        # Each trace has its own tensors, and the numbers of earlier ones must stay valid.
        numbers = np.arange(len(tensors))[:, None] + len(self._wordings) + 1
        self._wordings += [(tensor.title, tensor.template) for tensor in tensors]
        summaries = tf.stack([tensor.summary() for tensor in tensors])
        rows = tf.pad(tf.concat([tf.constant(numbers, tf.int64), summaries], 1), [[0, 1], [0, 0]])

        def first(flags: tf.Tensor, count: int) -> tf.Tensor:
            """The places of the first flags, or where they run out, of the row of zeros."""
            so_far = tf.cumsum(tf.cast(flags, tf.int32))
            return tf.reduce_sum(tf.cast(so_far <= tf.range(count)[:, None], tf.int32), 1)

        nans, infs, *_, padded = tf.unstack(summaries, axis=1)
        return tf.gather(rows, tf.concat([first(nans + infs > 0, _LINES), first(padded > 0, 1)], 0))

    def raising(self, function: StepFunction, strategy: tf.distribute.Strategy) -> StepFunction:
        """Wraps a Keras step function, to raise what it has found."""
        return self._findings.reading(function, strategy, self._raise)

    def _raise(self, findings: list[np.ndarray]) -> None:
        raise tf.errors.InvalidArgumentError(None, None, self._describe(findings))

    def _describe(self, findings: list[np.ndarray]) -> str:
        opening = "A training step met NaN or infinity, and its update was skipped."
        replica = next((i for i, rows in enumerate(findings) if rows[0, 0] > 0), None)
        if replica is None:
            return f"{opening} Another worker says where."
        where = f" On replica {replica}, the first:" if len(findings) > 1 else " The first:"
        *first_faults, (number, *_, padded) = findings[replica].tolist()
        lines = [
            self._wordings[number - 1][1].format(**dict(zip(FIELDS, fields, strict=True)))
            for number, *fields in first_faults
            if number
        ]
        if number:
            lines.append(
                f"{self._wordings[number - 1][0]}: {padded} more at padding, which can reach a "
                "gradient as 0 * NaN."
            )
        return "\n  ".join([opening + where, *lines])


def _tensors_of(model: keras.Model, step: Step, may_overflow: Flag) -> list[CheckedTensor]:
    """In the order of the computation, so that a cause comes before its effects."""
    tokens, layers = step.tokens, layers_of(model)
    tables = [x.embeddings for x in layers if isinstance(x, keras.layers.Embedding) and x.built]
    own = [model.head.embeddings] if model.head.tower is None else []
    by_class = set(map(id, [*tables, *own, model.head.bias]))
    real = tf.not_equal(tokens.weights, 0)
    real = real[:, 0] if tokens.source.one_step else real

    def real_of(x: tf.Tensor) -> tf.Tensor:
        return real if keras_mask(x) is None else tf.cast(keras_mask(x), tf.bool)

    tensors = [
        faults.of_variable(f"Variable `{name_of(x)}`", value, id(x) in by_class)
        for x in model.weights
        if is_float(value := step.recording.value_before(x))
    ]
    tensors += [
        faults.of_batch(f"Input {number}", x, real_of(x))
        for number, x in enumerate(tf.nest.flatten(step.inputs))
        if is_float(x) and not isinstance(x, tf.SparseTensor)
    ]
    outputs = list(zip(step.recording.names, step.recording.outputs, strict=True))
    tensors += [faults.of_batch(f"Forward, the output of `{n}`", x, real_of(x)) for n, x in outputs]
    losses = tokens.unpack(step.losses)
    losses = losses[:, 0] if tokens.source.one_step else losses[..., None]
    tensors.append(faults.of_batch("Forward, the loss", losses))
    tensors += [faults.of_batch("Forward, a regulariser or added loss", x) for x in step.added]
    tensors += [
        faults.of_batch(f"Gradient of the output of `{name}`", gradient, real_of(x), may_overflow)
        for (name, x), gradient in zip(outputs[::-1], step.output_gradients[::-1], strict=True)
        if gradient is not None
    ]
    return tensors + [
        faults.of_variable(f"Gradient of `{name_of(x)}`", gradient, id(x) in by_class, may_overflow)
        for x, gradient in zip(model.trainable_weights[::-1], step.gradients[::-1], strict=True)
        if gradient is not None
    ]
