"""Dense float64 logits and divergences in TensorFlow's own ops, whose gradients a tape gives."""

import numpy as np
import tensorflow as tf


def log_probs(hidden, table, bias, divisor=1.0, exclude=None, **options):
    """`[B, T, V]`, with -1e9 for the ids that a row excludes; and log Z."""
    if options.get("similarity") == "cosine":
        hidden, table = (x / tf.norm(x, axis=-1, keepdims=True) for x in (hidden, table))
    logits = (tf.einsum("bth,vh->btv", hidden, table) + bias) / options.get("temperature", 1)
    if cap := options.get("soft_cap"):
        logits = cap * tf.tanh(logits / cap)
    logits /= divisor
    if exclude is not None:
        is_excluded = np.array([np.isin(range(len(bias.numpy())), ids) for ids in exclude])
        logits = tf.where(is_excluded[:, None], tf.constant(-1e9, tf.float64), logits)
    return tf.nn.log_softmax(logits), tf.reduce_logsumexp(logits, -1)


def kl(one, other):
    return tf.reduce_sum(tf.exp(one) * (one - other), -1)


def divergence(kind, teacher, student):
    """From both sides' log-probabilities."""
    mixture = tf.reduce_logsumexp([teacher, student], 0) - np.log(2)
    both = (kl(teacher, mixture) + kl(student, mixture)) / 2
    return {"forward": kl(teacher, student), "reverse": kl(student, teacher)}.get(kind, both)


def with_gradients(function, batch):
    """The value of `function(hidden, table, bias)`, and its three gradients."""
    sources = [tf.constant(x) for x in batch.inputs[1:]]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = function(*sources)
    return [value, *map(tf.convert_to_tensor, tape.gradient(value, sources))]
