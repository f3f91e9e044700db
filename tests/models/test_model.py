import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.metrics import token_metrics
from tests.small_models import (
    H,
    Translator,
    V,
    dense_step,
    make_data,
    make_model,
    numpy_logits,
    numpy_losses,
    weights_of,
)
from tests.support import MODES, assert_all_close

X, Y = make_data()
COMPILE = {"eager": {"run_eagerly": True}, "graph": {}, "xla": {"jit_compile": True}}
EAGER = COMPILE["eager"]


def evaluate(model, *data, **options):
    return model.evaluate(*data, verbose=0, return_dict=True, **options)


def exact_loss(model, x=X, y=Y):
    return numpy_losses(numpy_logits(model, x), y)[y > 0].mean()


def record_products(monkeypatch):
    """A list that gets the number of entries in each result of an eager `tf.matmul`."""
    sizes, matmul = [], tf.matmul

    def recording(*args, **kwargs):
        product = matmul(*args, **kwargs)
        if tf.executing_eagerly():
            sizes.append(product.shape.num_elements())
        return product

    monkeypatch.setattr(tf, "matmul", recording)
    return sizes


@pytest.mark.parametrize("mode", MODES)
def test_evaluate_is_exact_and_weighted_by_token(mode, monkeypatch):
    monkeypatch.setattr(token_metrics, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(token_metrics, "_MIN_TOKENS", 4)

    def label_logit(labels, logits):
        return tf.gather(logits, tf.cast(labels, tf.int32), batch_dims=1)

    model = make_model(label_smoothing=0.3, exclude=[0])
    logits = numpy_logits(model, X)
    logits[..., 0] = -np.inf
    y = np.where(np.arange(5) % 2, logits.argmax(-1), Y)  # Some are right.
    weights = np.random.default_rng(0).choice([0, 1, 5.0], X.shape)
    model.compile(
        metrics=[
            ssl.Perplexity(),
            ssl.Perplexity(ignore_class=17, name="known"),
            "accuracy",
            keras.metrics.SparseTopKCategoricalAccuracy(15, name="top"),
            label_logit,
        ],
        weighted_metrics=[ssl.Perplexity(), "accuracy"],
        **COMPILE[mode],
    )
    real = (X > 0) & (weights > 0)
    logits, labels, shares = logits[real], y[real], weights[real]
    losses, picked = numpy_losses(logits, labels), logits[np.arange(len(labels)), labels]
    right = logits.argmax(-1) == labels
    assert 0 < right.mean() < 1 and 17 in labels
    expected = {
        "loss": np.average(losses, weights=shares),
        "perplexity": np.exp(losses.mean()),
        "known": np.exp(losses[labels != 17].mean()),
        "accuracy": right.mean(),
        "top": ((logits > picked[:, None]).sum(1) < 15).mean(),
        "label_logit": picked.mean(),
        "weighted_perplexity": np.exp(np.average(losses, weights=shares)),
        "weighted_accuracy": np.average(right, weights=shares),
    }
    # The last batch is nothing but padding.
    data = [np.pad(array, [(0, 2), (0, 0)]) for array in (X, y, weights)]
    actual = evaluate(model, *data[:2], sample_weight=data[2], batch_size=2)
    assert actual == pytest.approx(expected, rel=1e-5)
    if mode == "eager":
        values = model.evaluate(X, y, sample_weight=weights, verbose=0)
        assert values == pytest.approx(list(expected.values()), rel=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_fit_makes_the_update_of_the_merged_sampled_gradient(mode):
    model, twin = (make_model(tied=True, seed=5) for _ in range(2))
    model.compile(keras.optimizers.Adam(0.1, global_clipnorm=0.1), **COMPILE[mode])
    history = model.fit(X, Y, epochs=2, shuffle=False, verbose=0).history

    optimizer, losses = keras.optimizers.Adam(0.1, global_clipnorm=0.1), []
    for step in range(2):
        with tf.GradientTape() as tape:
            arguments = Y, twin.body(X), twin.head.embeddings, twin.head.bias
            sampled = ssl.sampled_softmax_loss(*arguments, num_sampled=8, seed=[5, step])
        losses.append(ssl.full_softmax_loss(*arguments))
        gradients = tape.gradient(sampled, twin.trainable_variables)
        optimizer.apply(list(map(tf.convert_to_tensor, gradients)), twin.trainable_variables)
    assert_all_close([*history["loss"], *weights_of(model)], [*losses, *weights_of(twin)], 1e-4)


def test_fit_and_evaluate_never_build_the_logits(monkeypatch):
    """They would take 20 TB."""
    vocab_size, tokens = 5_000_000, 1_000_000
    body = keras.Sequential([keras.Input([None], dtype="int32"), keras.layers.Embedding(V, 1)])
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(vocab_size, 2, ignore_class=0))
    model.compile("sgd", metrics=["accuracy", ssl.Perplexity()], **EAGER)
    x = np.ones([1, tokens], np.int32)
    y = np.pad(x[:, :3], [(0, 0), (0, tokens - 3)])
    history = model.fit(x, x, validation_data=(x, y), verbose=0).history
    assert sorted(history) == ["loss", "val_accuracy", "val_loss", "val_perplexity"]
    assert history["val_loss"] == pytest.approx([np.log(vocab_size)], rel=0.01)

    # Three real tokens would fit as logits, and any small logits give ln V. So here are many
    # tokens and uneven logits, with the size of each matrix product noted.
    vocab_size, rng = 50_000, np.random.default_rng(0)
    model = ssl.SequenceModel(make_model().body, ssl.SampledSoftmax(vocab_size, 2))
    model.head.embeddings.assign(rng.normal(size=[vocab_size, H]))
    model.compile("sgd", metrics=["accuracy", ssl.Perplexity()], **EAGER)
    x = rng.integers(1, V, [4, 256])
    best = numpy_logits(model, np.arange(V)[None])[0].argmax(-1)
    y = np.where(rng.random(x.shape) < 0.5, best[x], rng.integers(vocab_size, size=x.shape))
    sizes = record_products(monkeypatch)
    history = model.fit(x, y, validation_data=(x, y), verbose=0).history
    assert sum(sizes) >= x.size * vocab_size, "The logits no longer come from tf.matmul."
    assert max(sizes) < x.size * vocab_size / 4

    logits = numpy_logits(model, np.arange(V)[None])[0]  # A row for each input id.
    loss = np.mean(np.logaddexp.reduce(logits, -1)[x] - logits[x, y])
    expected = [loss, np.exp(loss), np.mean(logits.argmax(-1)[x] == y)]
    actual = [history[f"val_{name}"][0] for name in ("loss", "perplexity", "accuracy")]
    assert actual == pytest.approx(expected, rel=1e-4) and 0 < expected[2] < 1


def test_predict_needs_no_labels():
    model = make_model()
    assert_all_close([model.predict(X, verbose=0)], [numpy_logits(model, X)], 1e-5)


def test_added_losses_and_frozen_layers():
    def make():
        dense = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
        model = make_model(dense=dense, num_sampled=V)
        model.body.layers[0].trainable = False
        return model

    model, twin = make(), make()
    model.compile(keras.optimizers.SGD(1.0), **EAGER)
    losses = model.fit(X, Y, epochs=2, verbose=0).history["loss"]
    expected = [dense_step(twin, keras.optimizers.SGD(1.0), X, Y) for _ in range(2)]
    assert_all_close([*losses, *weights_of(model)], [*expected, *weights_of(twin)], 1e-5)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: keras.layers.GRU(H, return_sequences=True),
        lambda: keras.layers.Bidirectional(keras.layers.LSTM(H // 2, return_sequences=True)),
    ],
    ids=["GRU", "Bidirectional"],
)
def test_mask_zero_reaches_the_loss_through_recurrent_layers(make_layer):
    model = make_model(make_layer(), keras.layers.Dense(H))
    model.compile(**EAGER)
    assert model.test_on_batch(X, np.where(X, Y, -1)) == pytest.approx(exact_loss(model), rel=1e-5)


def test_one_weight_a_sequence_and_one_label_a_sequence():
    weights = np.array([1.0, 0.0, 2.0, 7.0])
    model = make_model()
    model.compile(**EAGER)
    losses = numpy_losses(numpy_logits(model, X), Y)
    expected = np.average(losses, weights=(X > 0) * weights[:, None])
    assert model.test_on_batch(X, Y, weights) == pytest.approx(expected, rel=1e-5)

    model = make_model(keras.layers.GlobalAveragePooling1D())
    model.compile(**EAGER)
    expected = np.average(numpy_losses(numpy_logits(model, X), Y[:, 0]), weights=weights)
    assert model.test_on_batch(X, Y[:, 0], weights) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_ragged_data(mode):
    x, y = (tf.RaggedTensor.from_tensor(ids, padding=0) for ids in (X, Y))
    model, twin = (make_model(mask_zero=False, num_sampled=V) for _ in range(2))
    model.compile(keras.optimizers.SGD(1.0), **COMPILE[mode])
    history = model.fit(tf.data.Dataset.from_tensors((x, y)), verbose=0).history
    expected = dense_step(twin, keras.optimizers.SGD(1.0), X, Y)
    assert_all_close([*history["loss"], *weights_of(model)], [expected, *weights_of(twin)], 1e-5)
    assert_all_close([model.predict(x, verbose=0)], [numpy_logits(model, X)], 1e-5)


def test_a_body_may_ask_for_ragged_input():
    ids, embed = keras.Input([None], dtype="int32", ragged=True), keras.layers.Embedding(V, H)
    model = ssl.SequenceModel(keras.Model(ids, embed(ids)), ssl.SampledSoftmax(V))
    x, y = (tf.RaggedTensor.from_tensor(ids, padding=0) for ids in (X, Y))
    assert model(x).row_lengths().numpy().tolist() == [5, 1, 3, 2]
    model.compile(**EAGER)
    logits = embed(X).numpy() @ model.head.embeddings.numpy().T
    assert model.test_on_batch(x, y) == pytest.approx(numpy_losses(logits, Y)[Y > 0].mean())


def test_an_encoder_decoder_learns_with_callbacks():
    keras.utils.set_random_seed(0)
    source, target = (keras.Input([None], dtype="int32") for _ in range(2))
    state = keras.layers.GRU(16)(keras.layers.Embedding(V, 16, mask_zero=True)(source))
    embed = keras.layers.Embedding(V, 16, mask_zero=True)
    hidden = keras.layers.GRU(16, return_sequences=True)(embed(target), initial_state=state)
    model = ssl.SequenceModel(
        keras.Model([source, target], hidden), ssl.SampledSoftmax(V, 8, tie_to=embed)
    )
    model.compile(keras.optimizers.Adam(0.05), metrics=[ssl.Perplexity()], steps_per_execution=4)
    # Only the source tells the first label.
    words = np.arange(2, 10)[:, None]
    x = np.pad(words, [(0, 0), (0, 2)]), np.hstack([words * 0 + 1, words, words * 0])
    data = tf.data.Dataset.from_tensors((x, np.hstack([words, words * 0 + 1, words * 0])))
    stop = keras.callbacks.EarlyStopping("val_perplexity", min_delta=0.01, patience=2)
    history = model.fit(
        data.repeat(40), validation_data=data, epochs=30, callbacks=[stop], verbose=0
    )
    assert len(history.epoch) < 30
    assert history.history["val_perplexity"][-1] < 1.05


def test_a_subclassed_body_is_built_from_the_first_batch_and_knows_when_it_trains():
    body = Translator()
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8, tie_to=body.target))
    model.compile("adam")
    x = {"source": X[:, :2], "target": X}
    model.test_on_batch(x, Y)
    assert not body.norm.moving_mean.numpy().any()
    model.train_on_batch(x, Y)
    assert body.norm.moving_mean.numpy().any()


@pytest.fixture
def policy(request):
    keras.mixed_precision.set_global_policy(request.param)
    yield request.param
    keras.mixed_precision.set_global_policy("float32")


# Keras's own loss scaling and mixed-precision Embedding make gradients dense.
@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")
@pytest.mark.parametrize(
    ("policy", "mode"),
    [("mixed_float16", "graph"), ("mixed_float16", "xla"), ("mixed_bfloat16", "graph")],
    indirect=["policy"],
)
def test_mixed_precision(policy, mode):
    # The default sampler's draw follows the logits, so rounding might give the twin another.
    model = make_model(tied=True, seed=1, sampler=ssl.UniformSampler())
    keras.mixed_precision.set_global_policy("float32")
    twin = make_model(tied=True, seed=1, sampler=ssl.UniformSampler())
    start = weights_of(twin)
    for one, options in ((model, COMPILE[mode]), (twin, EAGER)):
        one.compile(keras.optimizers.SGD(0.1), **options)
        one.train_on_batch(X, Y)
    scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scaled == (policy == "mixed_float16")
    for before, one, other in zip(start, weights_of(model), weights_of(twin), strict=True):
        assert np.linalg.norm(one - other) < 0.05 * np.linalg.norm(other - before)
    assert model(X).dtype == tf.float32


def test_callbacks_know_which_way_a_metric_improves():
    model = compiled(metrics=["accuracy", "perplexity"])
    stops = [keras.callbacks.EarlyStopping(f"val_{name}") for name in ("accuracy", "perplexity")]
    model.fit(X, Y, validation_data=(X, Y), callbacks=stops, verbose=0)
    assert [bool(stop.monitor_op(2.0, 1.0)) for stop in stops] == [True, False]


def test_a_subclass_may_add_a_metric():
    class Counting(ssl.SequenceModel):
        def __init__(self, body, head, **kwargs):
            super().__init__(body, head, **kwargs)
            self.rows = keras.metrics.Sum(name="rows")

        def train_step(self, data):
            self.rows.update_state(tf.shape(data[0])[0])
            return super().train_step(data)

    model = Counting(make_model().body, ssl.SampledSoftmax(V, 8))
    model.compile(**EAGER)
    assert model.fit(X, Y, batch_size=3, verbose=0).history["rows"] == [4]


def test_compiling_again_replaces_the_metrics():
    model = make_model()
    model.compile(metrics=["accuracy"], **EAGER)
    model.compile(metrics=[ssl.Perplexity()], **EAGER)
    assert list(evaluate(model, X, Y)) == ["loss", "perplexity"]


def compiled(**options):
    model = make_model()
    model.compile(**EAGER, **options)
    return model


def with_body(body, **options):
    return ssl.SequenceModel(body, ssl.SampledSoftmax(V, **options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_body(tf.identity), "`body` must be a Keras layer"),
        (lambda: ssl.SequenceModel(Translator(), keras.layers.Dense(V)), "`head` must be"),
        (lambda: with_body(Translator(), tie_to=keras.layers.Embedding(V, H)), "layer of `body`"),
        (lambda: with_body(keras.layers.GRU(H, return_state=True))(tf.ones([1, 2, 3])), "one out"),
        (lambda: compiled(loss="mse"), "`loss` and `loss_weights` must be None"),
        (lambda: compiled(metrics=["accuracy", "accuracy"]), "its own `name`"),
        (lambda: compiled(metrics=["categorical_accuracy"]), "gets ids and logits"),
        (lambda: compiled(metrics=[keras.metrics.categorical_accuracy]), "gets ids and logits"),
        (lambda: compiled(metrics=[keras.metrics.sparse_categorical_crossentropy]), "gets ids"),
        (lambda: compiled(metrics=["sparse_categorical_crossentropy"]), "from_logits=True"),
        (lambda: compiled(metrics=[keras.metrics.SparseCategoricalCrossentropy()]), "from_logits"),
        (lambda: compiled().fit(X, verbose=0), "`y` must be one tensor"),
        (lambda: compiled().fit(X, Y, class_weight={30: 2.0}), "V=30. Received: the key 30"),
        (lambda: compiled().fit(X, Y, class_weight=[1.0]), r"V=30. Received: .* shape \(1,\)"),
        (lambda: compiled().fit(X, Y, class_weight={1: -2}), "Received: -2.0 for class 1"),
        (lambda: compiled().fit(X, Y + V, verbose=0), "`y` must be whole.*head's `ignore_class`"),
        (lambda: compiled().test_on_batch(X, Y, np.ones([4, 2])), "`sample_weight` must be"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        call()
