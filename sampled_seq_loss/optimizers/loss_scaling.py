"""Dynamic loss scaling that keeps sparse gradients sparse."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import require_number, require_positive_int
from sampled_seq_loss.base.keras_objects import serializable
from sampled_seq_loss.base.merging import values_of
from sampled_seq_loss.base.replicas import sum_over_replicas
from sampled_seq_loss.base.types import Gradient, Variable


@serializable
class RowLossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's `LossScaleOptimizer`, at a cost that does not depend on V.

    Keras's own looks for an overflow in a dense copy of each gradient's shape, and on one replica.
    This one looks at the rows that are there, on all replicas. Under `mixed_float16`,
    `SequenceModel.compile` puts it around the optimiser.

    Args:
        inner_optimizer: The optimiser that makes the updates.
        initial_scale: The first factor of the loss. It halves at each overflow, and that step is
            skipped.
        dynamic_growth_steps: After this many steps without an overflow, the factor doubles.
        **kwargs: Those of `keras.optimizers.LossScaleOptimizer`, such as `name`.

    Examples:
        >>> from sampled_seq_loss import RowAdam
        >>> optimizer, table = RowLossScaleOptimizer(RowAdam(), 1024.0), tf.Variable([1.0, 1.0])
        >>> overflow = tf.IndexedSlices(tf.constant([float("inf")]), tf.constant([1]))
        >>> optimizer.apply([overflow], [table])
        >>> table.numpy().tolist(), float(optimizer.scale_loss(1.0))
        ([1.0, 1.0], 512.0)
    """

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        **kwargs: Any,
    ) -> None:
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer):
            raise TypeError(
                "`inner_optimizer` must be a Keras optimiser object, such as RowAdam(). "
                f"Received: {inner_optimizer!r}."
            )
        require_number("initial_scale", initial_scale, "above 0", lambda x: x > 0)
        require_positive_int("dynamic_growth_steps", dynamic_growth_steps)
        super().__init__(inner_optimizer, float(initial_scale), dynamic_growth_steps, **kwargs)

    def build(self, var_list: Sequence[Variable]) -> None:
        super().build(var_list)
        # Keras 3.10 leaves this out, so that `apply` without variables silently updates nothing.
        keras.optimizers.Optimizer.build(self, var_list)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Passes the call on to the inner optimiser, which Keras's wrapper does not."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def check_finite(self, grads: Sequence[Gradient | None]) -> tf.Tensor:
        """Whether every gradient is finite, on every replica."""
        finite = [tf.reduce_all(tf.math.is_finite(values_of(x))) for x in grads if x is not None]
        return tf.equal(sum_over_replicas(tf.cast(~tf.reduce_all(finite), tf.float32)), 0)
