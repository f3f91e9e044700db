"""How a Keras step tells the host what it saw. Under XLA it can neither raise nor warn."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.replicas import variable_of_each_replica

Logs: TypeAlias = dict[str, tf.Tensor]
StepFunction: TypeAlias = Callable[..., Logs]


class Findings:
    """Some numbers on each replica, all zero until a step has something to say."""

    def __init__(self, shape: Sequence[int], dtype: tf.DType) -> None:
        self._nothing = np.zeros(shape, dtype.as_numpy_dtype)
        self._variable: tf.Variable | None = None
        self._copies: Sequence[tf.Variable] = ()

    def keep(self, values: tf.Tensor) -> None:
        """Leaves `values` for the host, unless those of an earlier step are still waiting."""
        if self._variable is not None:
            earlier = self._variable.read_value()
            self._variable.assign(
                tf.where(tf.reduce_any(tf.not_equal(earlier, 0)), earlier, values)
            )

    def reading(
        self,
        function: StepFunction,
        strategy: tf.distribute.Strategy,
        react: Callable[[list[np.ndarray]], None],
        wanted: Callable[[], bool] = lambda: True,
    ) -> StepFunction:
        """Wraps a step function that is not traced yet, to hand `react` each replica's findings."""
        if self._variable is None:
            self._variable, self._copies = variable_of_each_replica(self._nothing, strategy)

        def run(*args: object) -> Logs:
            try:
                logs = function(*args)
            except tf.errors.InvalidArgumentError:
                self._clear()  # Or they would be taken for those of a later step.
                raise
            findings = [copy.numpy() for copy in self._copies] if wanted() else []
            if any(values.any() for values in findings):
                self._clear()
                react(findings)
            return logs

        return run

    def _clear(self) -> None:
        for copy in self._copies:
            copy.assign(self._nothing)


class StepWarning:
    """A warning that depends on a step's data. It comes once, and then costs the host nothing."""

    def __init__(self, message: str) -> None:
        self._message, self._findings = message, Findings([], tf.int64)
        self._is_traced = self._has_warned = self._is_in_step = False

    def note(self, found: tf.Tensor) -> None:
        """Warns now or after the step, if the scalar `found` is true."""
        if tf.executing_eagerly():
            if found and not self._has_warned:
                self._warn([])
        elif self._is_in_step:
            self._is_traced = True
            self._findings.keep(tf.cast(found, tf.int64))

    def warning(self, function: StepFunction, strategy: tf.distribute.Strategy) -> StepFunction:
        """Wraps a Keras step function. Nobody would read the note of any other graph."""

        def run(*args: object) -> Logs:
            self._is_in_step = True
            try:
                return function(*args)
            finally:
                self._is_in_step = False

        return self._findings.reading(
            run, strategy, self._warn, lambda: self._is_traced and not self._has_warned
        )

    def _warn(self, _: list[np.ndarray]) -> None:
        self._has_warned = True
        warnings.warn(self._message, stacklevel=2)
