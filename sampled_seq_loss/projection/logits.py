"""How a hidden state and a row of the table make a logit.

Every loss, search and layer gets its logits from `Scorer.logits`, so a new transform of them is
written once, there.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias, get_args

import tensorflow as tf

from sampled_seq_loss.base.checks import as_scalar, is_number, one_of, require_number
from sampled_seq_loss.base.devices import multiplies_bfloat16, on_cpu
from sampled_seq_loss.base.guards import fail_if, nan_where
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import drop, size_of, type_of_sums
from sampled_seq_loss.base.types import ScalarLike, Similarity

TensorMap: TypeAlias = Callable[[tf.Tensor], tf.Tensor]

_TEMPERATURE_RULE = "`temperature` must be positive and finite. Received: {value}."
_ALIGNMENT = 8  # Matrix units want the length of a sum to be a multiple of this.


def _unchanged(values: tf.Tensor) -> tf.Tensor:
    return values


def _capped(logits: tf.Tensor, cap: float) -> tuple[tf.Tensor, TensorMap]:
    squashed = tf.tanh(logits / cap)
    return cap * squashed, lambda upstream: upstream * (1 - tf.square(squashed))


def _split(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """float32 numbers as the digits that TF32 keeps, and the rest. Both are 0 unless finite."""
    high = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(matrix, tf.int32), -(2**13)), tf.float32)
    is_finite = tf.math.is_finite(matrix)  # Or an infinity would meet a zero, or itself.
    return tf.where(is_finite, high, 0), tf.where(is_finite, matrix - high, 0)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """`logits(product(queries(hidden), keys(rows)), offsets(bias))`, and its gradient."""

    cosine: bool
    temperature: tf.Tensor | None  # None for 1
    soft_cap: float | None
    dtype: tf.DType  # That of sums and logits, which is never half precision.
    product_dtype: tf.DType  # That in which matrices are multiplied.
    # Whether training multiplies in bfloat16, where the result of that is rounded to it as well.
    rounds: bool = False
    dropped_logit: float = -math.inf
    splits_operands: bool = False  # See `without_tf32`.

    @property
    def is_linear(self) -> bool:
        """Whether `logits` applies no transform, so that its gradient passes through unchanged."""
        return self.soft_cap is None

    def queries(self, hidden: tf.Tensor) -> tf.Tensor:
        """The hidden states' side of the product."""
        return self._cooled(self.keys(hidden))

    def keys(self, rows: tf.Tensor) -> tf.Tensor:
        """The table's side of the product."""
        return self.bare_keys(tf.cast(rows, self.dtype))

    def bare_keys(self, rows: tf.Tensor) -> tf.Tensor:
        """`keys` in any type, for a caller that only multiplies them."""
        return tf.math.l2_normalize(tf.cast(rows, self.dtype), -1) if self.cosine else rows

    def offsets(self, bias: tf.Tensor) -> tf.Tensor:
        """What the bias adds to a product."""
        return self._cooled(bias)

    def logits(
        self,
        products: tf.Tensor,
        offsets: tf.Tensor,
        *,
        corrections: tf.Tensor | None = None,
        dropped: tf.Tensor | None = None,
        spread: TensorMap = _unchanged,
    ) -> tuple[tf.Tensor, TensorMap]:
        """The logits, and the function from their gradient to that of `products + offsets`.

        A transform such as the cap acts on `products + offsets`, before the corrections and drops.
        Those are folded into the offsets, which saves passes over the large matrix.

        Args:
            products: Those of queries and keys.
            offsets: One for each class.
            corrections: Like `offsets`, added last: the log-Q correction.
            dropped: Like `offsets`, flags for the classes that get no probability.
            spread: Turns a tensor like `offsets` into one that broadcasts to `products`.
        """
        backward: TensorMap = _unchanged
        if self.soft_cap is not None:
            products, backward = _capped(products + spread(offsets), self.soft_cap)
            offsets = tf.zeros_like(offsets)
        if corrections is not None:
            offsets += corrections
        if dropped is not None:
            offsets = drop(offsets, dropped, self.dropped_logit)
        offsets = spread(offsets)
        if (products.shape.rank, offsets.shape.rank) == (2, 1):
            return tf.nn.bias_add(products, offsets), backward  # Faster than `+` on the CPU.
        return products + offsets, backward

    def operand(self, matrix: tf.Tensor) -> tf.Tensor:
        """`matrix` in the type that `product` multiplies in."""
        return tf.cast(matrix, self.product_dtype)

    def product(self, a: tf.Tensor, b: tf.Tensor, **transposes: bool) -> tf.Tensor:
        """A matrix product whose sums and result are never in half precision."""
        if self.product_dtype != self.dtype:
            return tf.matmul(self.operand(a), self.operand(b), output_type=self.dtype, **transposes)
        a, b = self.operand(a), self.operand(b)
        if not self.splits_operands:
            return tf.matmul(a, b, **transposes)
        (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
        pairs = (a_low, b_high), (a_high, b_low), (a - a_low, b - b_low)
        return tf.add_n([tf.matmul(x, y, **transposes) for x, y in pairs])

    def products_near(
        self, queries: tf.Tensor, keys: tf.Tensor, near: tf.Tensor | None
    ) -> tf.Tensor:
        """Those of `[N, H]` and `[C, H]`. In training, `near` has the `[N]` products of the labels.

        Where results are rounded, a further column takes that off inside the float32 sums. So a
        shift that all of a token's products share costs them no digits.
        """
        if near is None or not self.rounds:
            return self.product(queries, keys, transpose_b=True)
        near = tf.cast(tf.where(tf.math.is_finite(near), near, 0)[:, None], tf.bfloat16)
        queries, keys = (tf.cast(x, tf.bfloat16) for x in (queries, keys))
        spare = _ALIGNMENT - queries.shape[1] % _ALIGNMENT
        queries = tf.concat([queries, tf.pad(-near, [[0, 0], [0, spare - 1]])], 1)
        keys = tf.concat([keys, tf.ones([size_of(keys, 0), spare], tf.bfloat16)], 1)
        offsets = tf.matmul(queries, keys, transpose_b=True)
        return tf.cast(offsets, self.dtype) + tf.cast(near, self.dtype)

    def spread_over(self, weights: tf.Tensor, vectors: tf.Tensor, **transposes: bool) -> tf.Tensor:
        """`product` for weights that may be tiny, such as the gradient of other products."""
        if self.rounds:
            halves = (tf.cast(x, tf.bfloat16) for x in (weights, vectors))
            return tf.cast(tf.matmul(*halves, **transposes), self.dtype)
        if self.product_dtype != tf.float16:
            return self.product(weights, vectors, **transposes)
        # A mean over many tokens and classes gives gradients below float16's range.
        scale = tf.maximum(tf.reduce_max(tf.abs(weights)), 1e-30) / 2**14
        return self.product(weights / scale, vectors, **transposes) * scale

    def backpropagate(
        self, d_products: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The gradients of queries `[..., M, H]` and keys `[..., S, H]`."""
        d_queries = self.spread_over(d_products, keys)
        return d_queries, self.spread_over(d_products, queries, transpose_a=True)

    def without_tf32(self) -> "Scorer":
        """The same, with products that keep float32's digits on a GPU, at three times the cost."""
        rounds = tf.config.experimental.tensor_float_32_execution_enabled() and not on_cpu()
        return dataclasses.replace(self, splits_operands=rounds and self.dtype == tf.float32)

    def _cooled(self, values: tf.Tensor) -> tf.Tensor:
        return values if self.temperature is None else values / self.temperature


def read_scorer(
    similarity: Similarity,
    temperature: ScalarLike,
    soft_cap: float | None,
    hidden_dtype: tf.DType,
    table_dtype: tf.DType,
    runtime: Runtime,
) -> Scorer:
    """Validates the options that shape the logits."""
    check_logit_options(similarity, temperature, soft_cap)
    dtype = type_of_sums(hidden_dtype, table_dtype)
    halves = runtime.multiplies_halves and dtype == tf.float32
    return Scorer(
        cosine=similarity == "cosine",
        temperature=_read_temperature(temperature, dtype),
        soft_cap=None if soft_cap is None else float(soft_cap),
        dtype=dtype,
        product_dtype=hidden_dtype if halves else dtype,
        rounds=(hidden_dtype, dtype) == (tf.bfloat16, tf.float32)
        and not halves
        and multiplies_bfloat16(),
    )


def check_logit_options(
    similarity: Similarity, temperature: ScalarLike, soft_cap: float | None
) -> None:
    """Validates as much of them as is known before any tensor is."""
    one_of("similarity", similarity, get_args(Similarity))
    if soft_cap is not None:
        require_number("soft_cap", soft_cap, "above 0, or None", lambda x: x > 0)
    if is_number(temperature) and not 0 < float(temperature) < math.inf:
        raise ValueError(_TEMPERATURE_RULE.format(value=temperature))


def divided(
    temperature: ScalarLike, cap: float | None, divisor: ScalarLike
) -> tuple[ScalarLike, float | None]:
    """The temperature and the cap that give the logits of these over `divisor`."""
    for value in (temperature, divisor):
        check_logit_options("dot", value, cap)
    if not is_number(divisor) and cap is not None:
        raise TypeError(
            f"With a `soft_cap`, `temperature` must be a number. Received: {divisor!r}."
        )
    if is_number(temperature) and is_number(divisor):
        return temperature * divisor, cap and cap / divisor
    both = (as_scalar("temperature", x, tf.float64) for x in (temperature, divisor))
    return tf.multiply(*both), cap and cap / divisor


def _read_temperature(temperature: ScalarLike, dtype: tf.DType) -> tf.Tensor | None:
    if is_number(temperature):
        return None if float(temperature) == 1 else tf.constant(float(temperature), dtype)
    value = as_scalar("temperature", temperature, dtype)
    bad = fail_if(~(tf.math.is_finite(value) & (value > 0)), _TEMPERATURE_RULE, value=value)
    return nan_where(value, bad)
