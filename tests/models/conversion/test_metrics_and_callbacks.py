"""The user's own metrics and callbacks, on a trainer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.metrics import token_metrics
from tests.models.conversion.test_from_model import REAL, X, Y, compiled, own_loss
from tests.models.conversion.user_models import make
from tests.small_models import make_model
from tests.support import assert_all_close


def masked_accuracy(labels, outputs):
    """As in many tutorials: written for [B, T, V], and reduced to a scalar."""
    real = labels != 0
    hits = (tf.cast(tf.argmax(outputs, axis=2), labels.dtype) == labels) & real
    return tf.reduce_sum(tf.cast(hits, tf.float32)) / tf.reduce_sum(tf.cast(real, tf.float32))


def confidence(labels, outputs):
    return tf.reduce_max(outputs, -1)


class LabelProbability(keras.metrics.Mean):
    def update_state(self, labels, outputs, sample_weight=None):
        picked = tf.gather(outputs, tf.cast(labels, tf.int32), batch_dims=2)
        super().update_state(picked, sample_weight)


def exact_match(labels, outputs):
    hits = tf.cast(tf.argmax(outputs, -1), labels.dtype) == labels
    return tf.cast(tf.reduce_all(hits, 1), tf.float32)


def batch_perplexity(labels, outputs):
    return tf.exp(tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, outputs)))


def first_step(labels, outputs):
    return outputs[:, 0, 0]


def mean_by_sentence(labels, outputs):
    return tf.reduce_mean(confidence(labels, outputs), 1)


def accuracy_on_known_words(labels, outputs):
    return masked_accuracy(tf.where(labels == 1, tf.zeros_like(labels), labels), outputs)


def shifted(labels, outputs):
    return outputs[:, 1, 0]


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_metrics_get_probabilities_of_the_real_tokens(jit_compile, monkeypatch):
    monkeypatch.setattr(token_metrics, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(token_metrics, "_MIN_TOKENS", 4)
    model = make("sequential")
    outputs = model(X).numpy()
    labels = np.where(np.arange(5) % 2, Y, outputs.argmax(-1)) * REAL
    picked = np.take_along_axis(outputs, labels[..., None], -1)[REAL]
    ranks = np.sum(outputs[REAL] > picked, -1)
    expected = {
        "accuracy": np.mean(ranks == 0),
        masked_accuracy: np.mean(ranks == 0),
        confidence: outputs.max(-1)[REAL].mean(),
        LabelProbability(name="probability"): picked.mean(),
        keras.metrics.SparseTopKCategoricalAccuracy(12): np.mean(ranks < 12),
        keras.metrics.SparseCategoricalCrossentropy(name="entropy"): -np.log(picked).mean(),
        ssl.Perplexity(): np.exp(-np.log(picked).mean()),
    }
    trainer = ssl.from_model(model)
    trainer.compile("sgd", metrics=list(expected), jit_compile=jit_compile)
    actual = trainer.evaluate(X, labels, batch_size=2, verbose=0)[1:]
    assert_all_close(actual, expected.values(), 1e-5)


def test_metrics_get_the_logits_of_a_model_that_gives_logits():
    model = make("einsum")
    _, actual = compiled(model, metrics=[confidence]).evaluate(X, Y, verbose=0)
    assert actual == pytest.approx(model(X).numpy().max(-1)[REAL].mean(), 1e-5)


@pytest.mark.parametrize(
    "metric",
    [
        exact_match,
        batch_perplexity,
        first_step,
        shifted,
        mean_by_sentence,
        accuracy_on_known_words,
        "auc",
        "mean_squared_error",
    ],
)
def test_a_metric_that_cannot_run_in_chunks_is_refused_by_name(metric):
    with pytest.raises(ValueError, match=f"The metric '{getattr(metric, '__name__', metric)}"):
        compiled(make("sequential"), metrics=[metric])


class Watching(keras.callbacks.Callback):
    """Runs the original model, as a callback that generates text does."""

    def __init__(self, original):
        super().__init__()
        self.original, self.losses, self.before_validation = original, [], []

    def on_test_begin(self, logs=None):
        self.before_validation.append(float(own_loss("sequential", self.original)))

    def on_epoch_end(self, epoch, logs=None):
        self.losses.append(float(own_loss("sequential", self.original)))


def test_a_callback_sees_the_trained_model():
    model = make("sequential")
    watching, trainer = Watching(model), compiled(model)
    history = trainer.fit(X, Y, None, 3, 0, [watching], validation_data=(X, Y)).history
    assert_all_close([watching.losses, watching.before_validation], [history["val_loss"]] * 2, 1e-5)
    trainer.fit(X, Y, callbacks=[watching], verbose=0)
    assert watching.losses[-1] == pytest.approx(trainer.evaluate(X, Y, verbose=0), 1e-5)


def test_early_stopping_and_checkpoints_give_the_best_epoch(tmp_path):
    model, best = make("sequential"), {"monitor": "val_perplexity", "save_best_only": True}
    callbacks = [
        keras.callbacks.EarlyStopping("val_perplexity", patience=2, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "trainer.keras", **best),
        ssl.PlainModelCheckpoint(tmp_path / "plain.keras", **best),
        ssl.PlainModelCheckpoint(tmp_path / "plain.weights.h5", save_weights_only=True, **best),
        # After the second epoch, the rate ruins the model.
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.3 if epoch < 2 else -0.5),
    ]
    trainer = compiled(model, metrics=[ssl.Perplexity()])
    losses = trainer.fit(X, Y, epochs=9, validation_data=(X, Y), callbacks=callbacks, verbose=0)
    losses = losses.history["val_loss"]
    assert len(losses) == 4 and np.argmin(losses) == 1

    from_weights = make("sequential")
    from_weights.load_weights(tmp_path / "plain.weights.h5")
    resumed, plain = (
        keras.saving.load_model(tmp_path / f"{x}.keras") for x in ("trainer", "plain")
    )
    assert resumed.optimizer.iterations == 2 and type(plain) is keras.Sequential
    for each in (model, plain, from_weights, resumed.to_model()):
        assert float(own_loss("sequential", each)) == pytest.approx(losses[1], 1e-5)
    assert len(list(tmp_path.iterdir())) == 3


def test_the_model_is_up_to_date_when_fit_raises():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model, twin = make("sequential"), make("sequential")
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        compiled(model).fit(X, Y, callbacks=[stop], verbose=0)
    trainer = compiled(twin)
    trainer.train_on_batch(X, Y)
    assert_all_close(model.get_weights(), trainer.to_model().get_weights(), 1e-6)


def test_a_trainer_with_an_unregistered_metric_function_resumes(tmp_path):
    trainer = compiled(make("sequential"), metrics=[confidence])
    expected = trainer.evaluate(X, Y, return_dict=True)
    trainer.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras", {"confidence": confidence})
    assert loaded.evaluate(X, Y, return_dict=True) == pytest.approx(expected)


def test_a_plain_checkpoint_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    trainer, path = make_model(), tmp_path / "plain.keras"
    trainer.compile("sgd", run_eagerly=True)
    trainer.fit(X, Y, callbacks=[ssl.PlainModelCheckpoint(path)], verbose=0)
    expected = trainer(X)

    monkeypatch.setattr(keras.layers.Dense, "save_own_variables", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(X, Y, callbacks=[ssl.PlainModelCheckpoint(path)], verbose=0)
    assert list(tmp_path.iterdir()) == [path]
    assert_all_close([keras.saving.load_model(path)(X)], [expected], 1e-5)


def test_a_plain_checkpoint_needs_a_sequence_model(tmp_path):
    with pytest.raises(TypeError, match="must be a callback of a SequenceModel"):
        ssl.PlainModelCheckpoint(tmp_path / "plain.keras").set_model(make("sequential"))


@pytest.mark.parametrize(
    "options",
    [
        {"tied": True, "temperature": 0.5, "exclude": [3, 4]},
        {"use_bias": False, "similarity": "cosine", "temperature": 0.1},
        {"soft_cap": 0.5},
    ],
    ids=str,
)
def test_a_model_made_by_hand_gives_a_plain_one(options):
    model = make_model(**options)
    plain = model.to_model()
    assert_all_close([plain(X)], [model(X)], 1e-5)
    assert "sampled_seq_loss" not in plain.to_json()
