"""`check_finite`, for a training step of one's own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import cast

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.gradients import WithBackward, custom_gradient
from sampled_seq_loss.base.guards import fail_if, may_have_faults
from sampled_seq_loss.base.merging import is_sparse, map_values
from sampled_seq_loss.base.private_apis import keras_mask, set_keras_mask, unwrap_variable
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    Flag,
    Gradient,
    Nested,
    Structure,
    TensorLike,
    Variable,
)
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.diagnostics import faults
from sampled_seq_loss.diagnostics.faults import (
    FIELDS,
    Checkable,
    CheckedTensor,
    is_float,
)

# From a tensor to the flags of its real places, or None.
_RealOf = Callable[[Checkable], tf.Tensor | None]


@without_autograph
def check_finite(
    tensors: Structure,
    name: str | None = None,
    *,
    mask: TensorLike | None = None,
    lengths: TensorLike | None = None,
    gradients_of: Nested = None,
    optimizer: keras.optimizers.Optimizer | None = None,
) -> Structure:
    """Returns `tensors`, or raises an error that says where their first NaN or infinity is.

    Use the result in their place: then nothing that depends on them runs before the check, and
    the gradient that flows back into each tensor is checked too; for a variable's, use
    `gradients_of`. In a `tf.function`, a Keras optimiser may still count the step that failed.

    It does not run under XLA, which drops every op that could raise its error. There, check what
    the compiled function returns, or use `SequenceModel(check_finite=True)`.

    Args:
        tensors: A tensor or variable, or a nested structure of them. They may be dense, ragged or
            `tf.IndexedSlices`. None and integers pass. The sorted keys of a dict are their names.
        name: That of a single tensor, or of the structure.
        mask: `[B, T]` or `[B]`, zero or False at padding, for the tensors with those leading axes.
            By default, each tensor's Keras mask.
        lengths: `[B]`, in place of `mask`, for the `[B, T, ...]` tensors of rank 3 or more.
        gradients_of: The variables whose gradients `tensors` are, in the same structure.
        optimizer: If it is a `LossScaleOptimizer`, gradients may overflow, since it skips the step.

    Returns:
        The same structure, with the same values.

    Raises:
        tf.errors.InvalidArgumentError: With the name, the place and the counts.

    Examples:
        >>> hidden = tf.constant([[[1.0], [float("nan")]], [[float("inf")], [2.0]]])
        >>> try:
        ...     hidden = check_finite(hidden, "hidden", lengths=[1, 2])
        ... except tf.errors.InvalidArgumentError as error:
        ...     print(error.message)
        Forward, `hidden`: 0 NaN and 1 infinite of 4 values, the first at batch row 1, time step 0.
    """
    if current_runtime().compiled:
        raise NotImplementedError(
            "`check_finite` cannot raise an error under XLA. Check what the compiled function "
            "returns, or use SequenceModel(check_finite=True), which works there."
        )
    if name is not None and not isinstance(name, str):
        raise TypeError(
            "`name` must be a string; pass several tensors as one list or dict. "
            f"Received: a {type(name).__name__}."
        )
    real_of, may_overflow = _read_padding(mask, lengths), faults.skips_overflows(optimizer)
    given, names = tf.nest.flatten(tensors), list(_names(tensors, name or ""))
    values = [_read_leaf(*pair) for pair in zip(names, given, strict=True)]
    if gradients_of is None:
        checked = _check(_as_results(names, values, real_of))
    else:
        checked = _check(_as_gradients(gradients_of, values, may_overflow))

    def passed(name: str, original: object, value: Checkable) -> object:
        if not is_float(value) or isinstance(value, tf.Variable):
            return original
        with tf.control_dependencies([checked]):
            if is_sparse(value) or gradients_of is not None:
                return _identity(value)
            result = _with_checked_gradient(name, value, real_of(value), may_overflow)
        set_keras_mask(result, keras_mask(original))
        return result

    return tf.nest.pack_sequence_as(tensors, list(map(passed, names, given, values)))


def _as_results(names: list[str], values: list[Checkable], real_of: _RealOf) -> list[CheckedTensor]:
    return [
        faults.of_variable(f"Variable `{name}`", x)
        if isinstance(x, tf.Variable)
        else faults.of_batch(f"Forward, `{name}`", x, real_of(x))
        for name, x in zip(names, values, strict=True)
        if is_float(x)
    ]


def _as_gradients(
    variables: Nested, gradients: list[Checkable], may_overflow: Flag
) -> list[CheckedTensor]:
    return [
        faults.of_variable(
            f"Gradient of `{faults.name_of(variable)}`", x, may_overflow=may_overflow
        )
        for variable, x in zip(_read_variables(variables, len(gradients)), gradients, strict=True)
        if is_float(x)
    ]


def _check(tensors: list[CheckedTensor]) -> tf.Tensor:
    """Fails for the first tensor with a fault. What must wait for that depends on the result."""

    def look() -> tf.Tensor:
        done = tf.constant(False)
        for tensor in tensors:
            with tf.control_dependencies([done]):
                summary = tensor.summary()
            fields = dict(zip(FIELDS, tf.unstack(summary), strict=True))
            done = fail_if(summary[0] + summary[1] > 0, tensor.template, **fields)
        return done

    return tf.cond(may_have_faults([x.value for x in tensors]), look, lambda: tf.constant(False))


def _with_checked_gradient(
    name: str, value: DenseOrRagged, real: tf.Tensor | None, may_overflow: Flag
) -> DenseOrRagged:
    @custom_gradient
    def identity(numbers: tf.Tensor) -> WithBackward:
        def backward(upstream: Gradient) -> Gradient:
            shaped = upstream
            if is_ragged(value):
                shaped = value.with_flat_values(tf.convert_to_tensor(upstream))
            tensor = faults.of_batch(f"Gradient of `{name}`", shaped, real, may_overflow)
            with tf.control_dependencies([_check([tensor])]):
                return _identity(upstream)

        return tf.identity(numbers), backward

    return (
        value.with_flat_values(identity(value.flat_values)) if is_ragged(value) else identity(value)
    )


def _identity(value: Gradient) -> Gradient:
    return map_values(tf.identity, [value])[0]


def _read_padding(mask: TensorLike | None, lengths: TensorLike | None) -> _RealOf:
    if mask is not None and lengths is not None:
        raise ValueError("Pass either `mask` or `lengths`. Received: both.")
    ends = None if lengths is None else as_tensor("lengths", lengths)
    if ends is not None and ends.shape.rank != 1:
        raise ValueError(f"`lengths` must be [B]. Received: shape {ends.shape}.")
    marks = None if mask is None else as_tensor("mask", mask)
    if marks is not None and marks.shape.rank not in (1, 2):
        raise ValueError(f"`mask` must be [B, T] or [B]. Received: shape {marks.shape}.")

    def real_of(value: Checkable) -> tf.Tensor | None:
        if ends is not None and isinstance(value, tf.Tensor) and value.shape.rank > 2:
            return tf.sequence_mask(tf.cast(ends, tf.int32), size_of(value, 1))
        flags = keras_mask(value) if marks is None else marks
        return None if flags is None else tf.cast(flags, tf.bool)

    return real_of


def _read_leaf(name: str, given: object) -> Checkable:
    value = unwrap_variable(given)
    if value is None or is_sparse(value) or isinstance(value, tf.Variable):
        return value
    if getattr(value, "dtype", None) == tf.string:
        return value
    return as_tensor(f"`{name}`", value, ragged=True)


def _read_variables(gradients_of: Nested, count: int) -> list[Variable]:
    variables = tf.nest.flatten(gradients_of)
    if len(variables) != count or not all(map(_is_variable, variables)):
        kinds = sorted({type(variable).__name__ for variable in variables})
        raise ValueError(
            f"`gradients_of` must have a variable for each of the {count} gradients. "
            f"Received: {len(variables)} of the types {kinds}."
        )
    return variables


def _is_variable(value: object) -> bool:
    return isinstance(value, tf.Variable | keras.Variable)


def _names(structure: object, prefix: str) -> Iterator[str]:
    """A name for each leaf, in the order of `tf.nest.flatten`."""
    if not tf.nest.is_nested(structure):
        yield prefix or (faults.name_of(structure) if _is_variable(structure) else "tensor")
    elif isinstance(structure, Mapping):
        for key in sorted(structure):
            yield from _names(structure[key], f"{prefix}/{key}" if prefix else str(key))
    elif hasattr(structure, "_fields"):
        for key in structure._fields:
            yield from _names(getattr(structure, key), f"{prefix}/{key}" if prefix else key)
    else:
        for i, item in enumerate(cast(Iterable[object], structure)):
            yield from _names(item, "" if _is_variable(item) else f"{prefix or 'tensors'}[{i}]")
