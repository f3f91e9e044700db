"""These fail if a private API that the library relies on moves."""

import concurrent.futures

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.framework.config import disable_op_determinism

import sampled_seq_loss as ssl
from sampled_seq_loss.base import private_apis
from tests.models.conversion import user_models
from tests.small_models import make_data
from tests.support import MODES, make_batch, mirrored, run


@pytest.mark.parametrize("mode", MODES)
def test_in_xla_also_in_a_nested_function(mode):
    nested = tf.function(private_apis.in_xla)
    assert bool(run(mode, nested)) == (mode == "xla")


def test_a_trace_from_outside_xla_fails_to_compile_and_does_not_abort():
    batch = make_batch()
    traced = tf.function(lambda y: ssl.sampled_softmax_loss(y, *batch.inputs[1:], num_sampled=3))
    traced(tf.constant(batch.labels))
    with pytest.raises(tf.errors.InvalidArgumentError, match="unsupported operations"):
        tf.function(lambda y: traced(y), jit_compile=True)(tf.constant(batch.labels))


def test_keras_mask():
    hidden = keras.layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert private_apis.keras_mask(hidden).numpy().tolist() == [[True, False]]


def test_set_keras_mask():
    steps = tf.constant([[[1.0], [5.0]]])
    private_apis.set_keras_mask(steps, tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(steps).numpy().tolist() == [[1.0]]


def test_unwrap_variable():
    assert isinstance(private_apis.unwrap_variable(keras.Variable(np.ones(2))), tf.Variable)


def test_a_sharded_variable():
    batch = make_batch()
    table = ShardedVariable([tf.Variable(part) for part in np.split(batch.table, 2)])
    assert len(private_apis.shards_of(table)) == 2
    expected = ssl.full_softmax_loss(*batch.inputs[:3])
    assert float(ssl.full_softmax_loss(*batch.inputs[:2], table)) == pytest.approx(float(expected))


def test_a_partitioned_variable_in_a_session():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        table = v1.get_variable(
            "table",
            [10, 3],
            initializer=tf.zeros_initializer(),
            partitioner=v1.fixed_size_partitioner(3),
        )
        assert len(private_apis.shards_of(table)) == 3
        inputs = [[1, 9]], tf.ones([1, 2, 3]), table
        sampler = ssl.UnigramSampler(np.ones(10))
        sampled = ssl.sampled_softmax_loss(*inputs, num_sampled=4, sampler=sampler)
        session.run(v1.global_variables_initializer())
        assert session.run(ssl.full_softmax_loss(*inputs)) == pytest.approx(np.log(10))
        assert np.log(3) <= session.run(sampled) <= np.log(5) + 1e-6


def test_layers_of_is_depth_first_and_lists_a_shared_layer_once():
    first, shared, last = (keras.layers.Identity() for _ in range(3))
    inner = keras.Sequential([first, shared])
    outer = keras.Sequential([inner, last, shared])
    assert private_apis.layers_of(outer) == [outer, inner, first, shared, last]


def hooks_of(mixin):
    return [name for name in vars(mixin) if not name.startswith("__")]


def fit(model, folder):
    model.compile("sgd", run_eagerly=True)
    model.train_on_batch(*make_data())


def restore(model, folder):
    checkpoint = tf.train.Checkpoint(model=model)
    checkpoint.read(checkpoint.write(folder / "state"))


@pytest.mark.parametrize(
    ("mixin", "use"),
    [
        (private_apis.SignatureHook, tf.saved_model.save),
        (private_apis.ExportHook, tf.saved_model.save),
        (private_apis.BuildHook, fit),
        (private_apis.CheckpointHook, restore),
    ],
    ids=lambda x: x.__name__,
)
def test_keras_still_calls_the_hooks_that_a_model_replaces(mixin, use, monkeypatch, tmp_path):
    (name,), calls = hooks_of(mixin), []
    hook = vars(mixin)[name]

    def counted(*args, **kwargs):
        calls.append(name)
        return getattr(hook, "fget", hook)(*args, **kwargs)

    monkeypatch.setattr(mixin, name, property(counted) if isinstance(hook, property) else counted)
    use(ssl.from_model(user_models.make("sequential")), tmp_path)
    assert calls and hasattr(keras.Model, name)


def test_the_calls_of_a_graph_come_from_its_outputs_back():
    first, last = keras.layers.Dense(2), keras.layers.Dense(3)
    graph = private_apis.graph_of(keras.Sequential([keras.Input([1]), first, last]))
    calls = private_apis.calls_in(graph)
    assert [call.layer for call in calls[:2]] == [last, first]
    assert calls[0].args[0].shape == (None, 2) and private_apis.graph_of(graph) is graph
    assert private_apis.graph_of(user_models.make("subclassed")) is None


def test_without_remat_a_layer_runs_once():
    calls, x = [], tf.constant([[1.0]])
    with keras.RematScope("full"):
        layer = keras.layers.Activation(lambda x: (calls.append(1), x * x)[1])
    for layers, count in [([], 2), ([layer], 1)]:
        calls.clear()
        with tf.GradientTape() as tape, private_apis.without_remat(layers):
            tape.watch(x)
            y = layer(x)
        assert tape.gradient(y, x) == 2 and len(calls) == count


def test_the_call_of_a_quantised_layer_is_intercepted():
    layer = keras.layers.Dense(1)
    layer.build([None, 1])
    user_models.quantise(layer)
    with private_apis.intercepting_calls([layer], lambda _, call, x, **kwargs: x * 7):
        assert layer(tf.ones([1, 1])) == 7


@pytest.mark.parametrize("name", hooks_of(private_apis.OptimizerHooks))
def test_keras_still_calls_the_hooks_that_row_adam_replaces(name, monkeypatch):
    assert hasattr(keras.optimizers.Adam, name)
    hook, calls = getattr(private_apis.OptimizerHooks, name), []

    def counted(*args):
        calls.append(name)
        return hook(*args)

    monkeypatch.setattr(private_apis.OptimizerHooks, name, counted)
    ssl.RowAdam(use_ema=True).apply([tf.ones([2])], [keras.Variable([1.0, 2.0])])
    assert calls == [name]


def test_row_adam_overrides_no_private_method_outside_the_hooks():
    for kind in ssl.RowAdam, ssl.RowLossScaleOptimizer:
        private = [name for name in hooks_of(kind) if name.startswith("_")]
        methods = [name for name in private if callable(getattr(kind, name))]
        assert [name for name in methods if hasattr(keras.optimizers.Adam, name)] == []


def test_wants_determinism():
    assert not private_apis.wants_determinism()
    tf.config.experimental.enable_op_determinism()
    try:
        assert private_apis.wants_determinism()
    finally:
        disable_op_determinism()


def test_a_function_that_is_never_inlined():
    function = private_apis.never_inlined(lambda x: None, [tf.TensorSpec([])])
    assert function.function_def.attr["_noinline"].b


def test_under_tape():
    with tf.GradientTape():
        assert private_apis.under_tape()
    assert not private_apis.under_tape()


def test_variable_index_and_weight_decay():
    variables = [keras.Variable(np.ones(2), name=name) for name in ("kernel", "bias")]
    optimizer = keras.optimizers.Adam(weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(variables)
    assert [private_apis.variable_index(optimizer, x) for x in variables] == [0, 1]
    assert [private_apis.has_weight_decay(optimizer, x) for x in variables] == [True, False]


def test_learning_rate_of_gives_the_schedule_itself():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert private_apis.learning_rate_of(keras.optimizers.SGD(schedule)) is schedule


@pytest.mark.parametrize("use_ema", [False, True])
def test_moving_averages(use_ema):
    variable, optimizer = keras.Variable([1.0]), keras.optimizers.SGD(0.5, use_ema=use_ema)
    optimizer.apply([tf.ones([1])], [variable])
    found = [(x is variable, mean.numpy()) for x, mean in private_apis.moving_averages(optimizer)]
    assert found == [(True, 0.5)] * use_ema


@pytest.mark.parametrize(
    "mark, best", [(private_apis.higher_is_better, 2), (private_apis.lower_is_better, 1)]
)
def test_callbacks_know_which_way_a_marked_metric_improves(mark, best):
    metric = keras.metrics.MeanMetricWrapper(lambda _, predicted: predicted, name="mine")
    stopping = keras.callbacks.EarlyStopping("mine", patience=5)
    mark(metric)
    model = keras.Sequential([keras.Input([1]), keras.layers.Identity()])
    model.compile(loss="mse", metrics=[metric])
    model.compute_metrics(None, tf.ones([1, 1]), tf.ones([1, 1]))
    stopping.set_model(model)
    stopping.on_train_begin()
    for epoch in 1, 2:
        stopping.on_epoch_end(epoch, {"mine": epoch})
    assert stopping.best == best


def test_function_of_a_metric_has_its_options():
    metric = keras.metrics.MeanMetricWrapper(lambda y, logits, scale: y * scale, scale=3)
    assert private_apis.function_of(metric)(2, None) == 6


def test_set_untracked():
    layer, other = keras.layers.Identity(), keras.layers.Embedding(3, 2)
    other.build(None)
    private_apis.set_untracked(layer, "other", other)
    assert layer.other is other and layer.weights == []


def test_pass_masks_on():
    embed = keras.layers.Embedding(3, 2, mask_zero=True)
    recurrent = keras.layers.GRU(2, return_sequences=True)
    private_apis.pass_masks_on(recurrent)
    hidden = recurrent(embed(np.array([[1, 0]])))
    assert private_apis.keras_mask(hidden).numpy().tolist() == [[True, False]]


def test_intercepting_calls_ends_with_its_block():
    layer = keras.layers.ReLU()
    with private_apis.intercepting_calls([layer], lambda _, call, x: call(x) + 1):
        with private_apis.intercepting_calls([layer], lambda _, call, x: call(x) * 2):
            assert layer(tf.constant(3.0)) == 8
        assert layer(tf.constant(3.0)) == 4
    assert layer(tf.constant(3.0)) == 3 and "call" not in vars(layer)


def test_each_thread_intercepts_its_own_calls():
    """Replicas take turns, so one may leave its block while another is still in its own."""
    layer, x = keras.layers.ReLU(), tf.constant(3.0)
    theirs = private_apis.intercepting_calls([layer], lambda _, call, x: call(x) * 2)
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        with private_apis.intercepting_calls([layer], lambda _, call, x: call(x) + 1):
            assert other.submit(layer, x).result() == 3
            other.submit(theirs.__enter__).result()
            assert layer(x) == 4
        assert other.submit(layer, x).result() == 6
        other.submit(theirs.__exit__, None, None, None).result()
    assert "call" not in vars(layer)


def test_in_update():
    with mirrored().scope():
        variable, seen = tf.Variable(0.0), []
        mirrored().extended.update(variable, lambda _: seen.append(private_apis.in_update()))
        assert seen == [True, True] and not private_apis.in_update()


def test_is_recorded():
    followed, other = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(followed)
        assert private_apis.is_recorded([other, followed * 2])
        assert not private_apis.is_recorded([other, tf.stop_gradient(followed)])
    assert not private_apis.is_recorded([followed])
