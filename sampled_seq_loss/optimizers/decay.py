"""`exclude_from_weight_decay` in a form that can be saved, since Keras's config leaves it out.

A loaded model's variables may have other names, so the exclusions are saved as positions.
"""

from collections.abc import Sequence

import keras

from sampled_seq_loss.base.private_apis import is_excluded_from_decay
from sampled_seq_loss.base.types import Variable


def undecayed_positions(
    optimizer: keras.optimizers.Optimizer | None, variables: Sequence[Variable]
) -> list[int]:
    """Which of `variables` the optimiser leaves out of its weight decay."""
    inner = without_loss_scaling(optimizer)
    if not getattr(inner, "weight_decay", None):
        return []
    return [i for i, variable in enumerate(variables) if is_excluded_from_decay(inner, variable)]


def exclude_positions(
    optimizer: keras.optimizers.Optimizer, variables: Sequence[Variable], positions: Sequence[int]
) -> None:
    """The inverse of `undecayed_positions`, for an optimiser that is not built yet."""
    if positions:
        without_loss_scaling(optimizer).exclude_from_weight_decay([variables[i] for i in positions])


def updating_optimizers(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """Those that make the updates: the optimiser itself, or the ones that it wraps."""
    inner = without_loss_scaling(optimizer)
    return list(getattr(inner, "optimizers", [inner]))


def without_loss_scaling(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """The optimiser inside a loss scaler; any other unchanged."""
    return getattr(optimizer, "inner_optimizer", optimizer)
