"""Models as people write them. This module must not import the library."""

import gc

import keras
import numpy as np
import tensorflow as tf
from keras import layers

V, H = 30, 4
register = keras.saving.register_keras_serializable("user_models")


def ids(**options):
    return keras.Input([None], **{"dtype": "int32"} | options)


def embedding(**options):
    return layers.Embedding(V, H, **{"mask_zero": True} | options)


def ending_in(*last):
    return keras.Sequential([ids(), embedding(), layers.Dense(H, "tanh"), *last])


def functional():
    inputs = {name: ids(name=name) for name in ("source", "target")}
    memory, states = (embedding()(inputs[name]) for name in ("source", "target"))
    read = layers.MultiHeadAttention(1, H)(states, memory)
    return keras.Model(inputs, layers.Dense(V)(read))


def nested():
    inputs = ids(dtype="float32")
    inner = keras.Sequential([layers.Dense(V, "relu"), layers.Dense(H), layers.Dense(V)])
    return keras.Model(inputs, layers.Activation("softmax")(inner(embedding()(inputs))))


def recurrent():
    """With masks passed on, the backward layer would skip the padding, and give other logits."""
    first = layers.SimpleRNN(H, return_sequences=True)
    second = layers.Bidirectional(layers.SimpleRNN(H, return_sequences=True))
    last = layers.TimeDistributed(layers.Dense(V, "softmax"))
    return keras.Sequential([ids(), embedding(), first, second, last])


def encoder_decoder():
    source, target = ids(), ids()
    thought = layers.SimpleRNN(H)(embedding()(source))
    states = layers.SimpleRNN(H, return_sequences=True)(embedding()(target), initial_state=thought)
    return keras.Model([source, target], layers.Dense(V)(states))


def reversible(kind=None, **options):
    inputs, embed = ids(), (kind or layers.ReversibleEmbedding)(V, H, mask_zero=True, **options)
    return keras.Model(inputs, embed(layers.Dense(H)(embed(inputs)), reverse=True))


class AddTo(layers.Layer):
    def call(self, states, other):
        return states + other

    def compute_mask(self, states, mask):
        return mask


@register
class Subclassed(keras.Model):
    """Makes its last layer in `build`, and adds a loss of its own."""

    has_bias = True

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.source, self.target = embedding(mask_zero=False), embedding()
        self.add, self.dropout = AddTo(), layers.Dropout(0.0)

    def build(self, _):
        self.last = layers.Dense(V, use_bias=self.has_bias, name="last")
        for layer in (self.source, self.target, self.last):
            layer.build([None, H])

    def call(self, inputs, training=False):
        source, target = inputs
        context = tf.reduce_mean(self.source(source), 1, keepdims=True)
        self.add_loss(tf.reduce_mean(context**2))
        states = self.add(self.target(target), context)
        return self.finish(self.dropout(states, training=training), training)

    def finish(self, states, training):
        return self.last(states)


@register
class BiasAfterwards(Subclassed):
    """As the head of a masked language model."""

    has_bias = False

    def build(self, _):
        super().build(_)
        self.bias = self.add_weight([V], "zeros", name="bias")

    def finish(self, states, training):
        return tf.nn.log_softmax(self.last(states) + self.bias)


@register
class TiedToKernel(Subclassed):
    """Looks up vectors in the last layer's kernel too."""

    def finish(self, states, training):
        return self.last(self.add(states, tf.transpose(self.last.kernel)[3]))


@register
class Plain(Subclassed):
    """Adds no loss, which a rematerialised call cannot."""

    def call(self, inputs):
        source, target = inputs
        return self.last(self.add(self.target(target), self.source(source)))


def called(kind):
    model = kind()
    model((np.ones([2, 3], np.int32),) * 2)
    return model


def with_lora():
    model = ending_in(layers.Dense(V))
    for layer in model.layers:
        layer.enable_lora(2)
    return model


def frozen():
    model = ending_in(layers.Dense(V))
    model.layers[0].trainable = model.layers[-1].trainable = False
    return model


def regularised():
    rules = {"kernel_regularizer": "l2", "bias_regularizer": "l1"}
    limit = keras.constraints.MaxNorm(1.0, axis=0)
    first = layers.Dense(H, activity_regularizer="l2")
    return ending_in(first, layers.Dense(V, kernel_constraint=limit, **rules))


def scaled_and_capped():
    """As Gemma's family does after its last layer."""
    inputs = ids()
    return keras.Model(inputs, keras.ops.tanh(layers.Dense(V)(embedding()(inputs)) * 4.5) * 2)


def rematerialised(make_model):
    with keras.RematScope("full"):
        return make_model()


def quantise(layer):
    gc.freeze()  # Keras collects all garbage here, which takes minutes for earlier tests' graphs.
    layer.quantize("int8")


def quantised_with_lora():
    model = ending_in(layers.Dense(V, use_bias=False))
    for layer in model.layers[:-1]:
        quantise(layer)
        layer.enable_lora(2)
    return model


def einsum(equation):
    return ending_in(layers.EinsumDense(equation, (None, V), bias_axes="d"))


MODELS = {
    "sequential": lambda: ending_in(layers.Dense(V, "softmax")),
    "no bias": lambda: ending_in(layers.Dense(V, use_bias=False), layers.Activation("softmax")),
    "functional": functional,
    "nested": nested,
    "recurrent": recurrent,
    "encoder and decoder": encoder_decoder,
    "subclassed": lambda: called(Subclassed),
    "bias afterwards": lambda: called(BiasAfterwards),
    "tied to the kernel": lambda: called(TiedToKernel),
    "einsum": lambda: einsum("abc,cd->abd"),
    "einsum with rows": lambda: einsum("abc,dc->abd"),
    "lora": with_lora,
    "frozen": frozen,
    "regularised": regularised,
    "scaled and capped": scaled_and_capped,
    "scaled into a softmax": lambda: ending_in(
        layers.Dense(V), layers.Rescaling(H**-0.75), layers.Activation("softmax")
    ),
    "capped by the layer": lambda: ending_in(layers.Dense(V, "tanh"), layers.Rescaling(30.0)),
    "rematerialised": lambda: rematerialised(lambda: ending_in(layers.Dense(V))),
    "rematerialised subclass": lambda: rematerialised(lambda: called(Plain)),
    "quantised with lora": quantised_with_lora,
}
if hasattr(layers, "ReversibleEmbedding"):  # Keras 3.10 has none.
    MODELS["tied"] = lambda: reversible(logit_soft_cap=2.0)
    MODELS["untied"] = lambda: reversible(tie_weights=False)
ENDING_IN_SOFTMAX = {"sequential", "no bias", "nested", "recurrent", "scaled into a softmax"}


def make(name):
    """The same weights at every call, none of them zero."""
    model, rng = MODELS[name](), np.random.default_rng(0)
    for x in model.weights:
        values = rng.normal(0, 0.7, x.shape)
        x.assign(
            values * 40 if x.dtype == "int8" else abs(values) + 30 if "scale" in x.name else values
        )
    return model


def inputs_for(name, target):
    """The source is padded at other steps than the target."""
    source = np.roll(target, 1, 0)
    if name == "functional":
        return {"source": source, "target": target}
    paired = ("encoder and decoder", "subclassed", "bias afterwards", "tied to the kernel")
    paired += ("rematerialised subclass",)
    return (source, target) if name in paired else target
