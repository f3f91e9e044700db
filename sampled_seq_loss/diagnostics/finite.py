"""`check_finite`, for a training step of one's own."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, refuse, size_of
from sampled_seq_loss.base.gradients import custom_gradient
from sampled_seq_loss.base.merging import is_sparse, map_values
from sampled_seq_loss.base.private_apis import in_xla, keras_mask, set_keras_mask, unwrap_variable
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.diagnostics import faults as _faults
from sampled_seq_loss.diagnostics.faults import FIELDS, Suspect, is_float, may_have_faults


@without_autograph
def check_finite(
    tensors: Any,
    name: str | None = None,
    *,
    mask: Any = None,
    lengths: Any = None,
    gradients_of: Any = None,
    optimizer: Any = None,
) -> Any:
    """Returns `tensors`, or raises an error that says where their first NaN or infinity is.

    Use the result in their place: then nothing that depends on them runs before the check, and
    the gradient that flows back into each tensor is checked too; for a variable's, use
    `gradients_of`.

    Args:
        tensors: A tensor or variable, or a nested structure of them. They may be dense, ragged or
            `tf.IndexedSlices`. None and integers pass. The keys of a dict are their names.
        name: That of a single tensor, or of the structure.
        mask: `[B, T]` or `[B]`, zero or False at padding, for the tensors with those leading axes.
            By default, each tensor's Keras mask.
        lengths: `[B]`, in place of `mask`, for the `[B, T, ...]` tensors of rank 3 or more.
        gradients_of: The variables whose gradients `tensors` are, in the same structure.
        optimizer: If it is a `LossScaleOptimizer`, gradients may overflow, since it skips the step.

    Raises:
        tf.errors.InvalidArgumentError: With the name, the place and the counts.

    >>> hidden = tf.constant([[[1.0], [float("nan")]], [[float("inf")], [2.0]]])
    >>> try:
    ...     hidden = check_finite(hidden, "hidden", lengths=[1, 2])
    ... except tf.errors.InvalidArgumentError as error:
    ...     print(error.message)
    Forward, `hidden`: 0 NaN and 1 infinite of 4 values, the first at batch row 1, time step 0.
    """
    if in_xla():
        raise NotImplementedError(
            "`check_finite` cannot raise an error under XLA. Check what the compiled function "
            "returns, or use SequenceModel(check_finite=True), which works there."
        )
    if name is not None and not isinstance(name, str):
        raise TypeError(
            "`name` must be a string; pass several tensors as one list or dict. "
            f"Received: a {type(name).__name__}."
        )
    real_of, excused = _read_padding(mask, lengths), _faults.skips_overflows(optimizer)
    given, names = tf.nest.flatten(tensors), list(_names(tensors, name or ""))
    values = [_read_leaf(*pair) for pair in zip(names, given, strict=True)]
    if gradients_of is not None:
        variables = _read_variables(gradients_of, len(values))
        suspects = [
            _faults.of_variable(f"Gradient of `{_faults.name_of(variable)}`", x, excused=excused)
            for variable, x in zip(variables, values, strict=True)
            if is_float(x)
        ]
    else:
        suspects = [
            _faults.of_variable(f"Variable `{name}`", x)
            if isinstance(x, tf.Variable)
            else _faults.of_batch(f"Forward, `{name}`", x, real_of(x))
            for name, x in zip(names, values, strict=True)
            if is_float(x)
        ]
    checked = _check(suspects)

    def passed(name: str, original: Any, value: Any) -> Any:
        if not is_float(value) or isinstance(value, tf.Variable):
            return original
        with tf.control_dependencies([checked]):
            if is_sparse(value) or gradients_of is not None:
                return _identity(value)
            result = _with_checked_gradient(name, value, real_of(value), excused)
        set_keras_mask(result, keras_mask(original))
        return result

    return tf.nest.pack_sequence_as(tensors, list(map(passed, names, given, values)))


def _check(suspects: list[Suspect]) -> tf.Tensor:
    """Refuses the first suspect with a fault. Whatever must wait for that depends on the result."""

    def look() -> tf.Tensor:
        done = tf.constant(False)
        for suspect in suspects:
            with tf.control_dependencies([done]):
                summary = suspect.summary()
            fields = dict(zip(FIELDS, tf.unstack(summary), strict=True))
            done = refuse(summary[0] + summary[1] > 0, suspect.template, **fields)
        return done

    return tf.cond(may_have_faults([x.value for x in suspects]), look, lambda: tf.constant(False))


def _with_checked_gradient(name: str, value: Any, real: Any, excused: Any) -> Any:
    @custom_gradient
    def identity(numbers: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(upstream: Any) -> Any:
            shaped = upstream
            if is_ragged(value):
                shaped = value.with_flat_values(tf.convert_to_tensor(upstream))
            suspect = _faults.of_batch(f"Gradient of `{name}`", shaped, real, excused)
            with tf.control_dependencies([_check([suspect])]):
                return _identity(upstream)

        return tf.identity(numbers), backward

    return (
        value.with_flat_values(identity(value.flat_values)) if is_ragged(value) else identity(value)
    )


def _identity(value: Any) -> Any:
    return map_values(tf.identity, [value])[0]


def _read_padding(mask: Any, lengths: Any) -> Callable[[Any], Any]:
    """The function from a tensor to the flags of its real places, or None."""
    if mask is not None and lengths is not None:
        raise ValueError("Pass either `mask` or `lengths`. Received: both.")
    if lengths is not None and (lengths := as_tensor("lengths", lengths)).shape.rank != 1:
        raise ValueError(f"`lengths` must be [B]. Received: shape {lengths.shape}.")
    if mask is not None and (mask := as_tensor("mask", mask)).shape.rank not in (1, 2):
        raise ValueError(f"`mask` must be [B, T] or [B]. Received: shape {mask.shape}.")

    def real_of(value: Any) -> Any:
        if lengths is not None and isinstance(value, tf.Tensor) and value.shape.rank > 2:
            return tf.sequence_mask(tf.cast(lengths, tf.int32), size_of(value, 1))
        flags = keras_mask(value) if mask is None else mask
        return None if flags is None else tf.cast(flags, tf.bool)

    return real_of


def _read_leaf(name: str, value: Any) -> Any:
    value = unwrap_variable(value)
    if value is None or is_sparse(value) or isinstance(value, tf.Variable):
        return value
    if getattr(value, "dtype", None) == tf.string:
        return value
    return as_tensor(name, value, ragged=True)


def _read_variables(gradients_of: Any, count: int) -> list[Any]:
    variables = tf.nest.flatten(gradients_of)
    if len(variables) != count or not all(map(_is_variable, variables)):
        kinds = sorted({type(variable).__name__ for variable in variables})
        raise ValueError(
            f"`gradients_of` must have a variable for each of the {count} gradients. "
            f"Received: {len(variables)} of the types {kinds}."
        )
    return variables


def _is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable | keras.Variable)


def _names(structure: Any, prefix: str) -> Iterator[str]:
    """A name for each leaf, in the order of `tf.nest.flatten`."""
    if not tf.nest.is_nested(structure):
        yield prefix or (_faults.name_of(structure) if _is_variable(structure) else "tensor")
    elif isinstance(structure, Mapping) or hasattr(structure, "_fields"):
        named = isinstance(structure, Mapping)
        for key in sorted(structure) if named else structure._fields:
            item = structure[key] if named else getattr(structure, key)
            yield from _names(item, f"{prefix}/{key}" if prefix else str(key))
    else:
        for i, item in enumerate(structure):
            yield from _names(item, "" if _is_variable(item) else f"{prefix or 'tensors'}[{i}]")
