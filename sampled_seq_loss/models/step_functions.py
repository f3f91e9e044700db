"""The function that Keras calls for each batch of `fit` or `evaluate`."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.private_apis import step_function_of
from sampled_seq_loss.base.types import Nested
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.models.step_check import StepCheck

Logs: TypeAlias = dict[str, tf.Tensor]


class StepFunction:
    """Runs Keras's own on the head's kept table, and raises what the check has found.

    `[B]` and `[B, T]` labels get a trace each, where Keras would merge them into one of unknown
    rank. So does each change of the head's options, or of the way of training.
    """

    def __init__(
        self, model: keras.Model, head: SampledSoftmax, check: StepCheck, training: bool
    ) -> None:
        self._model, self._head, self._check, self._training = model, head, check, training
        self._functions: dict[Hashable, tuple[Callable[[Iterator[Nested]], Logs], object]] = {}

    def __call__(self, batches: Iterator[Nested]) -> Logs:
        model, head, table = self._model, self._head, self._head._kept_table
        if (first := getattr(batches, "element_spec", None)) is None:
            listed = list(batches)
            first, batches = listed[0], iter(listed)
        # Kept with the function, so that their ids stay theirs.
        settings = (
            head._options,
            head._adapted,
            *(model._training_settings() if self._training else ()),
        )
        key = *map(_ranks_of, keras.utils.unpack_x_y_sample_weight(first)[1:]), *map(id, settings)
        if key not in self._functions:
            if self._training:
                model._prepare_training()
            step = model.train_step if self._training else model.test_step
            self._functions[key] = step_function_of(model, step), settings
        reads = table.serves_training or not self._training
        with table.reading(model.distribute_strategy) if reads else contextlib.nullcontext():
            logs = self._functions[key][0](batches)
        self._check.raise_findings("\nThe step's update was skipped." if self._training else "")
        return logs


def _ranks_of(values: Nested) -> frozenset[int | None]:
    """For tensors, arrays or the specs of either."""
    parts = tf.nest.flatten(values, expand_composites=True)
    return frozenset(tf.TensorShape(getattr(part, "shape", None)).rank for part in parts)
