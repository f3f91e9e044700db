"""A converted model against the same model, run and trained by Keras and TensorFlow alone."""

import json
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import sampled_seq_loss as ssl
from sampled_seq_loss.models.conversion import trunk
from tests.models.conversion import user_models
from tests.models.conversion.user_models import ENDING_IN_SOFTMAX, MODELS, H, V, inputs_for, make
from tests.small_models import make_data, numpy_losses
from tests.support import assert_all_close, mirrored

X, Y = make_data()
REAL = X != 0
each_model = pytest.mark.parametrize("name", MODELS)


def own_loss(name, model):
    """Over the real tokens, from the model's own output."""
    outputs = model(keras.tree.map_structure(tf.constant, inputs_for(name, X)))
    logits = tf.math.log(outputs) if name in ENDING_IN_SOFTMAX else outputs
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(Y, logits)
    return tf.reduce_mean(losses[REAL]) + sum(model.losses)


def compiled(model, optimizer=None, num_sampled=V, metrics=None, **options):
    trainer = ssl.from_model(model, num_sampled, seed=0, **options)
    trainer.compile(optimizer or keras.optimizers.SGD(0.5), metrics=metrics, run_eagerly=True)
    return trainer


@each_model
def test_converting_changes_no_logit(name):
    model, x = make(name), inputs_for(name, X)
    before, weights = model(x).numpy(), model.get_weights()
    trainer = compiled(model)
    assert isinstance(trainer, ssl.SequenceModel) and trainer.to_model() is model
    np.testing.assert_array_equal(model(x), before)
    assert_all_close(model.get_weights(), weights, 0)
    assert not any("call" in vars(layer) for layer in model._flatten_layers())

    np.testing.assert_array_equal(trainer(x), before)
    ending = tf.nn.softmax if name in ENDING_IN_SOFTMAX else tf.identity
    ending = tf.nn.log_softmax if name == "bias afterwards" else ending
    logits = trainer.head(trainer(x, logits=False))
    assert_all_close([ending(logits).numpy()[REAL]], [before[REAL]], 1e-5)
    assert trainer.evaluate(x, Y, verbose=0) == pytest.approx(float(own_loss(name, model)), 1e-5)


@each_model
def test_an_exact_step_is_that_of_the_model_itself(name):
    model, twin = make(name), make(name)
    compiled(model).fit(inputs_for(name, X), Y, epochs=2, shuffle=False, verbose=0)

    optimizer = keras.optimizers.SGD(0.5)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = own_loss(name, twin)
        optimizer.apply(tape.gradient(loss, twin.trainable_weights), twin.trainable_weights)
    assert_all_close(model.get_weights(), twin.get_weights(), 2e-5)
    assert own_loss(name, model) != own_loss(name, make(name))


@pytest.mark.parametrize("name", ["sequential", "subclassed", "encoder and decoder"])
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_sampled_step_changes_few_columns(name, jit_compile):
    model = make(name)
    trainer = ssl.from_model(model, 3)
    trainer.compile(ssl.RowAdam(0.1), jit_compile=jit_compile)
    kernel, expected = trainer.head.embeddings.numpy(), float(own_loss(name, model))
    history = trainer.fit(inputs_for(name, X), Y, shuffle=False, verbose=0).history
    assert history["loss"][0] == pytest.approx(expected, 1e-5)
    changed = np.any(trainer.head.embeddings.numpy() != kernel, 1)
    assert changed[Y[REAL]].all() and changed.sum() == len(set(Y[REAL])) + 3


def test_one_label_for_each_sequence():
    model = keras.Sequential([user_models.ids(), user_models.embedding(), layers.SimpleRNN(H)])
    model.add(layers.Dense(V, "softmax"))
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], run_eagerly=True)
    labels = model(X).numpy().argmax(-1) * [1, 1, 1, 0]
    actual = compiled(model, metrics=["accuracy"]).evaluate(X, labels, verbose=0)
    assert_all_close(actual, model.evaluate(X, labels, verbose=0), 1e-5)


def test_a_sequential_that_its_first_batch_built_takes_any_length():
    model = keras.Sequential([user_models.embedding(), layers.Dense(V)])
    model(X[:1, :2])
    expected = numpy_losses(model(X).numpy(), Y)[REAL].mean()
    assert compiled(model).evaluate(X, Y, verbose=0) == pytest.approx(expected, 1e-5)


def test_the_ignore_class_of_the_compiled_loss_carries_over():
    model = keras.Sequential([user_models.ids(), layers.Embedding(V, H), layers.Dense(V)])
    model.compile(loss=[keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)])
    expected = numpy_losses(model(X).numpy(), Y)
    assert compiled(model).evaluate(X, Y, verbose=0) == pytest.approx(expected[REAL].mean(), 1e-5)
    unmasked = compiled(model, ignore_class=None).evaluate(X, Y, verbose=0)
    assert unmasked == pytest.approx(expected.mean(), 1e-5)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_mask_is_the_targets_even_if_the_example_does_not_show_it(steps):
    name, example = "encoder and decoder", np.ones([1, steps], np.int32)
    model = make(name)
    actual = compiled(model, example=(example, example)).evaluate(inputs_for(name, X), Y)
    assert actual == pytest.approx(float(own_loss(name, model)), 1e-5)


def test_converting_leaves_the_state_of_the_model_alone():
    model = user_models.ending_in(layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(V))
    before = [x.numpy() for x in model.variables]
    trainer = compiled(model)
    assert_all_close([x.numpy() for x in model.variables], before, 0)
    trainer.fit(X, Y, verbose=0)
    assert model.layers[2].moving_mean.numpy().any()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "bfloat16", "float64"])
@pytest.mark.parametrize("name", ["sequential", "bias afterwards"])
def test_type_policies_are_kept(policy, name):
    keras.config.set_dtype_policy(policy)
    try:
        model = make(name)
    finally:
        keras.config.set_dtype_policy("float32")
    x, dtypes = inputs_for(name, X), [x.dtype for x in model.weights]
    trainer = compiled(model, ssl.RowAdam(0.05), num_sampled=8)
    assert isinstance(trainer.optimizer, ssl.RowLossScaleOptimizer) == (policy == "mixed_float16")
    before = trainer.evaluate(x, Y, verbose=0)
    assert before == pytest.approx(float(own_loss(name, make(name))), 0.02)
    trainer.fit(x, Y, epochs=6, verbose=0)
    assert own_loss(name, model) < before - 0.2
    assert [x.dtype for x in model.weights] == dtypes


def test_freezing_and_lora_after_the_conversion_count():
    model = make("frozen")
    trainer, last = compiled(model), model.layers[-1]
    for trainable in (True, False):
        last.trainable, before = trainable, last.kernel.numpy()
        trainer.compile("sgd", run_eagerly=True)
        trainer.fit(X, Y, verbose=0)
        assert np.any(last.kernel.numpy() != before) == trainable

    last.trainable = True
    last.enable_lora(2)
    trainer.compile(keras.optimizers.SGD(0.5), run_eagerly=True)
    trainer.fit(X, Y, verbose=0)
    assert last.lora_kernel_b.numpy().any()
    assert_all_close([trainer(X)], [model(X)], 1e-5)


@pytest.mark.parametrize("by", ["variable", "name"])
def test_a_kernel_that_is_spared_weight_decay_stays_so(by):
    def trained(train):
        model, optimizer = make("sequential"), keras.optimizers.SGD(0.5, weight_decay=0.5)
        spared = ([model.layers[-1].kernel], None) if by == "variable" else (None, ["kernel"])
        optimizer.exclude_from_weight_decay(*spared)
        train(model, optimizer)
        return model.get_weights()

    def by_keras(model, optimizer):
        with tf.GradientTape() as tape:
            loss = own_loss("sequential", model)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    actual = trained(lambda *parts: compiled(*parts).fit(X, Y, verbose=0))
    assert_all_close(actual, trained(by_keras), 1e-5)


def test_replicas_train_the_model_as_one_device_does():
    with mirrored().scope():
        model = make("sequential")
    trainer, alone = ssl.from_model(model, V), make("sequential")
    with mirrored().scope():
        trainer.compile(keras.optimizers.SGD(0.5), metrics=["accuracy"])
    trainer.fit(X, Y, verbose=0)
    compiled(alone).fit(X, Y, verbose=0)
    assert_all_close(model.get_weights(), alone.get_weights(), 1e-5)


@each_model
def test_a_saved_trainer_goes_on_as_it_would_have(name, tmp_path):
    x = inputs_for(name, X)
    trainer = compiled(make(name), ssl.RowAdam(0.1), num_sampled=4, metrics=["accuracy"])
    trainer.train_on_batch(x, Y)
    trainer.save(tmp_path / "trainer.keras")
    with keras.RematScope("full" if "remat" in name else None):  # No file holds that.
        loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    for each in (trainer, loaded):
        each.fit(x, Y, shuffle=False, verbose=0)
    assert_all_close([loaded.to_model()(x)], [trainer.to_model()(x)], 1e-5)
    assert_all_close(*(each.evaluate(x, Y, verbose=0) for each in (loaded, trainer)), 1e-5)


def test_the_trainer_exports_what_the_model_gives(tmp_path):
    model = make("sequential")
    compiled(model).export(tmp_path / "served", verbose=False)
    server = tf.saved_model.load(tmp_path / "served")
    assert_all_close([server.serve(X)], [model(X)], 1e-5)


def test_a_functional_model_is_cut_and_never_stopped(monkeypatch):
    trainer = compiled(make("nested"))
    monkeypatch.setattr(trunk, "_call_until", None)
    assert trainer.test_on_batch(X, Y) == pytest.approx(float(own_loss("nested", make("nested"))))


LOAD_WITHOUT_THE_LIBRARY = """
import json, sys
sys.modules["sampled_seq_loss"] = None
import keras, numpy as np
from tests.models.conversion import user_models
folder, x = sys.argv[1], np.array(json.loads(sys.argv[2]), "int32")
for name in sys.argv[3:]:
    model = keras.saving.load_model(f"{folder}/{name}.keras")
    np.save(f"{folder}/{name}.npy", model(user_models.inputs_for(name, x)))
"""


def test_the_trained_model_loads_where_the_library_is_missing(tmp_path):
    expected = {}
    for name in ("nested", "regularised", "subclassed"):
        model, x = make(name), inputs_for(name, X)
        checkpoint = ssl.PlainModelCheckpoint(tmp_path / f"{name}.keras")
        compiled(model, ssl.RowAdam(0.1), 4).fit(x, Y, callbacks=[checkpoint], verbose=0)
        expected[name] = model(x)

    body = user_models.ending_in()
    options = {"similarity": "cosine", "temperature": 0.1, "soft_cap": 5.0, "exclude": [4]}
    head = ssl.SampledSoftmax(V, 4, embeddings_regularizer="l2", **options)
    by_hand = ssl.SequenceModel(body, head)
    by_hand.to_model().save(tmp_path / "by hand.keras")
    expected["by hand"] = by_hand(X)

    arguments = [LOAD_WITHOUT_THE_LIBRARY, tmp_path, json.dumps(X.tolist()), *expected]
    root = pathlib.Path(__file__).parents[3]
    result = subprocess.run([sys.executable, "-c", *arguments], cwd=root, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    actual = [np.load(tmp_path / f"{name}.npy") for name in expected]
    assert_all_close(actual, expected.values(), 1e-5)
