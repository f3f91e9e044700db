"""Models in the manner of the public tutorials, which switch by their `compile` and `fit` lines."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import sampled_seq_loss as ssl
from tests.support import assert_all_close

V, H, T = 40, 8, 6
RNG = np.random.default_rng(0)
TEXT = RNG.integers(3, V - 1, [8, T + 1]) * (np.arange(T + 1) < RNG.integers(3, T + 2, [8, 1]))
X, Y = TEXT[:, :-1], TEXT[:, 1:]


class Positions(keras.Layer):
    def __init__(self, mask_zero):
        super().__init__()
        self.words, self.places = (
            layers.Embedding(V, H, mask_zero=mask_zero),
            layers.Embedding(T, H),
        )

    def compute_mask(self, ids, mask=None):
        return self.words.compute_mask(ids)

    def call(self, ids):
        return self.words(ids) * H**0.5 + self.places(ops.arange(ops.shape(ids)[1]))


class Block(keras.Layer):
    def __init__(self, causal=False):
        super().__init__()
        self.attend, self.norm = layers.MultiHeadAttention(2, H), layers.LayerNormalization()
        self.causal, self.supports_masking = causal, True

    def call(self, states, memory=None):
        memory = states if memory is None else memory
        return self.norm(states + self.attend(states, memory, use_causal_mask=self.causal))


def twins(make):
    """The same model twice."""
    models = make(), make()
    models[1].set_weights(models[0].get_weights())
    return models


class Translator(keras.Model):
    def __init__(self):
        super().__init__()
        self.source, self.target = Positions(True), Positions(True)
        self.encode, self.look_back, self.read = Block(), Block(causal=True), Block()
        self.to_words = layers.Dense(V)

    def call(self, inputs):
        source, prefix = inputs
        states = self.read(self.look_back(self.target(prefix)), self.encode(self.source(source)))
        logits = self.to_words(states)
        if hasattr(logits, "_keras_mask"):
            del logits._keras_mask
        return logits


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.05 * (tf.cast(step, tf.float32) + 1)


def masked_loss(labels, logits):
    losses = keras.losses.SparseCategoricalCrossentropy(True, reduction="none")(labels, logits)
    real = tf.cast(labels != 0, losses.dtype)
    return tf.reduce_sum(losses * real) / tf.reduce_sum(real)


def masked_accuracy(labels, logits):
    hits = (tf.cast(tf.argmax(logits, 2), labels.dtype) == labels) & (labels != 0)
    return tf.math.count_nonzero(hits) / tf.math.count_nonzero(labels)


def test_a_translation_transformer():
    def make():
        model = Translator()
        model((TEXT[:, 1:], X))
        model.compile(keras.optimizers.SGD(WarmUp()), masked_loss, metrics=[masked_accuracy])
        return model

    (model, twin), data = twins(make), tf.data.Dataset.from_tensors(((Y[::-1], X), Y))
    options = {"epochs": 3, "validation_data": data, "verbose": 0}
    expected = twin.fit(data, callbacks=[keras.callbacks.EarlyStopping()], **options).history

    trainer = ssl.from_model(model)
    trainer.compile(keras.optimizers.SGD(WarmUp()), metrics=[masked_accuracy])
    history = trainer.fit(data, callbacks=[keras.callbacks.EarlyStopping()], **options).history
    for name in ("loss", "val_loss", "val_masked_accuracy"):
        assert history[name] == pytest.approx(expected[name], 1e-4)
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-4)


class Generating(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.texts = []

    def on_epoch_end(self, epoch, logs=None):
        text = [5]
        while len(text) < 4:
            logits, _ = self.model.predict(np.array([text + [0] * (T - len(text))]), verbose=0)
            text.append(int(np.argmax(logits[0, len(text) - 1])))
        self.texts.append(text)


def test_a_miniature_gpt_with_its_generating_callback():
    def make():
        ids = keras.Input([T], dtype="int32")
        states = Block(causal=True)(Positions(False)(ids))
        model = keras.Model(ids, [layers.Dense(V)(states), states])
        loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)
        model.compile(keras.optimizers.SGD(0.5), [loss, None])
        return model

    (model, twin), ours, theirs = twins(make), Generating(), Generating()
    data = tf.data.Dataset.from_tensors((X, Y)).repeat(3)
    twin.fit(data, epochs=2, callbacks=[theirs], verbose=0)

    trainer = ssl.from_model(model)
    trainer.compile(keras.optimizers.SGD(0.5))
    trainer.fit(data, epochs=2, callbacks=[ours], verbose=0)
    assert ours.texts == theirs.texts
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-4)


def test_a_masked_language_model():
    class Masked(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            each = keras.losses.SparseCategoricalCrossentropy(reduction=None)
            return ops.sum(each(y, y_pred, sample_weight))

    class Filling(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.chances = self.model.predict(hidden[:1], verbose=0)

    def make():
        ids = keras.Input([T], dtype="int64")
        return Masked(ids, layers.Dense(V, "softmax")(Block()(Positions(False)(ids))))

    weights = np.tile(np.arange(T) == 1, [len(X), 1]).astype(np.float32)
    hidden, (model, twin), ours, theirs = (
        np.where(weights, V - 1, X),
        twins(make),
        Filling(),
        Filling(),
    )
    data = tf.data.Dataset.from_tensors((hidden, X, weights))
    twin.compile(keras.optimizers.SGD(0.5 / len(X)))  # Its loss is a sum.
    twin.fit(data, epochs=2, callbacks=[theirs], verbose=0)

    with pytest.raises(ValueError, match="replace_loss=True"):
        ssl.from_model(model)
    trainer = ssl.from_model(model, replace_loss=True)
    trainer.compile(keras.optimizers.SGD(0.5))
    trainer.fit(data, epochs=2, callbacks=[ours], verbose=0)
    assert_all_close(
        [ours.chances, *model.get_weights()], [theirs.chances, *twin.get_weights()], 1e-4
    )
