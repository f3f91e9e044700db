"""The model's own loss is taken over, or the conversion is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import sampled_seq_loss as ssl
from tests.models.conversion import user_models
from tests.models.conversion.test_from_model import X, Y, compiled
from tests.models.conversion.user_models import H, V
from tests.small_models import numpy_losses
from tests.support import assert_all_close

Sparse = keras.losses.SparseCategoricalCrossentropy


def each_token(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def masked(padding=0, losses=each_token, divisor=tf.reduce_sum):
    def loss(labels, logits):
        real = tf.cast(labels != padding, logits.dtype)
        return tf.reduce_sum(losses(labels, logits) * real) / divisor(real)

    return loss


def smoothed(labels, logits):
    targets = tf.one_hot(tf.cast(labels, tf.int32), V)
    return keras.losses.categorical_crossentropy(targets, logits, True, 0.1)


def plain(loss=None, kind=keras.Model, activation=None, **options):
    keras.utils.set_random_seed(0)
    ids = user_models.ids()
    last = layers.Dense(V, activation, kernel_initializer="ones", kernel_regularizer="l2")
    model = kind(ids, last(layers.Dense(H)(layers.Embedding(V, H)(ids))))
    last.kernel.assign(np.random.default_rng(0).normal(0, 9, [H, V]))
    if loss is not None:
        model.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=True, **options)
    return model


def computing(loss, adds=True):
    class Own(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return loss(y, y_pred) + adds * sum(self.losses)

    return Own


KEPT = {
    "masked": (lambda: plain(masked()), 0, 0),
    "masked at the last id": (lambda: plain(masked(V - 1)), V - 1, 0),
    "masked and smoothed": (lambda: plain(masked(losses=smoothed)), 0, 0.1),
    "a mean over the padding too": (
        lambda: plain(masked(divisor=lambda x: float(tf.size(x)))),
        0,
        0,
    ),
    "a function for each token": (lambda: plain(each_token), None, 0),
    "a name": (lambda: plain("sparse_categorical_crossentropy", activation="softmax"), None, 0),
    "a negative class": (lambda: plain([Sparse(True, ignore_class=-100)]), -100, 0),
    "one-hot": (lambda: plain(keras.losses.CategoricalCrossentropy(True, 0.2)), None, 0.2),
    "integer labels": (
        lambda: plain(lambda y, z: tf.nn.sparse_softmax_cross_entropy_with_logits(y, z)),
        None,
        0,
    ),
    "compute_loss": (lambda: plain(kind=computing(masked())), 0, 0),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_cross_entropy_is_taken_over(name):
    make, ignore_class, smoothing = KEPT[name]
    head = ssl.from_model(make()).head
    assert (head.ignore_class, head.label_smoothing) == (ignore_class, smoothing)


def test_a_loss_that_singles_out_ids_in_the_middle_of_many():
    def converted(loss):
        model = keras.Sequential([user_models.ids(), layers.Embedding(V, H), layers.Dense(999)])
        model.compile(loss=loss)
        return ssl.from_model(model)

    def weighted(weights):
        return lambda y, z: each_token(y, z) * tf.gather(weights, tf.cast(y, tf.int32))

    assert converted(masked(500)).head.ignore_class == 500
    weights = np.where(np.arange(999) // 10 == 50, 10, 1).astype(np.float32)
    for kind in (np.asarray, tf.constant, tf.Variable):
        with pytest.raises(ValueError, match="where that mean is"):
            converted(weighted(kind(weights)))


def test_a_loss_that_divides_by_its_weights():
    class Weighted(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            total = tf.reduce_sum(each_token(y, y_pred) * sample_weight)
            return total / tf.reduce_sum(sample_weight) + sum(self.losses)

    assert ssl.from_model(plain(kind=Weighted)).head.ignore_class is None


def test_the_step_is_that_of_the_models_own_loss():
    model, twin = (plain(masked(losses=smoothed)) for _ in range(2))
    compiled(model).train_on_batch(X, Y)
    twin.train_on_batch(X, Y)
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-5)


def test_your_arguments_come_before_the_models():
    head = ssl.from_model(plain(masked(losses=smoothed)), ignore_class=None, label_smoothing=0).head
    assert (head.ignore_class, head.label_smoothing) == (None, 0)


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


def with_z_loss(labels, logits):
    return each_token(labels, logits) + 1e-3 * tf.reduce_logsumexp(logits, -1) ** 2


def by_sentence(labels, logits):
    real = tf.cast(labels != 0, logits.dtype)
    return tf.reduce_sum(each_token(labels, logits) * real, 1) / tf.reduce_sum(real, 1)


REFUSED = {
    "a sum": (lambda: plain(Sparse(True, reduction="sum")), "where that mean is"),
    "weighted": (lambda: plain(Sparse(True), loss_weights=[0.5]), "`loss_weights` is 0.5"),
    "logits taken for probabilities": (lambda: plain(Sparse()), "where that mean is|other tokens"),
    "z-loss": (lambda: plain(with_z_loss), "where that mean is"),
    "a mean over sentences": (lambda: plain(by_sentence), "where that mean is"),
    "focal": (lambda: plain(keras.losses.CategoricalFocalCrossentropy(from_logits=True)), "mean"),
    "two masks": (
        lambda: plain(lambda y, z: each_token(y, z) * tf.cast(y > 1, tf.float32)),
        "other tokens",
    ),
    "constant": (lambda: plain(kind=computing(lambda y, z: 0.0)), "other tokens"),
    "no regulariser": (lambda: plain(kind=computing(masked(), adds=False)), "where that mean is"),
    "other labels": (lambda: plain(kind=computing(lambda y, z: y["a"])), "it fails on ids"),
    "train_step": (lambda: plain(Sparse(True), OwnStep), "its own `train_step`"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_loss_is_refused_until_it_is_to_be_replaced(name):
    make, reason = REFUSED[name]
    model = make()
    with pytest.raises(ValueError, match=f"(?s)({reason}).*pass replace_loss=True"):
        ssl.from_model(model, ignore_class=0)
    expected = numpy_losses(model(X).numpy(), Y)[Y > 0].mean() + sum(model.losses)
    trainer = compiled(model, replace_loss=True, ignore_class=0)
    assert trainer.test_on_batch(X, Y) == pytest.approx(float(expected), 1e-5)


def two_outputs(structure):
    ids = user_models.ids()
    states = layers.Dense(H, name="states")(layers.Embedding(V, H)(ids))
    return keras.Model(ids, structure(layers.Dense(V, name="words")(states), states))


LOSS = Sparse(True, ignore_class=0)


@pytest.mark.parametrize(
    ("structure", "loss", "output", "labels"),
    [
        (lambda z, h: [z, h], [LOSS, None], None, Y),
        (lambda z, h: (h, z), {"words": LOSS}, None, {"words": Y}),
        (lambda z, h: {"z": z, "h": h}, {"z": LOSS}, None, {"z": Y}),
        (lambda z, h: [h, z], None, 1, (X, Y)),
        (lambda z, h: {"z": z, "h": h}, None, "words", Y),
    ],
    ids=["list", "layer's name", "dict", "position", "name"],
)
def test_the_logits_among_several_outputs(structure, loss, output, labels):
    model = two_outputs(structure)
    if loss is not None:
        model.compile(loss=loss)
    trainer = compiled(model, output=output, **{} if loss else {"ignore_class": 0})
    logits = next(x for x in keras.tree.flatten(model(X)) if x.shape[-1] == V)
    expected = numpy_losses(logits.numpy(), Y)[Y > 0].mean()
    assert trainer.fit(X, labels, verbose=0).history["loss"] == pytest.approx([expected], 1e-5)
    keras.tree.map_structure(np.testing.assert_array_equal, trainer.predict_on_batch(X), model(X))


@pytest.mark.parametrize(
    "metrics", [["accuracy", None], [["accuracy"], []], {"words": "accuracy"}], ids=str
)
def test_metrics_and_weights_for_each_output(metrics):
    model, weights = two_outputs(lambda z, h: [z, h]), np.sign(Y) * 1.0
    trainer, logits = compiled(model, metrics=metrics, output=0), model(X)[0].numpy()
    expected = [numpy_losses(logits, Y)[Y > 0].mean(), np.mean((logits.argmax(-1) == Y)[Y > 0])]
    assert trainer.test_on_batch(X, Y, {"words": weights}) == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match=r"`sample_weight` must name the logits.*'wrds'"):
        trainer.test_on_batch(X, Y, {"wrds": weights})


def test_several_outputs_need_one_loss_or_a_name():
    model = two_outputs(lambda z, h: [z, h])
    for output in (None, "absent"):
        with pytest.raises(ValueError, match=rf"`output` must name.*{output!r}.*\(0, 'words'\)"):
            ssl.from_model(model, output=output)
    model.compile(loss=[LOSS, "mse"])
    with pytest.raises(ValueError, match="its output 'states' has a loss too"):
        ssl.from_model(model, output=0)


def test_a_model_that_deletes_its_mask_is_scored_without_it():
    class Unmasked(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.last = user_models.embedding(), layers.Dense(V)

        def call(self, ids):
            logits = self.last(self.embed(ids))
            del logits._keras_mask
            return logits

    model, x, y = Unmasked(), np.array([[0, 2]]), np.array([[2, 3]])
    model.compile(loss=Sparse(True), run_eagerly=True)
    model(x)
    model.last.bias.assign(np.linspace(0, 30, V))
    assert compiled(model).test_on_batch(x, y) == pytest.approx(model.test_on_batch(x, y), 1e-5)
