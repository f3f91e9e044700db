"""`fit` logs the cross-entropy, whatever a step minimises."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import V, make_data, make_model, numpy_logits, numpy_losses
from tests.support import mirrored

X, Y = make_data()
HEADS = {
    "default": dict,
    "uniform": lambda: {"sampler": ssl.UniformSampler(), "num_sampled": 2},
    "nce": lambda: {"objective": "nce"},
    "penalties": lambda: {"label_smoothing": 0.3, "z_loss": 0.1},
    "exact with penalties": lambda: {"num_sampled": V, "label_smoothing": 0.3, "z_loss": 0.1},
    "guided with penalties": lambda: {"sampler": ssl.GuidedSampler(), "z_loss": 0.1},
    "regularised": lambda: {"bias_regularizer": keras.regularizers.L2(3.0)},
}


def first_logged(model, x=X, y=Y, weights=None, **options):
    model.compile(keras.optimizers.SGD(1.0), **options)
    return model.fit(x, y, sample_weight=weights, verbose=0).history["loss"][0]


@pytest.mark.parametrize(
    ("head", "mode"),
    [*((head, "run_eagerly") for head in HEADS), ("uniform", "jit_compile"), ("nce", "graph")],
)
def test_a_small_first_batch_is_exact_and_scored_before_the_update(head, mode):
    model = make_model(**HEADS[head]())
    weights = np.random.default_rng(0).uniform(0.1, 3, Y.shape) * (Y > 0)
    expected = np.average(numpy_losses(numpy_logits(model, X), Y), weights=weights)
    options = {"jit_compile": False} | ({} if mode == "graph" else {mode: True})
    expected += float(sum(model.losses))
    assert first_logged(model, weights=weights, **options) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("labels", ["last", "several", "ragged"])
def test_other_forms_of_labels(labels):
    y = {
        "last": Y[:, 0],
        "several": np.stack([Y, (Y + 1) % V], -1),
        "ragged": tf.RaggedTensor.from_tensor(Y, padding=0),
    }[labels]
    model = make_model(num_sampled=2)
    model.compile(run_eagerly=True)
    expected = model.evaluate(X, y, verbose=0)
    assert first_logged(model, y=y, run_eagerly=True) == pytest.approx(expected, 1e-5)


def test_on_replicas():
    with mirrored().scope():
        model = make_model(num_sampled=2)
        model.compile(keras.optimizers.SGD(1.0))
    expected = numpy_losses(numpy_logits(model, X), Y)[Y > 0].mean()
    assert model.fit(X, Y, verbose=0).history["loss"][0] == pytest.approx(expected, 1e-5)


def long_epoch(head_type=ssl.SampledSoftmax):
    """A uniform sample of a skewed model, whose own estimate is far too low."""
    rng, size = np.random.default_rng(0), 2000
    masses = np.arange(1, size + 1) ** -1.3
    y = rng.choice(size, [200 * 8, 40], p=masses / masses.sum())
    body = keras.Sequential([keras.Input([None], dtype="int32"), keras.layers.Embedding(1, 2)])
    model = ssl.SequenceModel(body, head_type(size, 16, sampler=ssl.UniformSampler(), seed=0))
    model.head.bias.assign(np.log(masses))
    model.compile(keras.optimizers.SGD(0.0), jit_compile=False)
    return model, np.zeros_like(y), y


def test_a_long_epoch_is_close():
    model, x, y = long_epoch()
    logged = model.fit(x, y, 8, shuffle=False, verbose=0).history["loss"][0]
    assert logged == pytest.approx(model.evaluate(x, y, 200, verbose=0), 0.05)


def test_few_steps_score_exactly_and_each_epoch_starts_with_one():
    exact_calls = tf.Variable(0)

    class Counting(ssl.SampledSoftmax):
        def loss(self, labels, hidden, *, training=True, **options):
            exact_calls.assign_add(int(not training))
            return super().loss(labels, hidden, training=training, **options)

    model, x, y = long_epoch(Counting)
    model.fit(x, y, 8, shuffle=False, verbose=0)
    assert 5 < (calls := int(exact_calls)) < 20
    model.fit(x[:16], y[:16], 8, epochs=2, verbose=0)
    assert int(exact_calls) == calls + 2


def test_a_nan_is_reported_at_once_and_then_forgotten():
    model, x, y = long_epoch()
    bias = model.head.bias.numpy()
    weights = model.get_weights()
    model.train_on_batch(x[:8], y[:8])
    model.head.bias.assign(bias * np.nan)
    with pytest.raises(tf.errors.InvalidArgumentError, match="met NaN"):
        model.train_on_batch(x[:8], y[:8])
    model.set_weights(weights)
    model.reset_metrics()
    assert np.isfinite(model.train_on_batch(x[:8], y[:8]))
