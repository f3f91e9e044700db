"""How a hidden state and a row of the table make a logit."""

import dataclasses
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import as_scalar, is_number, one_of, poison, refuse, type_of_sums
from sampled_seq_loss.base.private_apis import in_xla


@dataclasses.dataclass(frozen=True)
class Scoring:
    """`logit = queries(hidden) . keys(row) + offsets(bias)`, and the smoothing of the target."""

    cosine: bool
    temperature: tf.Tensor | None  # None for 1
    smoothing: float
    product_dtype: tf.DType

    def queries(self, hidden: tf.Tensor) -> tf.Tensor:
        return self.offsets(self.keys(hidden))

    def keys(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.math.l2_normalize(rows, -1) if self.cosine else rows

    def offsets(self, bias: tf.Tensor) -> tf.Tensor:
        return bias if self.temperature is None else bias / self.temperature

    def operand(self, matrix: tf.Tensor) -> tf.Tensor:
        """`matrix` in the type that `product` multiplies in."""
        return tf.cast(matrix, self.product_dtype)

    def product(self, a: tf.Tensor, b: tf.Tensor, **transposes: bool) -> tf.Tensor:
        """A matrix product whose sums and result are never in half precision."""
        dtype = type_of_sums(self.product_dtype)
        if self.product_dtype == dtype:
            return tf.matmul(a, b, **transposes)
        return tf.matmul(self.operand(a), self.operand(b), output_type=dtype, **transposes)

    def backpropagate(
        self, d_logits: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The gradients of queries `[..., M, H]` and keys `[..., S, H]`."""
        scale = None
        if self.product_dtype == tf.float16:
            # A mean over many tokens and classes gives gradients below float16's range.
            scale = tf.maximum(tf.reduce_max(tf.abs(d_logits)), 1e-30) / 2**14
            d_logits /= scale
        d_queries = self.product(d_logits, keys)
        d_keys = self.product(d_logits, queries, transpose_a=True)
        if scale is not None:
            d_queries, d_keys = d_queries * scale, d_keys * scale
        return d_queries, d_keys


def read_scoring(
    hidden_dtype: tf.DType,
    table_dtype: tf.DType,
    similarity: str,
    temperature: Any,
    label_smoothing: float = 0.0,
) -> Scoring:
    """Validates the options that shape the logits and the target."""
    one_of("similarity", similarity, ("dot", "cosine"))
    if not is_number(label_smoothing) or not 0 <= float(label_smoothing) <= 1:
        raise ValueError(
            f"`label_smoothing` must be a number from 0 to 1. Received: {label_smoothing!r}."
        )
    dtype = type_of_sums(hidden_dtype, table_dtype)
    # Only XLA multiplies half-precision matrices into a float32 result.
    halves = in_xla() and dtype == tf.float32
    return Scoring(
        cosine=similarity == "cosine",
        temperature=_read_temperature(temperature, dtype),
        smoothing=float(label_smoothing),
        product_dtype=hidden_dtype if halves else dtype,
    )


def _read_temperature(temperature: Any, dtype: tf.DType) -> tf.Tensor | None:
    message = "`temperature` must be positive and finite. Received: {value}."
    if is_number(temperature):
        if not 0 < float(temperature) < float("inf"):
            raise ValueError(message.format(value=temperature))
        return None if float(temperature) == 1 else tf.constant(float(temperature), dtype)
    value = as_scalar("temperature", temperature, dtype)
    return poison(value, refuse(~(tf.math.is_finite(value) & (value > 0)), message, value=value))


def column_sums(matrix: tf.Tensor) -> tf.Tensor:
    """`reduce_sum(matrix, 0)`. XLA fuses that; the CPU's kernel takes twice a product's time."""
    if in_xla():
        return tf.reduce_sum(matrix, 0)
    return tf.matmul(tf.ones([1, tf.shape(matrix)[0]], matrix.dtype), matrix)[0]


def drop(logits: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Takes all probability from the masked logits."""
    return tf.where(mask, tf.constant(float("-inf"), logits.dtype), logits)


def exponentiate(logits: tf.Tensor, at_least: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
    """`exp(logits - peak)` and each row's peak, which is finite even if all of it is dropped."""
    floor = logits.dtype.min if at_least is None else at_least
    peak = tf.stop_gradient(tf.maximum(tf.reduce_max(logits, -1), floor))
    return tf.exp(logits - peak[..., None]), peak
