"""What each kind of optimiser needs before it applies a batch's gradients."""

import keras
import tensorflow as tf

from sampled_seq_loss.base.merging import merge_on_first_replica, merge_rows
from sampled_seq_loss.base.replicas import sum_over_replicas
from sampled_seq_loss.base.types import Gradient
from sampled_seq_loss.optimizers.decay import updating_optimizers
from sampled_seq_loss.optimizers.loss_scaling import RowLossScaleOptimizer
from sampled_seq_loss.optimizers.row_adam import RowAdam


def merge_for(optimizer: keras.optimizers.Optimizer, gradients: list[Gradient]) -> list[Gradient]:
    """The gradients in the form from which `optimizer` makes the update of one dense batch."""
    if isinstance(optimizer, RowLossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    if isinstance(optimizer, RowAdam):
        return gradients
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    if clips or isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return merge_on_first_replica(gradients)
    return merge_rows(gradients)


def count_batch_by(optimizer: keras.optimizers.Optimizer, weights: tf.Tensor) -> None:
    """Tells an optimiser that accumulates how much the next batch counts: its `weights`' sum."""
    for inner in updating_optimizers(optimizer):
        if steps := getattr(inner, "gradient_accumulation_steps", None):
            raise ValueError(
                "With `gradient_accumulation_steps`, the optimiser must be a RowAdam, which counts "
                f"each batch by its real tokens. Received: {type(inner).__name__} with {steps}, "
                "which would count a short batch as much as a long one."
            )
        if isinstance(inner, RowAdam) and inner._accumulation is not None:
            inner._accumulation.weigh_next(sum_over_replicas(tf.reduce_sum(weights)))
