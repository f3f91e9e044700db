"""Keeps a step with a fault from the weights and from the optimiser's state."""

import contextvars
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.guards import may_have_faults
from sampled_seq_loss.base.replicas import call_unless
from sampled_seq_loss.base.types import Gradient

Update: TypeAlias = Callable[[list[Gradient]], None]

_IS_CHECKED = contextvars.ContextVar("is_checked", default=False)


def update_unless(has_fault: tf.Tensor, update: Update, gradients: list[Gradient]) -> None:
    """Makes the update if no replica has a fault. An optimiser inside does not look again."""

    def checked(gradients: list[Gradient]) -> None:
        token = _IS_CHECKED.set(True)
        try:
            update(gradients)
        finally:
            _IS_CHECKED.reset(token)

    call_unless(has_fault, checked, gradients)


def update_if_finite(update: Update, gradients: list[Gradient]) -> None:
    """`update_unless` for a caller that knows only the gradients."""
    if _IS_CHECKED.get():
        update(gradients)
    else:
        update_unless(may_have_faults(gradients), update, gradients)
