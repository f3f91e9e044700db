"""Every use of a private TensorFlow or Keras API, and every patch of one of their objects.

Each has a test that fails if what it relies on moves.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf
from keras.src.models.functional import Functional
from keras.src.trainers.compile_utils import CompileMetrics
from keras.src.trainers.epoch_iterator import EpochIterator
from tensorflow.python.distribute.distribute_lib import get_update_replica_id
from tensorflow.python.distribute.sharded_variable import ShardedVariableMixin
from tensorflow.python.eager.record import could_possibly_record, should_record_backprop
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.ops.variables import PartitionedVariable

from sampled_seq_loss.base.types import Gradient, Nested, Structure, Variable
from sampled_seq_loss.base.upgrades import former_variable

Interceptor: TypeAlias = Callable[..., object]


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA. Only `current_runtime` asks."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_update() -> bool:
    """Whether a strategy is updating one copy of a variable."""
    return get_update_replica_id() is not None


def wants_determinism() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` was called."""
    return is_op_determinism_enabled()


def never_inlined(
    function: Callable[..., None], signature: Sequence[tf.TensorSpec]
) -> Callable[..., object]:
    """A traced function that stays one op in each graph that calls it."""
    options = {"autograph": False, "experimental_attributes": {"_noinline": True}}
    return tf.function(function, signature, **options).get_concrete_function()


def is_recorded(tensors: list[tf.Tensor]) -> bool:
    """Whether a gradient tape that is open now follows any of `tensors`."""
    return should_record_backprop(tensors)


def under_tape() -> bool:
    """Whether any gradient tape is open."""
    return could_possibly_record()


def keep_alive_with_graph(value: object) -> None:
    """Keeps `value` for as long as the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    graph.kept_alive = [*getattr(graph, "kept_alive", []), value]


def keras_mask(tensor: object) -> tf.Tensor | None:
    """The mask that a Keras layer attached to its output, or None."""
    return getattr(tensor, "_keras_mask", None)


def set_keras_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    """Attaches `mask` as a Keras layer would, unless it is None."""
    if mask is not None:
        tensor._keras_mask = mask


def is_keras_softmax(tensor: object) -> bool:
    """Whether `tensor` comes straight from a Keras softmax or sigmoid."""
    return hasattr(tensor, "_keras_logits")


def lower_is_better(metric: keras.Metric) -> None:
    """Tells the callbacks that monitor `metric` which way is an improvement."""
    metric._direction = "down"


def higher_is_better(metric: keras.Metric) -> None:
    """The opposite of `lower_is_better`."""
    metric._direction = "up"


def rename_metric(metric: keras.Metric, name: str) -> None:
    """Changes the key under which `metric` is logged."""
    metric.name = name


def function_of(metric: keras.metrics.MeanMetricWrapper) -> functools.partial[tf.Tensor]:
    """The function whose mean `metric` takes, with its options."""
    return functools.partial(metric._fn, **metric._fn_kwargs)


def as_compiled(metrics: list[keras.Metric]) -> list[keras.Metric]:
    """`metrics` in the container where the callbacks that monitor them look."""
    if not metrics:
        return []
    container = CompileMetrics(metrics, None)
    container.build(tf.zeros([]), tf.zeros([]))
    return [container]


def unwrap_variable(value: Structure | keras.Variable) -> Structure | tf.Variable:
    """The `tf.Variable` behind a `keras.Variable`; anything else unchanged."""
    if not isinstance(value, keras.Variable):
        return value
    # Inside a mixed-precision layer `.value` casts the whole table, and the gradient turns dense.
    stored = value._value
    return stored if stored is not None and stored.dtype.name != value.dtype else value.value


def shards_of(value: object) -> list[object]:
    """The parts of a sharded or partitioned variable; anything else as its only part."""
    return list(value) if isinstance(value, ShardedVariableMixin | PartitionedVariable) else [value]


def layers_of(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and all layers inside it, once each. Saved ties rely on the depth-first order."""

    def walk(layer: keras.Layer) -> Iterator[keras.Layer]:
        yield layer
        for child in layer._layers:
            yield from walk(child)

    return list({id(found): found for found in walk(layer)}.values())


def set_untracked(layer: keras.Layer, name: str, value: object) -> None:
    """Sets an attribute whose variables Keras does not count among those of `layer`."""
    object.__setattr__(layer, name, value)


def parts_of(layer: keras.Layer) -> list[keras.Layer]:
    """`layers_of` without the input layers, which a `Sequential` gains as it is built or loaded."""
    return [x for x in layers_of(layer) if not isinstance(x, keras.layers.InputLayer)]


def mask_dropping_layers(body: keras.Layer) -> list[keras.Layer]:
    """In Keras 3.16 these layers compute their output's mask, but a flag has it thrown away."""
    kinds = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed
    return [layer for layer in layers_of(body) if isinstance(layer, kinds)]


def pass_masks_on(body: keras.Layer) -> None:
    """Sets that flag."""
    for layer in mask_dropping_layers(body):
        layer.supports_masking = True


class _Intercepted:
    """Stands in for a layer's method. Each replica has a thread, and so its own interceptors."""

    def __init__(self, layer: keras.Layer, name: str) -> None:
        self.layer, self.name, self.method = layer, name, getattr(layer, name)
        self.was_patched = name in vars(layer)
        self.interceptors: list[tuple[int, Interceptor]] = []
        functools.update_wrapper(self, self.method, updated=())

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        method = self.method
        for thread, interceptor in list(self.interceptors):
            if thread == threading.get_ident():
                method = functools.partial(interceptor, self.layer, method)
        return method(*args, **kwargs)


@contextlib.contextmanager
def _intercepting(
    methods: Iterable[tuple[keras.Layer, str]], interceptor: Interceptor
) -> Iterator[None]:
    entry, patches = (threading.get_ident(), interceptor), []
    for layer, name in dict.fromkeys(methods):
        if not isinstance(vars(layer).get(name), _Intercepted):
            vars(layer)[name] = _Intercepted(layer, name)
        patches.append(vars(layer)[name])
        patches[-1].interceptors.append(entry)
    try:
        yield
    finally:
        for patch in patches:
            patch.interceptors.remove(entry)
            if not patch.interceptors:
                del vars(patch.layer)[patch.name]
                vars(patch.layer).update({patch.name: patch.method} if patch.was_patched else {})


def intercepting_calls(
    layers: Sequence[keras.Layer], interceptor: Interceptor
) -> contextlib.AbstractContextManager[None]:
    """In this thread, `interceptor(layer, call, *args, **kwargs)` runs in place of each call."""
    methods = ((x, "quantized_call" if x.quantization_mode else "call") for x in layers)
    return _intercepting(methods, interceptor)


def without_remat(layers: Sequence[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    """In this thread, layers that were made in a `RematScope` run as if they were not."""
    methods = ((layer, "rematerialized_call") for layer in layers)
    return _intercepting(methods, lambda layer, method, call, /, *args, **kwargs: call)


class GraphCall(NamedTuple):
    """One call of a layer in a functional model. The arguments hold symbolic tensors."""

    layer: keras.Layer
    args: Sequence[object]
    kwargs: Mapping[str, object]


def graph_of(layer: keras.Layer) -> keras.Model | None:
    """The functional model that is all that a call of `layer` runs, if there is one."""
    if type(layer).call is keras.Sequential.call:
        return layer._functional
    return layer if type(layer).call is Functional.call else None


def calls_in(graph: keras.Model) -> list[GraphCall]:
    """Those of a functional model, from its outputs back to its inputs."""
    nodes = [node for _, level in sorted(graph._nodes_by_depth.items()) for node in level]
    calls = [GraphCall(x.operation, x.arguments.args, x.arguments.kwargs) for x in nodes]
    return [call for call in calls if isinstance(call.layer, keras.Layer)]


def first_argument(args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The inputs of an intercepted call, which may come by name."""
    return next(iter([*args, *kwargs.values()]), None)


def loss_weights_of(model: keras.Model) -> Nested:
    """Those of a compiled model. Its public config fails if the optimiser has none."""
    return model._compile_config.config["loss_weights"]


def step_function_of(
    model: keras.Model, step: Callable[[Nested], Structure]
) -> Callable[[Iterator[Nested]], Structure]:
    """A new function that runs `step` on an iterator's batches, as the model is compiled to."""
    return model._make_function(step)


class SignatureHook:
    """Replaces a private part of `keras.Model`. Needs `_serving_signature`."""

    @property
    def _default_save_signature(self: keras.Model) -> Callable[[Nested], tf.Tensor]:
        """Every SavedModel traces this. Keras's own takes a subclassed model's ids for floats."""
        return tf.function(lambda inputs: self(inputs), input_signature=self._serving_signature())


class ExportHook:
    """Extends a private part of `keras.Model`. Needs `_unsaved_variables`."""

    def _trackable_children(
        self: keras.Model, save_type: str = "checkpoint", **kwargs: object
    ) -> dict[str, object]:
        """A SavedModel must own each variable that its functions use, and a checkpoint need not."""
        children = keras.Model._trackable_children(self, save_type, **kwargs)
        return children | self._unsaved_variables() if save_type == "savedmodel" else children


class BuildHook:
    """Replaces a private part of `keras.Model`. Needs `_build_for` and `_kept_table`."""

    def _maybe_symbolic_build(
        self: keras.Model, iterator: EpochIterator | None = None, data_batch: Nested = None
    ) -> None:
        """Keras averages the replicas' first batches: not with unequal lengths, or workers."""
        if iterator is not None:
            _between_epochs(iterator, self._kept_table.release)
        if self._distribute_strategy is None:
            return
        if not self.built and iterator is not None:
            batches = next(iter(iterator))[-1]
            data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        if not self.built:
            with self.distribute_strategy.scope():
                self._build_for(keras.utils.unpack_x_y_sample_weight(data_batch)[0])


def _between_epochs(epochs: EpochIterator, before_users_code: Callable[[], None]) -> None:
    """Precedes a `PyDataset`'s hooks, and has each epoch run to the end of its data.

    With data of unknown length, Keras stops each epoch at the length of the first.
    """
    adapter = epochs.data_adapter

    def around(hook: Callable[[], None]) -> None:
        if hasattr(adapter, "py_dataset"):
            before_users_code()
        hook()
        if epochs.steps_per_epoch is None:
            epochs._num_batches = adapter.num_batches

    for name in ("on_epoch_begin", "on_epoch_end"):
        setattr(adapter, name, functools.partial(around, getattr(adapter, name)))


class CheckpointHook:
    """Extends a private part of `keras.Layer`."""

    def _lookup_dependency(self: keras.Layer, name: str, *args: object) -> object:
        """What a TensorFlow checkpoint restores the attribute `name` into."""
        found = keras.Layer._lookup_dependency(self, name, *args)
        return former_variable(self, name) if found is None else found


class OptimizerHooks:
    """Replaces private parts of an optimiser's `apply`.

    Needs `_check_gradients`, `_prepare`, `_begin_updates` and `_update_average`. Every method here
    overrides one of Keras's, and a test holds it to that.
    """

    def _backend_apply_gradients(
        self: keras.Optimizer, grads: list[Gradient], trainable_variables: list[Variable]
    ) -> None:
        self._check_gradients(grads, trainable_variables)
        keras.Optimizer._backend_apply_gradients(self, grads, trainable_variables)

    def _clip_gradients(self: keras.Optimizer, grads: list[Gradient]) -> list[Gradient]:
        """Keras clips each replica's share, repeated rows and all, and may make it dense."""
        return self._prepare(grads)

    def _backend_update_step(
        self: keras.Optimizer,
        grads: list[Gradient],
        trainable_variables: list[Variable],
        learning_rate: tf.Tensor,
    ) -> None:
        """`update_step` gets all that follows from the learning rate, computed once."""
        rates = self._begin_updates(grads, trainable_variables, learning_rate)
        keras.Optimizer._backend_update_step(self, grads, trainable_variables, rates)

    def _all_reduce_sum_gradients(self, grads_and_vars: Structure) -> Structure:
        """`_prepare` has summed them."""
        return grads_and_vars

    def _apply_weight_decay(self, variables: list[Variable]) -> None:
        """Keras rewrites every row, so `update_step` takes this over."""

    def _update_model_variables_moving_average(
        self: keras.Optimizer, trainable_variables: list[Variable]
    ) -> None:
        """Keras averages in the variable's type, where half precision rounds the change away."""
        averages = self._model_variables_moving_average
        for variable, average in zip(trainable_variables, averages, strict=True):
            if average is not None:
                self._update_average(average, variable)


def learning_rate_of(optimizer: keras.Optimizer) -> object:
    """The schedule or function itself. The public attribute gives its present value."""
    return optimizer._learning_rate


def finalize_within(
    optimizer: keras.Optimizer, scope: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """From now on, the optimiser gives variables their averages inside a new `scope()`."""
    finalize = optimizer.finalize_variable_values

    def within(var_list: Sequence[Variable]) -> None:
        with scope():
            finalize(var_list)

    optimizer.finalize_variable_values = within


def variables_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Those that the optimiser was built for."""
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each variable of a built optimiser that has an average for `use_ema`, with that average."""
    averages = getattr(optimizer, "_model_variables_moving_average", ())
    pairs = zip(variables_of(optimizer), averages, strict=False)
    return [(variable, average) for variable, average in pairs if average is not None]


def variable_index(optimizer: keras.Optimizer, variable: Variable) -> int:
    """The position in `build` of a variable, or of the one that it is a replica's copy of."""
    return optimizer._get_variable_index(variable)


def has_weight_decay(optimizer: keras.Optimizer, variable: Variable) -> bool:
    """Whether there is weight decay, and `exclude_from_weight_decay` left it to `variable`."""
    original = optimizer._trainable_variables[variable_index(optimizer, variable)]
    return bool(optimizer.weight_decay) and not is_excluded_from_decay(optimizer, original)


def is_excluded_from_decay(optimizer: keras.Optimizer, variable: Variable) -> bool:
    """Whether `exclude_from_weight_decay` named `variable`. The optimiser need not be built."""
    # Where Keras has the first method, the second knows only the variables of `build`.
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return optimizer._is_excluded_from_weight_decay(variable)
    return not optimizer._use_weight_decay(variable)
