"""The options of the public losses."""

import functools
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import LOSSES, MODES, assert_all_close, loss_and_gradients, make_batch, run


@pytest.mark.parametrize("num_sampled", [4, 5])
@pytest.mark.parametrize("implementation", ["fused", "tf.nn"])
def test_enough_samples_are_exactly_the_full_softmax(num_sampled, implementation):
    batch = make_batch(vocab_size=4, dtype=np.float32)
    options = {"num_sampled": num_sampled, "implementation": implementation}
    assert_all_close(
        loss_and_gradients("eager", ssl.sampled_softmax_loss, batch, **options),
        loss_and_gradients("eager", ssl.full_softmax_loss, batch),
        0,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["batch", "sequence"])
def test_training_may_be_a_tensor(mode, name):
    batch = make_batch()
    table, hidden = tf.Variable(batch.table), tf.Variable(batch.hidden)

    def step(training, loss=LOSSES[name]):
        with tf.GradientTape() as tape:
            value = loss(batch.labels, hidden, table, lengths=batch.lengths, training=training)
        gradients = tape.gradient(value, [hidden, table])
        # The norm would give away a row that is in a sparse gradient twice.
        return value, tf.linalg.global_norm(gradients), *map(tf.convert_to_tensor, gradients)

    traced = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    exact = step(None, lambda *xs, training, **options: ssl.full_softmax_loss(*xs, **options))
    assert_all_close(traced(tf.constant(True)), step(True))
    assert_all_close(traced(tf.constant(False)), exact)
    assert_all_close(step(False), exact)


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("name", ["full", "batch", "sequence"])
@pytest.mark.parametrize(
    ("dtype", "table_dtype"),
    [("float16", "float16"), ("bfloat16", "bfloat16"), ("float16", "float32")],
)
def test_half_precision_is_close_to_float64_and_sums_in_float32(mode, name, dtype, table_dtype):
    batch = make_batch(vocab_size=3000, hidden_size=8)
    half = batch.replace(
        hidden=tf.cast(batch.hidden, dtype).numpy(),
        table=tf.cast(batch.table, table_dtype).numpy(),
        bias=tf.cast(batch.bias, table_dtype).numpy(),
    )
    # The total, about 100,000, is beyond float16.
    options = {"weights": 1000.0, "reduction": "sum"}
    if name != "full":  # The default's draw follows the logits, so rounding may change it.
        options["sampler"] = ssl.LogUniformSampler()
    actual = loss_and_gradients(mode, LOSSES[name], half, **options)
    expected = loss_and_gradients("eager", LOSSES[name], batch, **options)
    assert [x.dtype.name for x in actual] == ["float32", dtype, table_dtype, table_dtype]
    for one, other in zip(actual, expected, strict=True):
        error = np.linalg.norm(one.astype(np.float64) - other) / np.linalg.norm(other)
        assert error < (0.03 if dtype == "bfloat16" else 0.004)


def test_tiny_float16_gradients_survive_under_xla():
    batch = make_batch(vocab_size=3000, dtype=np.float32)
    half = batch.replace(hidden=batch.hidden.astype(np.float16))
    actual = loss_and_gradients("xla", ssl.full_softmax_loss, half, normalizer=1e9)[2]
    expected = loss_and_gradients("eager", ssl.full_softmax_loss, batch, normalizer=1e9)[2]
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_temperature_can_be_learned(mode):
    batch, temperature = make_batch(), tf.Variable(0.7, dtype=tf.float64)

    def slope(labels):
        with tf.GradientTape() as tape:
            loss = ssl.full_softmax_loss(labels, *batch.inputs[1:], temperature=temperature)
        return tape.gradient(loss, temperature)

    def expected(value):
        return reference.full(*batch.inputs, np.ones((3, 4)), temperature=value[0]).mean()

    (numerical,) = reference.gradients(expected, np.array([0.7]))
    assert float(run(mode, slope, batch.labels)) == pytest.approx(numerical[0])


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", ["full", "batch", "sequence"])
def test_the_tape_may_be_outside_the_function(jit_compile, name):
    batch = make_batch()
    hidden, table = tf.Variable(batch.hidden), tf.Variable(batch.table)

    def loss():
        return LOSSES[name](batch.labels, hidden, table, lengths=batch.lengths)

    def gradients(function):
        with tf.GradientTape(persistent=True) as tape:
            value = function()
        return [tf.convert_to_tensor(tape.gradient(value, x)) for x in (hidden, table)]

    assert_all_close(gradients(tf.function(loss, jit_compile=jit_compile)), gradients(loss))


def test_a_saved_model_keeps_the_loss_and_its_checks(tmp_path):
    batch = make_batch(vocab_size=300)
    sampler = ssl.UnigramSampler(np.arange(300))
    module = tf.Module()
    module.table = tf.Variable(batch.table)

    def losses(labels, hidden):
        sampled = functools.partial(LOSSES["sequence"], sampler=sampler)
        return [loss(labels, hidden, module.table) for loss in (sampled, ssl.full_softmax_loss)]

    specs = [tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None, None, 3], tf.float64)]
    module.losses = tf.function(losses, specs)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_all_close(loaded.losses(batch.labels, batch.hidden), losses(batch.labels, batch.hidden))
    with pytest.raises(tf.errors.InvalidArgumentError, match="V=300"):
        loaded.losses(batch.labels + 300, batch.hidden)


def test_a_call_inside_a_mixed_precision_layer_keeps_the_gradient_sparse():
    class Head(keras.layers.Layer):
        def build(self, _):
            self.table = self.add_weight(shape=[1000, 3])

        def call(self, hidden, labels):
            return LOSSES["batch"](labels, hidden, self.table)

    batch, head = make_batch(dtype=np.float32), Head(dtype="mixed_float16")
    with tf.GradientTape() as tape:
        loss = head(tf.constant(batch.hidden), labels=tf.constant(batch.labels))
    assert isinstance(tape.gradient(loss, head.table), tf.IndexedSlices)


@pytest.mark.skipif(tf.__version__.startswith("2.16"), reason="it keeps a gradient's results too")
def test_a_traced_step_does_not_keep_its_table_alive():
    def train():
        batch = make_batch()
        table = tf.Variable(batch.table)

        @tf.function(autograph=False)
        def step(labels, hidden):
            with tf.GradientTape() as tape:
                loss = LOSSES["batch"](labels, hidden, table) + LOSSES["full"](
                    labels, hidden, table
                )
            return tape.gradient(loss, table)

        step.get_concrete_function(*map(tf.constant, batch.inputs[:2]))
        return weakref.ref(table.handle)

    handle = train()
    gc.collect()
    assert handle() is None
