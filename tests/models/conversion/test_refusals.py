"""What a head cannot reproduce is refused, with the name of the layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import sampled_seq_loss as ssl
from tests.models.conversion import user_models
from tests.models.conversion.user_models import H, Subclassed, V, called, ending_in, make
from tests.small_models import make_model


class Doubling(layers.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


def after_logits(*later):
    first = user_models.ids(), layers.Embedding(V, H)
    return keras.Sequential([*first, layers.Dense(V, name="last"), *later])


def quantised():
    model = after_logits()
    user_models.quantise(model)
    return model


def finishing(finish):
    """A subclassed model with two weights that do nothing yet."""

    class Odd(Subclassed):
        def build(self, _):
            super().build(_)
            self.scale, self.other = self.add_weight([], "ones"), self.add_weight([V], "zeros")

    Odd.finish = finish
    return lambda: called(lambda: Odd(name="odd"))


def add_loss_afterwards(self, states, training):
    logits = self.last(states)
    self.add_loss(tf.reduce_mean(logits**2))
    return logits


def loss_of_another_output():
    inputs = user_models.ids()
    states = layers.Embedding(V, H)(inputs)
    outputs = (
        layers.Dense(V, name="last")(states),
        layers.Dense(1, activity_regularizer="l2")(states),
    )
    model = keras.Model(inputs, outputs)
    model.compile(loss=[keras.losses.SparseCategoricalCrossentropy(True), None])
    return model


def with_further_input(finish, shape, dtype="float32"):
    ids, other = user_models.ids(), keras.Input(shape, dtype=dtype)
    logits = layers.Dense(V, name="last")(layers.Embedding(V, H)(ids))
    return keras.Model([ids, other], keras.ops.softmax(finish(logits, other)))


def annealed():
    model = finishing(lambda m, x, _: m.last(x) / getattr(m, "temperature", 1))()
    model.temperature = tf.Variable(1.0, trainable=False)
    return model


class OnlyAStep(keras.Model):
    def train_step(self, data):
        return {}


REFUSED = {
    "reversed": (lambda: after_logits(layers.Rescaling(-1.0, name="scale")), "'scale' changes"),
    "by class": (
        lambda: after_logits(layers.Rescaling(np.linspace(1, 1.1, V), name="scale")),
        "'scale' changes",
    ),
    "another cap": (
        lambda: after_logits(layers.Activation("softsign", name="cap")),
        "'cap' changes",
    ),
    "clipped": (lambda: after_logits(layers.ReLU(100, 1.0, name="clip")), "'clip' changes"),
    "dropout": (lambda: after_logits(layers.Dropout(0.1, name="drop")), "'drop'.* in training"),
    "normalised": (lambda: after_logits(layers.LayerNormalization(name="n")), "'n' changes"),
    "over time": (lambda: after_logits(layers.Softmax(1, name="soft")), "'soft' changes"),
    "two softmaxes": (
        lambda: ending_in(layers.Dense(V, "softmax"), layers.Activation("softmax", name="again")),
        "'again' changes",
    ),
    "activation": (lambda: ending_in(layers.Dense(V, "relu", name="last")), "'last'.*relu"),
    "own call": (lambda: ending_in(Doubling(V, name="last")), "'last'.*Doubling"),
    "activity": (
        lambda: ending_in(layers.Dense(V, activity_regularizer="l2", name="last")),
        "'last'.*activity_regularizer",
    ),
    "quantised": (quantised, "'last'.*int8"),
    "bias for each step": (
        lambda: keras.Sequential(
            [keras.Input([3, H]), layers.EinsumDense("abc,cd->abd", (3, V), bias_axes="bd")]
        ),
        "its bias has the shape",
    ),
    "kernel for each step": (
        lambda: keras.Sequential([keras.Input([3, H]), layers.EinsumDense("abc,bcd->abd", (3, V))]),
        "its equation",
    ),
    "no layer": (lambda: ending_in(layers.Conv1D(V, 1, name="conv")), "last layer is 'conv'"),
    "another output's loss": (loss_of_another_output, "'last'.*or for another output"),
    "a prior": (lambda: with_further_input(keras.ops.add, [1, V]), "'last'.*changes"),
    "a given temperature": (lambda: with_further_input(keras.ops.divide, [1, 1]), "'last'"),
    "allowed classes": (
        lambda: with_further_input(lambda z, x: keras.ops.where(x, z, -1e9), [1, V], "bool"),
        "'last'.*changes",
    ),
    "a scale in a tf.Variable": (annealed, "'last'.*'odd' changes"),
    "no call": (OnlyAStep, "(?s)must have a `call`.*class Forward"),
    "learned scale": (finishing(lambda m, x, _: m.last(x) * m.scale), "'last'.*'odd' changes"),
    "second bias": (finishing(lambda m, x, _: m.last(x) + m.other), "'last'.*'odd' changes"),
    "twice": (finishing(lambda m, x, _: m.last(x) + 0 * m.last(x)), "'last'.* 2 times"),
    "later loss": (finishing(add_loss_afterwards), "'last'.*adds a loss after it"),
    "in a function": (
        finishing(lambda m, x, _: tf.function(m.last)(x) if m.last.built else m.last(x)),
        "outside any tf.function",
    ),
    "not built": (Subclassed, "must be built"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_a_head_cannot_reproduce(name):
    make_it, message = REFUSED[name]
    model = make_it()
    with pytest.raises(ValueError, match=message):
        ssl.from_model(model)
    assert not any("call" in vars(layer) for layer in model._flatten_layers())


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="Keras 3.10 has none.")
@pytest.mark.parametrize("tie_weights", [True, False])
def test_a_reversible_embedding_with_logits_of_its_own(tie_weights):
    class Scaled(layers.ReversibleEmbedding):
        scales_logits = False

        def call(self, inputs, reverse=False):
            return super().call(inputs, reverse) * (3 if reverse == self.scales_logits else 1)

    model, x = user_models.reversible(Scaled, tie_weights=tie_weights), np.array([[1, 2]])
    np.testing.assert_allclose(ssl.from_model(model)(x), model(x), atol=1e-6)
    Scaled.scales_logits = True
    with pytest.raises(ValueError, match="the `call` of Scaled"):
        ssl.from_model(model)


@pytest.mark.parametrize("option", ["use_bias", "temperature", "exclude", "tie_to", "misspelt"])
def test_an_option_that_would_change_the_logits(option):
    with pytest.raises(ValueError, match=rf"`head_options`.*Received: \['{option}'\]"):
        ssl.from_model(make("sequential"), **{option: 1})


@pytest.mark.parametrize("model", [lambda: layers.Dense(V), make_model, lambda: None])
def test_what_is_no_plain_model(model):
    with pytest.raises(TypeError, match="`model` must be a Keras 3 model"):
        ssl.from_model(model())


def test_projection_names_the_layer():
    inner = layers.Dense(V, name="inner")
    model = ending_in(layers.TimeDistributed(inner, name="outer"))
    for projection in ("inner", "outer", inner):
        assert ssl.from_model(model, projection=projection).head.bias is inner.bias
    with pytest.raises(ValueError, match=r"`projection`.*'absent', which fits 0"):
        ssl.from_model(model, projection="absent")
    with pytest.raises(ValueError, match=f"{model.layers[1].name!r}"):
        ssl.from_model(model, projection=model.layers[1])


def test_an_example_stands_in_for_inputs_that_cannot_be_guessed():
    class Choosy(Subclassed):
        def call(self, inputs):
            return self.last(self.target(tf.where(inputs["real"], inputs["ids"], 0)))

    model, x = Choosy(), {"real": np.array([[True, False]]), "ids": np.array([[3, 4]])}
    expected = model(x)
    with pytest.raises(ValueError, match="Pass a batch of real inputs as `example`"):
        ssl.from_model(model)
    np.testing.assert_allclose(ssl.from_model(model, example=x)(x), expected, atol=1e-6)
