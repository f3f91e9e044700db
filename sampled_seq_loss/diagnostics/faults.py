"""Finding the non-finite values of a named tensor, and saying where they are."""

import dataclasses
from typing import TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.merging import is_sparse, values_of
from sampled_seq_loss.base.tensors import FLOAT_TYPES, size_of
from sampled_seq_loss.base.types import DenseOrRagged, Flag, Variable
from sampled_seq_loss.batch.sequences import is_ragged, to_grid

Checkable: TypeAlias = DenseOrRagged | tf.IndexedSlices | tf.Variable

# What `CheckedTensor.summary` holds.
FIELDS = ("nans", "infs", "size", "row", "step", "padded")
# Below this loss scale, an overflow is not the scale's doing.
_LEAST_SCALE = 2.0**-10


@dataclasses.dataclass(frozen=True)
class CheckedTensor:
    """A tensor, a variable or a sparse gradient that should be finite."""

    title: str
    value: Checkable
    axes: tuple[str, ...]  # The names of up to two leading axes.
    real: tf.Tensor | None = None  # Flags on leading axes, which count only if their shape fits.
    may_overflow: Flag = False  # If so, nothing counts as a fault.

    @property
    def template(self) -> str:
        """A line of the report, with the `FIELDS` to fill in."""
        place = ", ".join(f"{a} {{{b}}}" for a, b in zip(self.axes, FIELDS[3:5], strict=False))
        line = f"{self._plain_title}: {{nans}} NaN and {{infs}} infinite of {{size}} values"
        return f"{line}, the first at {place}." if place else f"{line}."

    @property
    def padding_template(self) -> str:
        """A line about the padding, with the same fields."""
        return (
            f"{self._plain_title}: {{padded}} more at padding, "
            "which can reach a gradient as 0 * NaN."
        )

    @property
    def _plain_title(self) -> str:
        return self.title.replace("{", "(").replace("}", ")")

    def summary(self) -> tf.Tensor:
        """The `FIELDS`, as int64."""
        values = tf.convert_to_tensor(values_of(self.value))
        rest = list(range(len(self.axes), values.shape.rank))
        values = tf.where(self.may_overflow, tf.zeros_like(values), values)
        real = _fit(self.real, values)
        # For each place on the named axes.
        nans, infs = (
            tf.math.count_nonzero(test(values) & real, rest)
            for test in (tf.math.is_nan, tf.math.is_inf)
        )
        # One more entry, so that an empty tensor has a first.
        first = tf.argmax(tf.pad(tf.sign(tf.reshape(nans + infs, [-1])), [[0, 1]]))
        steps = tf.maximum(tf.shape(values, tf.int64)[1], 1) if len(self.axes) == 2 else 1
        row = first // steps
        if is_sparse(self.value):
            row = tf.gather(tf.pad(tf.cast(self.value.indices, tf.int64), [[0, 1]]), row)
        counts = tf.reduce_sum(nans), tf.reduce_sum(infs), tf.size(values, tf.int64)
        padded = tf.math.count_nonzero(~tf.math.is_finite(values) & ~real)
        return tf.stack([*counts, row, first % steps, padded])


def of_batch(
    title: str, value: Checkable, real: tf.Tensor | None = None, may_overflow: Flag = False
) -> CheckedTensor:
    """For `[B, T, ...]`, `[B, ...]` or a scalar; dense, ragged or a sparse gradient."""
    if is_sparse(value):
        return CheckedTensor(title, value, ("row",), None, may_overflow)
    has_time = is_ragged(value) or value.shape.rank > 2
    if is_ragged(value):
        value = to_grid(value)[0] if value.ragged_rank == 1 else value.to_tensor()
    axes = "batch row", "time step" if has_time else "time step or column"
    return CheckedTensor(title, value, axes[: value.shape.rank], real, may_overflow)


def of_variable(
    title: str, value: Checkable, is_table: bool = False, may_overflow: Flag = False
) -> CheckedTensor:
    """For a variable or its gradient. A sparse gradient is that of a table."""
    axes = ("vocabulary row",) if is_table or is_sparse(value) else ("row", "column")
    return CheckedTensor(title, value, axes[: values_of(value).shape.rank], None, may_overflow)


def name_of(variable: Variable) -> str:
    return variable.path if isinstance(variable, keras.Variable) else variable.name.split(":")[0]


def is_float(value: object) -> bool:
    return getattr(value, "dtype", None) in FLOAT_TYPES


def skips_overflows(optimizer: keras.optimizers.Optimizer | None) -> Flag:
    """Whether a gradient that is not finite is one that loss scaling expects."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return False
    return optimizer.scale_loss(tf.constant(1.0)) >= _LEAST_SCALE


def _fit(real: tf.Tensor | None, values: tf.Tensor) -> tf.Tensor:
    """`real` in a shape that broadcasts to `values`; all true unless it has their leading axes."""
    if real is None or real.shape.rank > values.shape.rank:
        return tf.constant(True)
    sizes = tf.stack([size_of(values, axis) for axis in range(real.shape.rank)])
    kept = tf.minimum(tf.shape(real), sizes)
    zeros = tf.zeros_like(kept)
    flags = tf.pad(tf.slice(real, zeros, kept), tf.stack([zeros, sizes - kept], 1))
    flags |= tf.reduce_any(tf.not_equal(tf.shape(real), sizes))
    return flags[(..., *[None] * (values.shape.rank - real.shape.rank))]
