"""Errors that depend on the data: a `tf.errors.InvalidArgumentError`.

XLA drops assertions, so each guard also returns a flag, which `nan_where` turns into NaN.
"""

import math
import string

import tensorflow as tf

from sampled_seq_loss.base.checks import is_integer
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import widen
from sampled_seq_loss.base.types import Flag, Size


def fail_if(bad: tf.Tensor, message: str, **values: Size) -> tf.Tensor:
    """Stops with `message` if any of `bad` is true. Use the returned `bad`: it runs the check.

    Each of `values` broadcasts to `bad`, and fills its `{field}` with the entry at the first
    fault. Unless given, `{row}` and `{step}` are that fault's first two indices.
    """
    if current_runtime().compiled:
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
    mismatch = tf.reduce_all(tf.not_equal(actual, tf.stack(allowed)))
    return fail_if(mismatch, message, actual=actual, **values)


def nan_where(values: tf.Tensor, bad: Flag) -> tf.Tensor:
    """`values` with NaN where `bad`. A product, so that the gradient is no more plausible."""
    return values * tf.where(bad, tf.constant(math.nan, values.dtype), 1)


def _at_first_fault(bad: tf.Tensor, values: dict[str, Size]) -> dict[str, tf.Tensor]:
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
