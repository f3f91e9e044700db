"""What trains without an error, and probably not as its author meant, gets a warning."""

import contextlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import H, V, make_data, make_model, numpy_logits


@contextlib.contextmanager
def warning_count(text, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(text in str(warning.message) for warning in caught) == count


@pytest.mark.parametrize("jit_compile", [False, True])
def test_ties_that_decide_a_top_k_accuracy(jit_compile):
    model, (x, y) = make_model(), make_data()
    metric = keras.metrics.SparseTopKCategoricalAccuracy(1)
    model.compile(metrics=[metric], jit_compile=jit_compile)
    with warning_count("Ties decide", 0):
        model.evaluate(x, y, verbose=0)
    model.head.set_weights([np.zeros_like(x) for x in model.head.get_weights()])
    with warning_count("Ties decide a top-k accuracy: 11 labels", 1):
        results = [model.evaluate(x, y, verbose=0)[1] for _ in range(2)]
    assert results == [1, 1]


def test_an_activity_regulariser_on_the_head():
    head = ssl.SampledSoftmax(V, 8, activity_regularizer=keras.regularizers.L2())
    with pytest.warns(UserWarning, match="`activity_regularizer` has no effect"):
        head.loss([[1]], tf.ones([1, 1, H]))


def test_a_body_that_already_ends_in_logits():
    embed = keras.layers.Embedding(300, H)
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed, keras.layers.Dense(300)])
    with pytest.warns(UserWarning, match="table is 300 by 300"):
        ssl.SequenceModel(body, ssl.SampledSoftmax(300))
    with pytest.raises(ValueError, match="leave off the body's projection"):
        ssl.SequenceModel(body, ssl.SampledSoftmax(300, tie_to=embed))


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_one_label_for_a_sequence_of_states(method):
    model, (x, y) = make_model(), make_data()
    model.compile("sgd", run_eagerly=True)
    with pytest.warns(UserWarning, match="scored at the first step"):
        getattr(model, method)(x, y[:, :1], verbose=0)
    with warning_count("scored at the first step", 0):
        getattr(model, method)(x[:, :1], y[:, :1], verbose=0)


def test_no_sample_and_no_likely_is_refused_before_a_step_is_traced(monkeypatch):
    model = make_model(num_sampled=0)
    model.compile("sgd")
    monkeypatch.setattr(ssl.SequenceModel, "train_step", None)
    with pytest.raises(ValueError, match="Received: 0 in the head"):
        model.fit(*make_data(), verbose=0)


def test_labels_and_weights_may_change_their_rank_between_calls():
    model, (x, y) = make_model(num_sampled=V), make_data()
    model.compile(keras.optimizers.SGD(0.0))
    logits = numpy_logits(model, x)
    losses = np.logaddexp.reduce(logits, -1) - np.take_along_axis(logits, y[..., None], -1)[..., 0]
    by_step, by_row = np.random.default_rng(0).uniform(1, 2, x.shape), np.arange(1.0, 5)
    for labels, weights in (y, by_step), (y, by_row), (y[..., None], by_step):
        shares = weights.reshape(4, -1) * (x > 0)
        loss = model.fit(x, labels, sample_weight=weights, verbose=0).history["loss"][0]
        assert loss == pytest.approx((losses * shares).sum() / shares.sum(), 1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_metric_that_returns_a_scalar_is_weighted_by_tokens(jit_compile):
    def masked_mean_logit(labels, logits):
        real = tf.cast(labels != 0, logits.dtype)
        return tf.reduce_sum(logits[..., 3] * real) / tf.reduce_sum(real)

    model, (x, y) = make_model(), make_data()
    model.compile(metrics=[masked_mean_logit], jit_compile=jit_compile)
    expected = numpy_logits(model, x)[..., 3][x > 0].mean()
    assert model.evaluate(x, y, batch_size=2, verbose=0)[1] == pytest.approx(expected, 1e-5)


def test_a_failing_metric_is_named():
    def wants_time(labels, logits):
        return logits[:, :, 0]

    model = make_model()
    model.compile(metrics=[wants_time])
    with pytest.raises(ValueError, match=r"metric 'wants_time' must take .* \[N\] ids"):
        model.evaluate(*make_data(), verbose=0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_scalar_metric_may_mask_every_token_of_a_batch(jit_compile):
    def mean_logit_of_sevens(labels, logits):
        chosen = tf.cast(labels == 7, logits.dtype)
        return tf.reduce_sum(logits[..., 3] * chosen) / tf.reduce_sum(chosen)

    model, (x, _) = make_model(), make_data()
    y = np.where(np.arange(20).reshape(4, 5) < 2, 7, 8)
    model.compile(metrics=[mean_logit_of_sevens], jit_compile=jit_compile)
    expected = numpy_logits(model, x)[0, :2, 3].mean()
    assert model.evaluate(x, y, batch_size=2, verbose=0)[1] == pytest.approx(expected, 1e-5)
