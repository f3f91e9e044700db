"""The error for a batch past `max_tokens`. XLA cannot raise it, so the step logs the surplus."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from sampled_seq_loss.batch.budget import BUDGET_RULE
from sampled_seq_loss.batch.tokens import Tokens

Logs: TypeAlias = dict[str, tf.Tensor]
StepFunction: TypeAlias = Callable[..., Logs]

SURPLUS = "surplus_tokens"


def surplus_log(tokens: Tokens) -> Logs:
    """The entry that a compiled step adds to its logs."""
    logged = tokens.runtime.compiled and tokens.surplus is not None
    return {SURPLUS: tokens.surplus} if logged else {}


def raising_on_surplus(function: StepFunction, max_tokens: int | None) -> StepFunction:
    """Wraps a Keras step function, to raise the error once it has returned."""
    return function if max_tokens is None else _RaiseOnSurplus(function, max_tokens)


class _RaiseOnSurplus:
    def __init__(self, function: StepFunction, max_tokens: int) -> None:
        self.function, self.max_tokens = function, max_tokens

    def __call__(self, *args: object) -> Logs:
        logs = dict(self.function(*args))
        if surplus := int(logs.pop(SURPLUS, 0)):
            rule = BUDGET_RULE.format(self.max_tokens)
            message = f"{rule} Received: {self.max_tokens + surplus}."
            raise tf.errors.InvalidArgumentError(None, None, message)
        return logs
