"""These fail if a private API that the library relies on moves."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import sampled_seq_loss as ssl
from sampled_seq_loss.base import private_apis as _internals
from tests.support import MODES, make_batch, mirrored, run


@pytest.mark.parametrize("mode", MODES)
def test_in_xla_also_in_a_nested_function(mode):
    nested = tf.function(_internals.in_xla)
    assert bool(run(mode, nested)) == (mode == "xla")


def test_a_trace_from_outside_xla_fails_to_compile_and_does_not_abort():
    batch = make_batch()
    traced = tf.function(lambda y: ssl.sampled_softmax_loss(y, *batch.inputs[1:], num_sampled=3))
    traced(tf.constant(batch.labels))
    with pytest.raises(tf.errors.InvalidArgumentError, match="unsupported operations"):
        tf.function(lambda y: traced(y), jit_compile=True)(tf.constant(batch.labels))


def test_keras_mask():
    hidden = keras.layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert _internals.keras_mask(hidden).numpy().tolist() == [[True, False]]


def test_set_keras_mask():
    steps = tf.constant([[[1.0], [5.0]]])
    _internals.set_keras_mask(steps, tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(steps).numpy().tolist() == [[1.0]]


def test_unwrap_variable():
    assert isinstance(_internals.unwrap_variable(keras.Variable(np.ones(2))), tf.Variable)


def test_a_sharded_variable():
    batch = make_batch()
    table = ShardedVariable([tf.Variable(part) for part in np.split(batch.table, 2)])
    assert len(_internals.shards_of(table)) == 2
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
        assert len(_internals.shards_of(table)) == 3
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
    assert _internals.layers_of(outer) == [outer, inner, first, shared, last]


@pytest.mark.parametrize("name", ["_default_save_signature", "_maybe_symbolic_build"])
def test_keras_still_has_the_hooks_that_the_model_replaces(name):
    assert name in vars(_internals.ModelHooks) and hasattr(keras.Model, name)


@pytest.mark.parametrize(
    "name",
    [
        "_backend_apply_gradients",
        "_clip_gradients",
        "_all_reduce_sum_gradients",
        "_apply_weight_decay",
    ],
)
def test_keras_still_has_the_hooks_that_the_optimizer_replaces(name):
    assert name in vars(_internals.OptimizerHooks) and hasattr(keras.optimizers.Adam, name)


def test_in_update():
    with mirrored().scope():
        variable, seen = tf.Variable(0.0), []
        mirrored().extended.update(variable, lambda _: seen.append(_internals.in_update()))
        assert seen == [True, True] and not _internals.in_update()
