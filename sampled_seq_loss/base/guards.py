"""Errors that depend on the data: a `tf.errors.InvalidArgumentError`.

XLA drops assertions, so each guard also returns a flag, which `nan_where` turns into NaN. A
caller that can raise an error later, on the host, collects the guards with `deferring_guards`.
"""

import contextlib
import contextvars
import functools
import math
import operator
import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import is_integer
from sampled_seq_loss.base.devices import on_device
from sampled_seq_loss.base.merging import values_of
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import widen
from sampled_seq_loss.base.types import DenseOrRagged, Flag, Gradient, Size


class DeferredGuard(NamedTuple):
    """The arguments of a `fail_if` under XLA."""

    bad: tf.Tensor
    message: str
    values: dict[str, Size]

    def fields(self) -> dict[str, tf.Tensor]:
        """The scalars that fill in the message."""
        return _at_first_fault(self.bad, self.values)


_DEFERRED: contextvars.ContextVar[tuple[tf.Graph | None, list[DeferredGuard]]] = (
    contextvars.ContextVar("deferred_guards")
)


@contextlib.contextmanager
def deferring_guards() -> Iterator[list[DeferredGuard]]:
    """Lists the guards inside that XLA drops, except those in a loop, a branch or a function."""
    guards: list[DeferredGuard] = []
    token = _DEFERRED.set((tf.compat.v1.get_default_graph(), guards))
    try:
        yield guards
    finally:
        _DEFERRED.reset(token)


def fail_if(bad: tf.Tensor, message: str, **values: Size) -> tf.Tensor:
    """Stops with `message` if any of `bad` is true. Use the returned `bad`: it runs the check.

    Each of `values` broadcasts to `bad`, and fills its `{field}` with the entry at the first
    fault. Unless given, `{row}` and `{step}` are that fault's first two indices.
    """
    if current_runtime().compiled:
        graph, guards = _DEFERRED.get((None, []))
        if graph is tf.compat.v1.get_default_graph():
            guards.append(DeferredGuard(bad, message, values))
        return bad
    if tf.executing_eagerly():
        if bad.numpy().any():
            fields = {name: x.numpy().item() for name, x in _at_first_fault(bad, values).items()}
            raise tf.errors.InvalidArgumentError(None, None, message.format(**fields))
        return bad

    def fail() -> tf.Tensor:
        fields = _at_first_fault(bad, values)
        parts = list(string.Formatter().parse(message))
        template = "".join(text + ("{}" if name else "") for text, name, _, _ in parts)
        text = tf.strings.format(template, [fields[name] for _, name, _, _ in parts if name])
        with tf.control_dependencies([tf.debugging.Assert(False, [text])]):
            return tf.identity(bad)

    return tf.cond(tf.reduce_any(bad), fail, lambda: bad)


def require_size(actual: Size, allowed: list[Size], message: str, **values: Size) -> tf.Tensor:
    """Requires `actual` to be one of `allowed`, while tracing if the sizes are known by then.

    `message` may use `{actual}` and `values`. The result is the flag of `fail_if`.
    """
    if is_integer(actual):
        if any(is_integer(size) and size == actual for size in allowed):
            return tf.constant(False)
        if all(map(is_integer, [*allowed, *values.values()])):
            raise ValueError(message.format(actual=actual, **values))
    mismatch = functools.reduce(operator.and_, (tf.not_equal(actual, size) for size in allowed))
    return fail_if(mismatch, message, actual=actual, **values)


def any_fault(*flags: Flag) -> Flag:
    """Where any of these guards' flags is set. Eagerly that is nowhere, as none has raised."""
    tensors = [flag for flag in flags if flag is not False]
    if tf.executing_eagerly() or not tensors:
        return False
    return functools.reduce(operator.or_, tensors)


def may_have_faults(values: Iterable[Gradient | DenseOrRagged | None]) -> tf.Tensor:
    """True if any number is not finite, or the sum of a tensor's is not. One quick pass."""
    sums: dict[tf.DType, list[tf.Tensor]] = {}
    for value in values:
        if value is not None:
            numbers = value.flat_values if isinstance(value, tf.RaggedTensor) else values_of(value)
            numbers = tf.convert_to_tensor(numbers)
            with on_device(numbers.device):
                if numbers.dtype == tf.float16:  # Its own sum would often overflow.
                    numbers = tf.cast(numbers, tf.float32)
                sums.setdefault(numbers.dtype, []).append(tf.reduce_sum(numbers))
    by_type = [tf.cast(tf.stack(x), tf.float64) for x in sums.values()]
    return ~tf.reduce_all(tf.math.is_finite(tf.concat([tf.zeros([1], tf.float64), *by_type], 0)))


def nan_where(values: tf.Tensor, bad: Flag) -> tf.Tensor:
    """`values` with NaN where `bad`. A product, so that the gradient is no more plausible."""
    if bad is False:
        return values
    return values * tf.where(bad, tf.constant(math.nan, values.dtype), 1)


def _at_first_fault(bad: tf.Tensor, values: dict[str, Size]) -> dict[str, tf.Tensor]:
    fields = {name: widen(tf.convert_to_tensor(value)) for name, value in values.items()}
    if bad.shape.rank == 0:
        return fields
    shape = tf.shape(bad)

    def flat(grid: tf.Tensor) -> tf.Tensor:
        """With one more entry, so that an empty tensor has a first."""
        return tf.pad(tf.reshape(tf.broadcast_to(grid, shape), [-1]), [[0, 1]])

    # Not `tf.where(bad)[0]`: folding it as a constant logs an error when nothing is bad.
    first, sizes = (
        tf.argmax(flat(tf.cast(bad, tf.int32)), output_type=tf.int32),
        tf.maximum(shape, 1),
    )
    place = first // tf.math.cumprod(sizes, exclusive=True, reverse=True) % sizes
    return dict(zip(("row", "step"), tf.unstack(place, bad.shape.rank), strict=False)) | {
        name: tf.gather(flat(value), first) if value.shape.rank else value
        for name, value in fields.items()
    }
