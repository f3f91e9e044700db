"""Small Keras models and data, and what their losses and metrics should be."""

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss as ssl

V, H = 30, 4


def make_data(lengths=(5, 1, 3, 2), seed=0):
    """Inputs and labels, padded with 0. Few distinct ids, so that rows repeat."""
    rng = np.random.default_rng(seed)
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    x, y = rng.choice([1, 2, 3, 17, 29], (2, *real.shape)).astype(np.int32) * real
    return x, y


def make_model(*layers, tied=False, mask_zero=True, num_sampled=8, dense=None, **options):
    """The same weights at every call."""
    keras.utils.set_random_seed(0)
    embed = keras.layers.Embedding(
        V, H, embeddings_initializer=keras.initializers.RandomNormal(0, 1), mask_zero=mask_zero
    )
    layers = layers or [keras.layers.Dense(H, **dense or {})]
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed, *layers])
    head = ssl.SampledSoftmax(
        V, num_sampled, tie_to=embed if tied else None, bias_initializer="normal", **options
    )
    return ssl.SequenceModel(body, head)


@keras.saving.register_keras_serializable("tests")
class Translator(keras.Model):
    """A subclassed body with two inputs and two embeddings of the same shape."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.source = keras.layers.Embedding(V, H)
        self.target = keras.layers.Embedding(V, H, mask_zero=True)
        self.project = keras.layers.Dense(H)
        self.norm = keras.layers.BatchNormalization()

    def call(self, inputs):
        context = self.norm(tf.reduce_mean(self.source(inputs["source"]), 1, keepdims=True))
        return self.project(self.target(inputs["target"]) + context)


def numpy_logits(model, x):
    hidden = np.asarray(model.body(x), np.float64)
    return hidden @ model.head.embeddings.numpy().T + model.head.bias.numpy()


def numpy_losses(logits, y):
    picked = np.take_along_axis(logits, y[..., None], -1)[..., 0]
    return np.logaddexp.reduce(logits, -1) - picked


def dense_step(model, optimizer, x, y):
    """One update from the dense gradient of TensorFlow's own cross-entropy."""
    with tf.GradientTape() as tape:
        logits = tf.einsum("bth,vh->btv", model.body(x), model.head.embeddings) + model.head.bias
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
        loss = tf.reduce_sum(losses * (y > 0)) / np.count_nonzero(y) + sum(model.losses)
    variables = model.trainable_variables
    optimizer.apply([tf.convert_to_tensor(g) for g in tape.gradient(loss, variables)], variables)
    return float(loss)


def weights_of(model):
    return [variable.numpy() for variable in model.trainable_variables]


def table_sized_ops(function, *arguments):
    """The nodes of a `tf.function`, in its branches too, whose result has a row for each class."""
    graph = function.get_concrete_function(*arguments).graph.as_graph_def(add_shapes=True)
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    shapes = [(node, x) for node in nodes for x in node.attr["_output_shapes"].list.shape]
    return [node for node, shape in shapes if shape.dim and shape.dim[0].size == V]
