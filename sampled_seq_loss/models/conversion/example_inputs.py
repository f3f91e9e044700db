"""A small batch that a model accepts, made up from what Keras knows of its inputs."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.types import Nested, Shape
from sampled_seq_loss.models.model_inputs import Specs, declared_inputs, is_stateful

_ROWS, _STEPS = 2, 8


def possible_inputs(model: keras.Model) -> Iterator[Nested]:
    """Batches to try in turn. Of a subclassed model Keras keeps the shapes, but not the types."""
    stateful = is_stateful(model)
    if (declared := declared_inputs(model)) is not None:
        yield made_up(declared, keep_rows=stateful or isinstance(model, keras.Function))
        return
    shapes = (model.get_build_config() or {}).get("input_shape") or (None, None)
    for of_matrices, of_others in [("int32", "float32"), ("float32",) * 2, ("int32",) * 2]:

        def describe(shape: Shape, types: tuple[str, str] = (of_matrices, of_others)) -> Specs:
            return keras.KerasTensor(shape, types[len(shape) > 2])

        yield made_up(keras.tree.map_shape_structure(describe, shapes), keep_rows=stateful)


def made_up(specs: Specs, keep_rows: bool) -> Nested:
    """Ones, with a last row that ends in zeros."""

    def fill(number: int, spec: keras.KerasTensor) -> tf.Tensor:
        rows = spec.shape[0] if keep_rows else None
        values = np.ones([rows or _ROWS, *(size or _STEPS for size in spec.shape[1:])])
        if spec.dtype == "string":
            return tf.fill(values.shape, "a")
        if values.ndim > 1 and values.shape[1] > 1:
            values[-1, 1 + number % (values.shape[1] - 1) :] = 0
        return tf.cast(values, spec.dtype)

    flat = [fill(number, spec) for number, spec in enumerate(keras.tree.flatten(specs))]
    return keras.tree.pack_sequence_as(specs, flat)
