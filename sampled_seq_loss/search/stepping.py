"""The caller's `step` function, and the state that it carries from one step to the next."""

from collections.abc import Callable
from typing import Generic, TypeAlias, TypeVar

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Size, TensorLike
from sampled_seq_loss.batch.states import read_states

# Any nested structure of tensors and None.
State = TypeVar("State")
Step: TypeAlias = Callable[[tf.Tensor, State], tuple[TensorLike, State]]

STEP_NAMES = ArgumentNames(hidden="the `hidden` that `step` returns")


def call_step(
    step: Step[State], ids: tf.Tensor, state: State, batch_size: Size, width: int
) -> tuple[tf.Tensor, State]:
    """The `[B, W, H]` hidden states of one step, and the new state."""
    if not callable(step):
        raise TypeError(f"`step` must be a function of (ids, state). Received: {step!r}.")
    result = step(ids, state)
    is_sequence = isinstance(result, tuple | list)
    if not is_sequence or len(result) != 2:
        found = f"{len(result)} items" if is_sequence else type(result).__name__
        raise TypeError(f"`step` must return (hidden, state). Received: {found}.")
    hidden = read_states(as_tensor(STEP_NAMES.hidden, result[0]), STEP_NAMES).values
    rule, size = "The `hidden` that `step` returns must be [N, H]", batch_size * width
    if hidden.shape.rank == 3:
        if hidden.shape[1] != 1:
            raise ValueError(f"{rule}, for the last step alone. Received: shape {hidden.shape}.")
        hidden = hidden[:, 0]
    message = rule + ", with a row for each of its {size} ids. Received: {actual} rows."
    if width > 1:
        message += " Give what is not in `state` the beam's rows with tf.repeat(x, beam_width, 0)."
    with tf.control_dependencies([require_size(size_of(hidden, 0), [size], message, size=size)]):
        return tf.reshape(hidden, [batch_size, width, size_of(hidden, 1)]), read_state(result[1])


def read_state(state: State) -> State:
    """The same structure, with tensors for its numbers and arrays."""

    def convert(leaf: tf.Tensor | None) -> tf.Tensor | None:
        try:
            return None if leaf is None else tf.convert_to_tensor(leaf)
        except (TypeError, ValueError) as error:
            raise TypeError(
                "`state` must be a nested structure of dense tensors and None. "
                f"Received: a {type(leaf).__name__} in it."
            ) from error

    return tf.nest.map_structure(convert, state)


def take_rows(state: State, rows: tf.Tensor, size: Size) -> State:
    """Those of the `size` rows of each tensor. Scalars belong to all rows."""

    def take(leaf: tf.Tensor | None) -> tf.Tensor | None:
        if leaf is None or leaf.shape.rank == 0:
            return leaf
        if leaf.shape.rank is None:
            raise ValueError(
                "For beam search each tensor of `state` must have a known rank. Received: an "
                "unknown shape. Set it with tf.ensure_shape."
            )
        message = (
            "For beam search each tensor of `state` must be a scalar, or have the batch's {size} "
            "rows on its first axis. Received: {actual} rows."
        )
        with tf.control_dependencies([require_size(size_of(leaf, 0), [size], message, size=size)]):
            return tf.gather(leaf, rows)

    return tf.nest.map_structure(take, state)


class LoopState(Generic[State]):
    """Turns states into loop variables and back, given those before and after the first step."""

    def __init__(self, before: State, after: State, runtime: Runtime) -> None:
        self._like, self._runtime = after, runtime
        old, new = _tensors(before), _tensors(after)
        old = old if len(old) == len(new) and not runtime.compiled else new
        # An axis that the step changed, such as that of a cache, may go on growing.
        self.shapes = [
            a.shape.most_specific_compatible_shape(b.shape)
            if a.shape.rank == b.shape.rank
            else b.shape
            for a, b in zip(old, new, strict=True)
        ]

    def flatten(self, state: State) -> list[tf.Tensor]:
        tensors = _tensors(state)
        if len(tensors) != len(self.shapes):
            raise ValueError(
                f"`step` must return the same structure each time. Received: {len(self.shapes)} "
                f"tensors in its first state, and {len(tensors)} in a later one."
            )
        if tf.executing_eagerly():
            return tensors
        for tensor, shape in zip(tensors, self.shapes, strict=True):
            if self._runtime.compiled and not shape.is_compatible_with(tensor.shape):
                raise ValueError(
                    "Under XLA each tensor of `state` must keep its shape. Received: one that "
                    f"grows from {shape} to {tensor.shape}. Pre-allocate it for `max_length` "
                    "steps, and have `step` write into it."
                )
        return [tf.ensure_shape(*pair) for pair in zip(tensors, self.shapes, strict=True)]

    def restore(self, tensors: list[tf.Tensor]) -> State:
        rest = iter(tensors)
        return tf.nest.map_structure(lambda x: None if x is None else next(rest), self._like)


def _tensors(state: State) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(state) if leaf is not None]
