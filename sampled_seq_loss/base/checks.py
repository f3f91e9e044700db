"""Errors for bad input.

What is known while tracing raises `ValueError` or `TypeError`. What depends on the data raises
`tf.errors.InvalidArgumentError`. XLA drops assertions, so each run-time check also returns a
flag, which `poison` turns into NaN.
"""

import contextlib
import contextvars
import math
import numbers
import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import in_xla, unwrap_variable

FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
# Every whole number up to these is exact in the type.
_LARGEST_EXACT = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24}

_REWORDINGS: contextvars.ContextVar[tuple[Mapping[str, str], ...]] = contextvars.ContextVar(
    "rewordings", default=()
)


@contextlib.contextmanager
def reworded(phrases: Mapping[str, str]) -> Iterator[None]:
    """Replaces phrases in the errors from inside, for a caller whose arguments have other names."""
    token = _REWORDINGS.set((phrases, *_REWORDINGS.get()))
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = tuple(_reword(x, phrases) if isinstance(x, str) else x for x in error.args)
        raise
    finally:
        _REWORDINGS.reset(token)


def _reword(message: str, phrases: Mapping[str, str]) -> str:
    return re.sub("|".join(map(re.escape, phrases)), lambda match: phrases[match[0]], message)


def one_of(name: str, value: Any, options: Collection[str]) -> None:
    """Requires `value` to be one of the strings in `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}. Received: {value!r}.")


def require_positive_int(name: str, value: Any) -> None:
    """Requires `value` to be an int of 1 or more."""
    if not is_integer(value) or value < 1:
        raise ValueError(f"`{name}` must be an int, 1 or more. Received: {value!r}.")


def require_bool(name: str, value: Any) -> None:
    """Requires `value` to be True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False. Received: {value!r}.")


def require_number(name: str, value: Any, rule: str, holds: Callable[[Any], bool]) -> None:
    """Requires `value` to be a finite number for which `holds` is true, as `rule` words it."""
    if not (is_number(value) and math.isfinite(value) and holds(value)):
        raise ValueError(f"`{name}` must be a finite number {rule}. Received: {value!r}.")


def is_integer(value: Any) -> bool:
    """Whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    """Whether `value` is a Python or NumPy real number, and not a bool."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_tensor(
    name: str, value: Any, dtype_hint: tf.DType | None = None, ragged: bool = False
) -> Any:
    """A tensor of numbers or bools whose rank is known. With `ragged`, it may be that."""
    if not isinstance(value, tf.RaggedTensor):
        try:
            value = tf.convert_to_tensor(unwrap_variable(value), dtype_hint=dtype_hint)
        except (TypeError, ValueError) as error:
            unequal = ragged and isinstance(value, list)
            hint = " Rows of unequal length need tf.ragged.constant." if unequal else ""
            raise TypeError(
                f"`{name}` must be a tensor or convert to one. Received: "
                f"{type(value).__name__}.{hint}"
            ) from error
    elif not ragged:
        raise TypeError(f"`{name}` must be dense. Received: a ragged tensor {value.shape}.")
    if not (value.dtype.is_integer or value.dtype.is_bool or value.dtype in FLOAT_TYPES):
        raise TypeError(f"`{name}` must hold real numbers. Received: {value.dtype.name}.")
    if value.shape.rank is None:
        raise ValueError(
            f"`{name}` must have a known rank; its sizes may be None. Received: unknown shape. "
            "Set it with tf.ensure_shape."
        )
    return value


def as_scalar(name: str, value: Any, dtype: tf.DType) -> tf.Tensor:
    """A number or scalar tensor as `dtype`."""
    scalar = as_tensor(name, value, dtype_hint=None if isinstance(value, bool) else dtype)
    if scalar.shape.rank != 0 or scalar.dtype.is_bool:
        raise ValueError(
            f"`{name}` must be a scalar number. Received: {scalar.dtype.name} {scalar.shape}."
        )
    return tf.cast(scalar, dtype)


def as_whole_numbers(name: str, values: tf.Tensor, stop: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """`values` as int32 with zero for each that is not in `range(stop)`, and where those are.

    `stop` is an int, or a tensor that is taken to be at most 2**24.
    """
    if values.dtype.is_bool:
        raise TypeError(f"`{name}` must hold whole numbers. Received: bool.")
    exact = _LARGEST_EXACT.get(values.dtype)
    needed = stop - 1 if is_integer(stop) else _LARGEST_EXACT[tf.float32]
    if exact is not None and exact < needed and values.shape.num_elements() != 0:
        wanted = f"every id below V={stop}" if is_integer(stop) else "large whole numbers"
        raise TypeError(
            f"`{name}` must have a type that holds {wanted}. Received: {values.dtype.name}, "
            f"which is exact up to {exact}. Use int32."
        )
    wide = widen(values)
    valid = (wide >= 0) & (wide < tf.cast(stop, wide.dtype))
    if wide.dtype.is_floating:
        valid &= tf.equal(wide, tf.floor(wide))
    return tf.cast(tf.where(valid, wide, tf.zeros_like(wide)), tf.int32), ~valid


def type_of_sums(*dtypes: tf.DType | None) -> tf.DType:
    """float64 if an input has that type, and otherwise float32."""
    return tf.float64 if tf.float64 in dtypes else tf.float32


def widen(values: tf.Tensor) -> tf.Tensor:
    """`values` in a type that compares exactly with any id."""
    return tf.cast(values, tf.float64 if values.dtype.is_floating else tf.int64)


def size_of(tensor: tf.Tensor, axis: int) -> Any:
    """The size of an axis: an int if it is known while tracing, else a tensor."""
    size = tensor.shape.as_list()[axis]
    return tf.shape(tensor)[axis] if size is None else size


def require_size(actual: Any, allowed: list[Any], message: str, **values: Any) -> tf.Tensor:
    """Requires `actual` to be one of `allowed`. `message` may use `{actual}` and `values`."""
    if is_integer(actual):
        if any(is_integer(size) and size == actual for size in allowed):
            return tf.constant(False)
        if all(map(is_integer, [*allowed, *values.values()])):
            raise ValueError(message.format(actual=actual, **values))
    mismatch = tf.reduce_all(tf.not_equal(actual, tf.stack(allowed)))
    return refuse(mismatch, message, actual=actual, **values)


def refuse(bad: tf.Tensor, message: str, **values: Any) -> tf.Tensor:
    """Stops with `message` if any of `bad` is true. Use the returned `bad`: it runs the check.

    Each of `values` broadcasts to `bad`, and fills its `{field}` with the entry at the first
    fault. Unless given, `{row}` and `{step}` are that fault's first two indices.
    """
    if in_xla():
        return bad
    for phrases in _REWORDINGS.get():
        message = _reword(message, phrases)

    def first_fault() -> dict[str, tf.Tensor]:
        fields = {name: widen(tf.convert_to_tensor(value)) for name, value in values.items()}
        if bad.shape.rank == 0:
            return fields
        # Not `tf.where(bad)[0]`: folding it as a constant logs an error when nothing is bad.
        first = tf.argmax(tf.cast(tf.reshape(bad, [-1]), tf.int32), output_type=tf.int32)
        shape = tf.shape(bad)
        place = tf.unravel_index(first, shape)
        return dict(zip(("row", "step"), tf.unstack(place, bad.shape.rank), strict=False)) | {
            name: tf.gather_nd(tf.broadcast_to(value, shape), place) if value.shape.rank else value
            for name, value in fields.items()
        }

    if tf.executing_eagerly():
        if bad.numpy().any():
            fields = {name: value.numpy().item() for name, value in first_fault().items()}
            raise tf.errors.InvalidArgumentError(None, None, message.format(**fields))
        return bad

    def fail() -> tf.Tensor:
        fields = first_fault()
        parts = list(string.Formatter().parse(message))
        template = "".join(text + ("{}" if name else "") for text, name, _, _ in parts)
        text = tf.strings.format(template, [fields[name] for _, name, _, _ in parts if name])
        with tf.control_dependencies([tf.debugging.Assert(False, [text])]):
            return tf.identity(bad)

    return tf.cond(tf.reduce_any(bad), fail, lambda: bad)


def poison(values: tf.Tensor, bad: tf.Tensor) -> tf.Tensor:
    """`values` with NaN where `bad`. A product, so that the gradient is no more plausible."""
    return values * tf.where(bad, tf.constant(float("nan"), values.dtype), 1)
