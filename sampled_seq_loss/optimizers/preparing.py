"""What each kind of optimiser needs done to sparse gradients before it applies them."""

import keras

from sampled_seq_loss.base.merging import merge_on_first_replica, merge_rows
from sampled_seq_loss.base.types import Gradient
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
