"""Errors for what is known while tracing: a `ValueError` or a `TypeError`.

Each names the argument, the rule and the value. `guards` checks what depends on the data.
"""

import math
import numbers
from collections.abc import Callable, Collection
from typing import TypeGuard

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.names import quoted
from sampled_seq_loss.base.private_apis import unwrap_variable
from sampled_seq_loss.base.tensors import FLOAT_TYPES, widen
from sampled_seq_loss.base.types import DenseOrRagged, Size

# Every whole number up to these is exact in the type.
_LARGEST_EXACT = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24}


def one_of(name: str, value: object, options: Collection[str]) -> None:
    """Requires `value` to be one of the strings in `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}. Received: {value!r}.")


def require_positive_int(name: str, value: object) -> None:
    """Requires `value` to be an int of 1 or more."""
    if not is_integer(value) or value < 1:
        raise ValueError(f"`{name}` must be an int, 1 or more. Received: {value!r}.")


def require_int(name: str, value: object, least: int, most: int) -> int:
    """`value` as a Python int, which must be from `least` to `most`."""
    if not is_integer(value) or not least <= value <= most:
        raise ValueError(f"`{name}` must be an int from {least} to {most}. Received: {value!r}.")
    return int(value)


def require_bool(name: str, value: object) -> None:
    """Requires `value` to be True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False. Received: {value!r}.")


def require_number(name: str, value: object, rule: str, holds: Callable[[float], bool]) -> None:
    """Requires `value` to be a finite number for which `holds` is true, as `rule` words it."""
    if not (is_number(value) and math.isfinite(value) and holds(value)):
        raise ValueError(f"`{name}` must be a finite number {rule}. Received: {value!r}.")


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a Python or NumPy real number, and not a bool."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_tensor(
    name: str, value: object, dtype_hint: tf.DType | None = None, ragged: bool = False
) -> DenseOrRagged:
    """A tensor of numbers or bools whose rank is known. With `ragged`, it may be that."""
    name = quoted(name)
    if isinstance(value, tf.RaggedTensor):
        if not ragged:
            raise TypeError(f"{name} must be dense. Received: a ragged tensor {value.shape}.")
        tensor = value
    else:
        try:
            tensor = tf.convert_to_tensor(unwrap_variable(value), dtype_hint=dtype_hint)
        except (TypeError, ValueError) as error:
            unequal = ragged and isinstance(value, list)
            hint = " Rows of unequal length need tf.ragged.constant." if unequal else ""
            raise TypeError(
                f"{name} must be a tensor or convert to one. Received: "
                f"{type(value).__name__}.{hint}"
            ) from error
    if not (tensor.dtype.is_integer or tensor.dtype.is_bool or tensor.dtype in FLOAT_TYPES):
        raise TypeError(f"{name} must hold real numbers. Received: {tensor.dtype.name}.")
    if tensor.shape.rank is None:
        raise ValueError(
            f"{name} must have a known rank; its sizes may be None. Received: unknown shape. "
            "Set it with tf.ensure_shape."
        )
    return tensor


def as_scalar(name: str, value: object, dtype: tf.DType) -> tf.Tensor:
    """A number or scalar tensor as `dtype`."""
    scalar = as_tensor(name, value, dtype_hint=None if isinstance(value, bool) else dtype)
    if scalar.shape.rank != 0 or scalar.dtype.is_bool:
        raise ValueError(
            f"`{name}` must be a scalar number. Received: {scalar.dtype.name} {scalar.shape}."
        )
    return tf.cast(scalar, dtype)


def as_whole_numbers(
    name: str, values: tf.Tensor, stop: Size, stop_name: str = "V"
) -> tuple[tf.Tensor, tf.Tensor]:
    """`values` as int32 with zero for each that is not in `range(stop)`, and where those are.

    A `stop` that is a tensor is taken to be at most 2**24.
    """
    if values.dtype.is_bool:
        raise TypeError(f"{quoted(name)} must hold whole numbers. Received: bool.")
    exact = _LARGEST_EXACT.get(values.dtype)
    needed = stop - 1 if is_integer(stop) else _LARGEST_EXACT[tf.float32]
    if exact is not None and exact < needed and values.shape.num_elements() != 0:
        wanted = f"every id below {stop_name}={stop}" if is_integer(stop) else "large whole numbers"
        raise TypeError(
            f"{quoted(name)} must have a type that holds {wanted}. Received: {values.dtype.name}, "
            f"which is exact up to {exact}. Use int32."
        )
    wide = widen(values)
    valid = (wide >= 0) & (wide < tf.cast(stop, wide.dtype))
    if wide.dtype.is_floating:
        valid &= tf.equal(wide, tf.floor(wide))
    return tf.cast(tf.where(valid, wide, tf.zeros_like(wide)), tf.int32), ~valid
