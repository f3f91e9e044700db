"""Bad input in a compiled training step: the update is skipped, and the error comes afterwards."""

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.guards import DeferredGuard
from sampled_seq_loss.models.findings import Findings, StepFunction

# The findings are a guard's number, counted from 1, and then the fields of its message.
_SIZE = 8


class BadInputCheck:
    """Raises the error that a guard would have raised outside XLA."""

    def __init__(self) -> None:
        self._findings = Findings([_SIZE], tf.float64)
        # Each trace has its own guards, and the numbers of earlier ones must stay valid.
        self._messages: list[tuple[str, dict[str, type]]] = []

    def inspect(self, guards: list[DeferredGuard], in_doubt: tf.Tensor) -> tf.Tensor:
        """Whether a guard has failed. Only a step that is `in_doubt` takes the time to look."""
        nothing = tf.zeros([_SIZE], tf.float64)

        def first_failure() -> tf.Tensor:
            found = nothing
            for guard in reversed(guards):
                found = tf.where(tf.reduce_any(guard.bad), self._describe(guard), found)
            return found

        findings = tf.cond(in_doubt, first_failure, lambda: nothing)
        self._findings.keep(findings)
        return findings[0] > 0

    def raising(self, function: StepFunction, strategy: tf.distribute.Strategy) -> StepFunction:
        """Wraps a Keras step function, to raise what it has found."""
        return self._findings.reading(function, strategy, self._raise)

    def _describe(self, guard: DeferredGuard) -> tf.Tensor:
        fields = guard.fields()
        kinds: dict[str, type] = {
            name: float if x.dtype.is_floating else int for name, x in fields.items()
        }
        self._messages.append((guard.message, kinds))
        numbers = [tf.cast(x, tf.float64) for x in (len(self._messages), *fields.values())]
        return tf.pad(tf.stack(numbers), [[0, _SIZE - len(numbers)]])

    def _raise(self, findings: list[np.ndarray]) -> None:
        number, *values = next(values for values in findings if values[0]).tolist()
        message, kinds = self._messages[int(number) - 1]
        fields = {name: kind(x) for (name, kind), x in zip(kinds.items(), values, strict=False)}
        text = f"{message.format(**fields)} The step's update was skipped."
        raise tf.errors.InvalidArgumentError(None, None, text)
