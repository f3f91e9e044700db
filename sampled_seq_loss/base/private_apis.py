"""Every use of a private TensorFlow or Keras API. Each has a test that fails if it moves."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.compile_utils import CompileMetrics
from tensorflow.python.distribute.distribute_lib import get_update_replica_id
from tensorflow.python.distribute.sharded_variable import ShardedVariableMixin
from tensorflow.python.ops.variables import PartitionedVariable


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_update() -> bool:
    """Whether a strategy is updating one copy of a variable."""
    return get_update_replica_id() is not None


def keras_mask(tensor: Any) -> Any:
    """The mask that a Keras layer attached to its output, or None."""
    return getattr(tensor, "_keras_mask", None)


def set_keras_mask(tensor: Any, mask: Any) -> None:
    """Attaches `mask` as a Keras layer would, unless it is None."""
    if mask is not None:
        tensor._keras_mask = mask


def is_keras_softmax(tensor: Any) -> bool:
    """Whether `tensor` comes straight from a Keras softmax or sigmoid."""
    return hasattr(tensor, "_keras_logits")


def lower_is_better(metric: keras.Metric) -> None:
    """Tells the callbacks that monitor `metric` which way is an improvement."""
    metric._direction = "down"


def as_compiled(metrics: list[keras.Metric]) -> list[keras.Metric]:
    """`metrics` in the container where those callbacks look for them."""
    if not metrics:
        return []
    container = CompileMetrics(metrics, None)
    container.build(tf.zeros([]), tf.zeros([]))
    return [container]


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


def layers_of(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and all layers inside it, once each. Saved ties rely on the depth-first order."""

    def walk(layer: keras.Layer) -> Iterator[keras.Layer]:
        yield layer
        for child in layer._layers:
            yield from walk(child)

    return list({id(found): found for found in walk(layer)}.values())


class ModelHooks:
    """Replaces two private parts of `keras.Model`. Needs `_build_for` and `_serving_signature`."""

    @property
    def _default_save_signature(self: Any) -> Any:
        """Every SavedModel traces this. Keras's own takes a subclassed model's ids for floats."""
        return tf.function(lambda inputs: self(inputs), input_signature=self._serving_signature())

    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras averages the replicas' first batches: not with unequal lengths, or workers."""
        if self._distribute_strategy is None:
            return
        if not self.built and iterator is not None:
            batches = next(iter(iterator))[-1]
            data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        with self.distribute_strategy.scope():
            if not self.built:
                self._build_for(keras.utils.unpack_x_y_sample_weight(data_batch)[0])
            if self.optimizer is not None and not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)


class OptimizerHooks:
    """Replaces private parts of an optimiser's `apply`. Needs `_check_gradients`, `_prepare`."""

    def _backend_apply_gradients(self: Any, grads: Any, trainable_variables: Any) -> None:
        self._check_gradients(grads, trainable_variables)
        keras.optimizers.Optimizer._backend_apply_gradients(self, grads, trainable_variables)

    def _clip_gradients(self: Any, grads: list[Any]) -> list[Any]:
        """Keras clips each replica's share, repeated rows and all, and may make it dense."""
        return self._prepare(grads)

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        """`_prepare` has summed them."""
        return grads_and_vars

    def _apply_weight_decay(self, variables: Any) -> None:
        """Keras rewrites every row, so `update_step` takes this over."""

    def _place(self: Any, variable: Any) -> int:
        """The position in `build` of a variable, or of the one that it is a replica's copy of."""
        return self._get_variable_index(variable)

    def _decays(self: Any, variable: Any) -> bool:
        """Whether there is weight decay, and `exclude_from_weight_decay` left it to `variable`."""
        original = self._trainable_variables[self._place(variable)]
        return bool(self.weight_decay) and self._use_weight_decay(original)
