"""Every use of a private TensorFlow or Keras API. Each has a test that fails if it moves."""

from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariableMixin
from tensorflow.python.ops.variables import PartitionedVariable


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def keras_mask(tensor: Any) -> Any:
    """The mask that a Keras layer attached to its output, or None."""
    return getattr(tensor, "_keras_mask", None)


def unwrap_variable(value: Any) -> Any:
    """The `tf.Variable` behind a `keras.Variable`; anything else unchanged."""
    if not isinstance(value, keras.Variable):
        return value
    # Inside a mixed-precision layer `.value` casts the whole table, and the gradient turns dense.
    stored = value._value
    return stored if stored is not None and stored.dtype.name != value.dtype else value.value


def shards_of(value: Any) -> list[Any]:
    """The parts of a sharded or partitioned variable; anything else as its only part."""
    return list(value) if isinstance(value, ShardedVariableMixin | PartitionedVariable) else [value]
