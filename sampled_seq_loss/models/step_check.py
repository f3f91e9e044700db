"""The one check of a step: its update is skipped, and the error comes on the host afterwards.

Under XLA a step can raise nothing, so it leaves numbers in a variable. Each row of those stands for
a line of the error: the number of a message, counted from 1, and then that message's fields.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.guards import DeferredGuard
from sampled_seq_loss.base.replicas import sum_over_replicas, variable_of_each_replica
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.diagnostics.faults import FIELDS, CheckedTensor

_FAULTS, _WIDTH = 3, 8
_SHAPE = (_FAULTS + 2, _WIDTH)  # An opening, the first faults, and the first one in padding.
_ELSEWHERE = -1  # As the first number: the fault is on another replica.
_NOT_FINITE = "A step met NaN or infinity."
_ADVICE = " To see where, give the model check_finite=True."


class StepCheck:
    """One model's findings, on each replica."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.state, self._copies = variable_of_each_replica(np.zeros(_SHAPE), strategy)
        # Each trace has its own messages, and the numbers of earlier ones must stay valid.
        self._messages: dict[tuple[str, tuple[tuple[str, type], ...]], int] = {}

    @without_autograph
    def inspect(
        self,
        has_fault: tf.Tensor,
        guards: Sequence[DeferredGuard],
        tensors: Callable[[], list[CheckedTensor]] | None,
    ) -> tf.Tensor:
        """Whether any replica has a fault. Only one that has takes the time to explain it.

        A guard that failed is the explanation. Otherwise it is in `tensors`, if there are any.
        """

        def explain() -> tf.Tensor:
            opening = self._row(_NOT_FINITE + (" The first:" if tensors else _ADVICE), {})
            found = _padded([opening[None], *(self._report(tensors()) if tensors else [])])
            for guard in reversed(guards):
                failure = _padded([self._row(guard.message, guard.fields())[None]])
                found = tf.where(tf.reduce_any(guard.bad), failure, found)
            return found

        def keep() -> None:
            found = tf.cond(has_fault, explain, lambda: _padded([tf.fill([1, _WIDTH], _ELSEWHERE)]))
            earlier = self.state.read_value()  # The first fault of an execution is the cause.
            self.state.assign(tf.where(tf.not_equal(earlier[0, 0], 0), earlier, found))

        stops = sum_over_replicas(tf.cast(has_fault, tf.float32)) > 0
        tf.cond(stops, keep, lambda: None)
        return stops

    def _row(self, message: str, fields: Mapping[str, tf.Tensor]) -> tf.Tensor:
        kinds = tuple((name, float if x.dtype.is_floating else int) for name, x in fields.items())
        number = self._messages.setdefault((message, kinds), len(self._messages) + 1)
        numbers = [tf.cast(x, tf.float64) for x in (number, *fields.values())]
        return tf.pad(tf.stack(numbers), [[0, _WIDTH - len(numbers)]])

    def _report(self, tensors: list[CheckedTensor]) -> list[tf.Tensor]:
        found = [dict(zip(FIELDS, tf.unstack(x.summary()), strict=True)) for x in tensors]

        def first(count: int, flags: list[tf.Tensor], messages: list[str]) -> tf.Tensor:
            rows = tf.stack(list(map(self._row, messages, found)))
            so_far = tf.cumsum(tf.cast(tf.stack(flags), tf.int32))
            places = tf.reduce_sum(tf.cast(so_far <= tf.range(count)[:, None], tf.int32), 1)
            return tf.gather(tf.pad(rows, [[0, 1], [0, 0]]), places)

        return [
            first(
                _FAULTS, [x["nans"] + x["infs"] > 0 for x in found], [x.template for x in tensors]
            ),
            first(1, [x["padded"] > 0 for x in found], [x.padding_template for x in tensors]),
        ]

    def raise_findings(self, outcome: str) -> None:
        """Raises what the steps since the last call have found. `outcome` ends the error."""
        findings = [copy.numpy() for copy in self._copies]
        if not any(rows[0, 0] for rows in findings):
            return
        self.clear()
        replica = next((i for i, rows in enumerate(findings) if rows[0, 0] > 0), None)
        if replica is None:
            lines = ["A step had a fault on another worker, which says what it was."]
        else:
            lines = [self._line(*row) for row in findings[replica].tolist() if row[0]]
            lines[0] = f"On replica {replica}: {lines[0]}" if len(findings) > 1 else lines[0]
        raise tf.errors.InvalidArgumentError(None, None, "\n  ".join(lines) + outcome)

    def _line(self, number: float, *values: float) -> str:
        message, kinds = list(self._messages)[int(number) - 1]
        fields = {name: kind(x) for (name, kind), x in zip(kinds, values, strict=False)}
        return message.format(**fields)

    def clear(self) -> None:
        for copy in self._copies:
            copy.assign(tf.zeros_like(copy))


def _padded(parts: list[tf.Tensor]) -> tf.Tensor:
    rows = tf.cast(tf.concat(parts, 0), tf.float64)
    return tf.pad(rows, [[0, _SHAPE[0] - rows.shape[0]], [0, 0]])
