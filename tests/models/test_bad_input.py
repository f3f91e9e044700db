"""A step with bad input changes nothing, and says what was wrong."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.models import recording
from tests.small_models import H, V, make_data, make_model
from tests.support import assert_all_close

X, Y = make_data()
BAD_Y = np.where(np.arange(20).reshape(4, 5) == 11, V, Y)
BAD_LABEL = rf"`y` must be whole numbers in \[0, V\) with V={V}. Received: {V} at row 2, step 1"


def state_of(model):
    averages = [x for x in model.non_trainable_variables if "moving" in x.name]
    return [x.numpy() for x in (*model.trainable_variables, *model.optimizer.variables, *averages)]


@contextlib.contextmanager
def raises_and_keeps(model, message):
    before = state_of(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        yield
    assert_all_close(state_of(model), before, 0)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: ssl.RowAdam(0.1, weight_decay=0.1, gradient_accumulation_steps=2),
        lambda: keras.optimizers.Adam(0.1, use_ema=True),
        lambda: ssl.RowLossScaleOptimizer(keras.optimizers.SGD(0.1, momentum=0.9), 8.0),
    ],
    ids=["RowAdam", "Adam", "loss scaling"],
)
def test_a_bad_label_with_any_optimiser(optimizer):
    model = make_model(keras.layers.Dense(H), keras.layers.BatchNormalization(), tied=True)
    model.compile(optimizer(), jit_compile=True)
    model.train_on_batch(X, Y)
    with raises_and_keeps(model, BAD_LABEL):
        model.train_on_batch(X, BAD_Y)
    before = model.head.bias.numpy()
    assert np.isfinite(model.train_on_batch(X, Y)) and (model.head.bias.numpy() != before).any()


def test_each_kind_of_bad_input_has_the_message_that_it_has_without_xla():
    model = make_model(exclude=[5])
    model.compile(ssl.RowAdam(0.1), jit_compile=True)
    ones = np.ones(X.shape, np.float32)
    model.train_on_batch(X, Y, ones)
    for labels, weights, message in [
        (Y, np.where(BAD_Y == V, np.inf, ones), "must be finite. Received: inf at row 2, step 1"),
        (Y, -ones, r"must have a positive sum. Received: a sum of -11\.0"),
        (np.where(BAD_Y == V, 5, Y), ones, "not be in `exclude`. Received: 5 at row 2, step 1"),
    ]:
        with raises_and_keeps(model, message):
            model.train_on_batch(X, labels, weights)


def test_a_bad_step_in_the_middle_of_an_execution():
    model, twin = (make_model(num_sampled=V) for _ in range(2))
    model.compile(keras.optimizers.SGD(0.1), jit_compile=True, steps_per_execution=3)
    twin.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    batches = tf.data.Dataset.from_tensor_slices((np.stack([X] * 3), np.stack([Y, BAD_Y, Y])))
    with pytest.raises(tf.errors.InvalidArgumentError, match=BAD_LABEL):
        model.fit(batches, shuffle=False, verbose=0)
    for _ in range(2):
        twin.train_on_batch(X, Y)
    assert_all_close(state_of(model), state_of(twin), 1e-5)


def test_under_a_strategy_and_beside_the_nan_check():
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        plain = make_model()
        model = ssl.SequenceModel(plain.body, plain.head, check_finite=True)
        optimizer = ssl.RowAdam(0.1)
    model.compile(optimizer, jit_compile=True)
    model.fit(X, Y, shuffle=False, verbose=0)
    with raises_and_keeps(model, BAD_LABEL):
        model.fit(X, BAD_Y, shuffle=False, verbose=0)
    model.fit(X, Y, shuffle=False, verbose=0)
    assert model.jit_compile and int(optimizer.iterations) == 2


def test_a_guard_that_a_subclass_hides_in_a_branch():
    class Branching(ssl.SampledSoftmax):
        def loss(self, labels, hidden, **options):
            losses, tokens = super().loss(labels % V, hidden, **options)
            hidden_loss = tf.function(
                lambda: ssl.full_softmax_loss(labels, hidden, self.embeddings)
            )
            return losses, tokens.mark_invalid(tf.math.is_nan(hidden_loss()))

    model = ssl.SequenceModel(make_model().body, Branching(V, 8))
    model.compile("sgd", jit_compile=True)
    model.optimizer.build(model.trainable_variables)
    with raises_and_keeps(model, "compile the model with jit_compile=False"):
        model.train_on_batch(X, BAD_Y)


def test_a_bad_label_of_a_loss_that_the_body_adds():
    class Tagger(keras.layers.Layer):
        def build(self, shape):
            self.embed, self.table = keras.layers.Embedding(V + 1, H), self.add_weight((V, H))
            self.embed.build(shape)

        def call(self, ids):
            hidden = self.embed(ids)
            if isinstance(hidden, tf.Tensor):
                self.add_loss(ssl.full_softmax_loss(ids, hidden, self.table))
            return hidden

    model = ssl.SequenceModel(Tagger(), ssl.SampledSoftmax(V, 8))
    model.compile(ssl.RowAdam(0.1), jit_compile=True)
    model.train_on_batch(Y, Y)
    with raises_and_keeps(model, f"`labels` must be .* Received: {V} at row 2, step 1"):
        model.train_on_batch(BAD_Y, Y)


def test_an_input_id_past_the_end_of_an_embedding():
    model = make_model()
    model.compile(ssl.RowAdam(0.1), jit_compile=True)
    model.train_on_batch(X, Y)
    with raises_and_keeps(model, rf"looks up must be in \[0, {V}\). Received: {V}\."):
        model.train_on_batch(BAD_Y, Y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [(BAD_Y, Y, rf"looks up must be in \[0, {V}\). Received: {V}\.$"), (X, BAD_Y, BAD_LABEL)],
    ids=["input", "label"],
)
def test_a_compiled_evaluation_gives_no_figure(x, y, message):
    model = make_model()
    model.compile(metrics=[ssl.Perplexity(), "accuracy"], jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        model.evaluate(x, y, verbose=0)
    assert np.isfinite(model.evaluate(X, Y, verbose=0)).all()


@pytest.mark.parametrize("hashes", [False, True])
def test_the_ids_of_an_embeddings_subclass_are_checked_unless_it_takes_any(hashes):
    class Own(keras.layers.Embedding):
        def call(self, ids):
            return super().call(ids % V if hashes else ids) * 2

    body = keras.Sequential([keras.Input([None], dtype="int32"), Own(V, H)])
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(V))
    model.compile(jit_compile=True)
    if hashes:
        assert model.test_on_batch(BAD_Y, Y) == model.test_on_batch(BAD_Y % V, Y)
        return
    with pytest.raises(tf.errors.InvalidArgumentError, match="looks up must be in"):
        model.test_on_batch(BAD_Y, Y)


def test_a_fault_leaves_nothing_in_recurrent_states_or_for_a_later_call():
    recurrent = keras.layers.SimpleRNN(H, return_sequences=True, stateful=True)
    body = keras.Sequential([keras.Input([None, H], batch_size=len(X)), recurrent])
    model, good = ssl.SequenceModel(body, ssl.SampledSoftmax(V)), np.ones([*X.shape, H], "float32")
    model.compile("sgd", run_eagerly=True)
    for method in (model.train_on_batch, model.test_on_batch):
        with pytest.raises(tf.errors.InvalidArgumentError, match="met NaN"):
            method(good * np.nan, Y)
        assert np.isnan(model.train_step((good * np.nan, Y))["loss"])
        assert np.isfinite(method(good, Y))


def test_ids_are_checked_where_a_lookup_would_give_zeros(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(recording, "on_cpu", lambda: False)
    model = make_model()
    embed = model.body.layers[0]
    embed.call = lambda ids: tf.one_hot(ids, V) @ embed.embeddings
    model.compile("sgd", jit_compile=False)
    model.train_on_batch(X, Y)
    with raises_and_keeps(model, "looks up must be in"):
        model.train_on_batch(BAD_Y, Y)


@pytest.mark.parametrize("options", [{"run_eagerly": True}, {}, {"jit_compile": True}], ids=str)
def test_a_nan_among_the_features(options):
    layers = keras.layers.BatchNormalization(), keras.layers.Dense(H)
    model = ssl.SequenceModel(
        keras.Sequential([keras.Input([None, H]), *layers]), ssl.SampledSoftmax(V)
    )
    model.compile("adam", **options)
    good = np.random.default_rng(0).normal(size=[*X.shape, H])
    model.train_on_batch(good, Y)
    for method in (model.train_on_batch, model.test_on_batch):
        with raises_and_keeps(model, "met NaN or infinity.*check_finite=True"):
            method(np.where((BAD_Y == V)[..., None], np.nan, good), Y)
    assert np.isfinite(model.evaluate(good, Y, verbose=0))


def test_an_overflow_under_loss_scaling_is_no_error():
    model = make_model()
    model.compile(ssl.RowLossScaleOptimizer(ssl.RowAdam(), 2.0**127), run_eagerly=True)
    model.body.layers[0].embeddings.assign(model.body.layers[0].embeddings * 1e3)
    before = model.head.bias.numpy()
    assert np.isfinite(model.train_on_batch(X, Y))
    assert model.optimizer.scale_loss(1.0) == 2.0**126 and (model.head.bias.numpy() == before).all()


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_row_adam_skips_a_bad_step_of_your_own(mode):
    model, optimizer = make_model(), ssl.RowAdam(0.1, weight_decay=0.1, use_ema=True)

    def step(labels, factor):
        with tf.GradientTape() as tape:
            loss = model.head.loss(labels, model.body(X) * factor)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    states = []
    bad = (BAD_Y, 1.0) if mode == "xla" else (Y, np.nan)
    for labels, factor in [(Y, 1.0), bad, (Y, 1.0)]:
        step(tf.constant(labels, tf.int32), tf.constant(factor))
        states.append([x.numpy() for x in (*model.trainable_variables, *optimizer.variables)])
    assert_all_close(states[1], states[0], 0)
    assert optimizer.iterations == 2 and (states[2][0] != states[0][0]).any()


def test_without_xla_no_part_of_the_update_runs():
    model = make_model()
    model.compile(keras.optimizers.AdamW(0.1, weight_decay=0.5), jit_compile=False)
    model.train_on_batch(X, Y)
    with raises_and_keeps(model, BAD_LABEL):
        model.train_on_batch(X, BAD_Y)


def test_an_error_leaves_no_findings_for_a_later_step():
    body = keras.Sequential([keras.Input([None, H]), keras.layers.Dense(H)])
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8), check_finite=True)
    model.compile("sgd", jit_compile=True, steps_per_execution=2)
    good = np.ones([*X.shape, H], np.float32)

    def fit(inputs, labels):
        batches = tf.data.Dataset.from_tensor_slices((np.stack(inputs), np.stack(labels)))
        model.fit(batches, shuffle=False, verbose=0)

    with pytest.raises(tf.errors.InvalidArgumentError, match="Input 0: 80 NaN"):
        fit([good * np.nan, good], [Y, BAD_Y])
    fit([good, good], [Y, Y])
    assert int(model.optimizer.iterations) == 2
