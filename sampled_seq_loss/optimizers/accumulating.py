"""The weighted mean of several batches' gradients, in which sparse ones stay sparse.

Each replica keeps its own, so they meet only at an update. None of it is saved.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from sampled_seq_loss.base.merging import is_sparse, map_values, merge_rows
from sampled_seq_loss.base.replicas import call_unless, local_copy, variable_of_each_replica
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import type_of_sums
from sampled_seq_loss.base.types import Gradient, Shape, Variable
from sampled_seq_loss.optimizers.skipping import Update

_START = 0.0, 0.0, 1.0  # The batches so far, their weight, and that of the next one.


class _Sum:
    """That of dense gradients."""

    def __init__(self, shape: Shape, dtype: tf.DType, strategy: tf.distribute.Strategy) -> None:
        self.dtype = dtype
        self.variables = []
        for sizes, kind in self._parts(shape, dtype):
            zeros = functools.partial(tf.zeros, [size or 0 for size in sizes], kind)
            self.variables.append(variable_of_each_replica(zeros, strategy, sizes)[0])

    def _parts(self, shape: Shape, dtype: tf.DType) -> list[tuple[Shape, tf.DType]]:
        return [(shape, dtype)]

    @property
    def _own(self) -> list[tf.Variable]:
        return [*map(local_copy, self.variables)]

    def add(self, gradient: Gradient, is_first: tf.Tensor) -> None:
        self._own[0].assign_add(gradient)

    def read(self) -> Gradient:
        return self._own[0].value()

    def clear(self) -> None:
        for variable in self._own:
            variable.assign(tf.zeros(variable.shape, variable.dtype))


class _ListedSum(_Sum):
    """That of sparse gradients, as large as the rows that they have."""

    def _parts(self, shape: Shape, dtype: tf.DType) -> list[tuple[Shape, tf.DType]]:
        return [([None, *shape[1:]], dtype), ([None], tf.int64)]

    def add(self, gradient: Gradient, is_first: tf.Tensor) -> None:
        values, ids = self._own
        count = tf.where(is_first, 0, tf.size(ids.value()))
        both = tf.IndexedSlices(
            tf.concat([values[:count], gradient.values], 0),
            tf.concat([ids[:count], tf.cast(gradient.indices, tf.int64)], 0),
        )
        merged = merge_rows(both, across_replicas=False)
        values.assign(merged.values)
        ids.assign(merged.indices)

    def read(self) -> Gradient:
        return tf.IndexedSlices(*(variable.value() for variable in self._own))

    def clear(self) -> None:
        """The next `add` skips the old rows instead.

        If a graph assigned an empty value, Grappler would take the variable to be always empty.
        """


class _MarkedSum(_Sum):
    """The same under XLA, where a variable cannot grow. It has every row, and marks the used."""

    def _parts(self, shape: Shape, dtype: tf.DType) -> list[tuple[Shape, tf.DType]]:
        return [(shape, dtype), (shape[:1], dtype)]

    def add(self, gradient: Gradient, is_first: tf.Tensor) -> None:
        values, marks = self._own
        values.scatter_add(gradient)
        marks.scatter_add(
            tf.IndexedSlices(tf.ones_like(gradient.indices, marks.dtype), gradient.indices)
        )

    def read(self) -> Gradient:
        """The other rows are zeros, and go to a row that is used."""
        values, marks = self._own
        some_row = tf.argmax(marks, output_type=tf.int32)
        return tf.IndexedSlices(
            values.value(), tf.where(marks > 0, tf.range(marks.shape[0]), some_row)
        )


class Accumulation:
    """To Keras this is a plain object, so its variables are not among the optimiser's."""

    def __init__(self, steps: int, strategy: tf.distribute.Strategy) -> None:
        if isinstance(strategy, tf.distribute.ParameterServerStrategy):
            raise ValueError(
                "With parameter servers, whose workers update on their own, "
                f"`gradient_accumulation_steps` must be None. Received: {steps}."
            )
        self.steps, self._strategy = steps, strategy
        self._tally, self._tallies = variable_of_each_replica(
            lambda: tf.constant(_START, tf.float64), strategy
        )
        self._kinds: list[tuple[int, type[_Sum]]] | None = None
        self._sums: list[_Sum] = []

    def weigh_next(self, weight: tf.Tensor) -> None:
        """The next batch counts this much, and not 1. All replicas must pass the same."""
        tally = local_copy(self._tally)
        tally.assign(tf.concat([tally[:2], [tf.cast(weight, tf.float64)]], 0))

    def drop(self) -> None:
        """Forgets the batches so far, on every replica."""
        variables = [variable for own in self._sums for variable in own.variables]
        for copies in map(self._strategy.experimental_local_results, variables):
            for copy in copies:
                copy.assign(tf.zeros_like(copy))
        for tally in self._tallies:
            tally.assign(_START)

    def add(
        self,
        gradients: Sequence[Gradient | None],
        variables: Sequence[tuple[int, Variable]],
        update: Update,
    ) -> None:
        """Calls `update` with the mean if this batch is the last. Variables have their numbers."""
        present = [place for place, x in enumerate(gradients) if x is not None]
        sums = self._sums_for([(gradients[place], *variables[place]) for place in present])
        count, total, weight = tf.unstack(local_copy(self._tally).value(), 3)

        def weighted(values: tf.Tensor) -> tf.Tensor:
            return values * tf.cast(weight, values.dtype)

        is_first = tf.equal(count, 0)
        for place, own in zip(present, sums, strict=True):
            gradient = tf.cast(gradients[place], own.dtype)
            own.add(map_values(weighted, [gradient])[0], is_first)
        local_copy(self._tally).assign([count + 1, total + weight, _START[2]])

        def finish(total: tf.Tensor) -> None:
            share = tf.math.reciprocal_no_nan(total)
            means = map_values(lambda x: x * tf.cast(share, x.dtype), [x.read() for x in sums])
            found = dict(zip(present, means, strict=True))
            update([found.get(place) for place in range(len(gradients))])
            for own in sums:
                own.clear()
            local_copy(self._tally).assign(_START)

        call_unless(count + 1 < self.steps, finish, total + weight)

    def _sums_for(self, entries: Sequence[tuple[Gradient, int, Variable]]) -> list[_Sum]:
        """The first batch shows which gradients are sparse."""
        of_sparse = _MarkedSum if current_runtime().compiled else _ListedSum
        kinds = [(number, of_sparse if is_sparse(x) else _Sum) for x, number, _ in entries]

        def create(_: tf.distribute.Strategy) -> None:
            self._sums = [
                kind(tuple(x.shape), type_of_sums(tf.as_dtype(x.dtype)), self._strategy)
                for (_, kind), (*_, x) in zip(kinds, entries, strict=True)
            ]
            self._kinds = kinds

        if (replica := tf.distribute.get_replica_context()) is None:
            raise ValueError(
                "With `gradient_accumulation_steps`, `apply` must be called inside `strategy.run`. "
                "Received: a call outside."
            )
        if self._kinds is None:
            replica.merge_call(create)
        if kinds != self._kinds:
            raise ValueError(
                "With `gradient_accumulation_steps`, all batches must give gradients to the same "
                "variables, each always sparse or always dense, and all with XLA or all without. "
                "Received: one that differs from the first. Make a new RowAdam for it."
            )
        return self._sums
