"""A decoder's state: any nested structure of tensors and `None`, carried through a loop."""

from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import require_size, size_of


def read_state(state: Any) -> Any:
    """The same structure, with tensors for its numbers and arrays."""

    def convert(leaf: Any) -> Any:
        try:
            return None if leaf is None else tf.convert_to_tensor(leaf)
        except (TypeError, ValueError) as error:
            raise TypeError(
                "`state` must be a nested structure of dense tensors and None. "
                f"Received: a {type(leaf).__name__} in it."
            ) from error

    return tf.nest.map_structure(convert, state)


def take_rows(state: Any, rows: tf.Tensor, size: Any) -> Any:
    """Those of the `size` rows of each tensor. Scalars belong to all rows."""

    def take(leaf: Any) -> Any:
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


class Carrier:
    """Turns states into loop variables and back, given those before and after the first step."""

    def __init__(self, before: Any, after: Any) -> None:
        self._like = after
        old, new = _tensors(before), _tensors(after)
        old = old if len(old) == len(new) else new
        # An axis that the step changed, such as that of a cache, may go on growing.
        self.shapes = [
            a.shape.most_specific_compatible_shape(b.shape)
            if a.shape.rank == b.shape.rank
            else b.shape
            for a, b in zip(old, new, strict=True)
        ]

    def flatten(self, state: Any) -> list[tf.Tensor]:
        tensors = _tensors(state)
        if len(tensors) != len(self.shapes):
            raise ValueError(
                f"`step` must return the same structure each time. Received: {len(self.shapes)} "
                f"tensors in its first state, and {len(tensors)} in a later one."
            )
        if tf.executing_eagerly():
            return tensors
        return [tf.ensure_shape(*pair) for pair in zip(tensors, self.shapes, strict=True)]

    def restore(self, tensors: list[tf.Tensor]) -> Any:
        rest = iter(tensors)
        return tf.nest.map_structure(lambda x: None if x is None else next(rest), self._like)


def _tensors(state: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(state) if leaf is not None]
