"""What the text examples' decoders share: the start of a tied output layer, and writing."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import corpus


def embedding(vocab_size: int, hidden_size: int) -> keras.layers.Embedding:
    """Short rows, so that tied logits start small beside the bias."""
    initializer = keras.initializers.RandomNormal(stddev=0.5 * hidden_size**-0.5)
    return keras.layers.Embedding(vocab_size, hidden_size, embeddings_initializer=initializer)


def generate(
    next_logits: Callable[[tf.Tensor], tf.Tensor],
    rows: int,
    max_length: int,
    choose: Callable[[tf.Tensor], tf.Tensor],
) -> list[list[int]]:
    """Extends `rows` empty targets with the ids that `choose` picks from `[B, V]` logits."""

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)])
    def next_ids(prefix: tf.Tensor) -> tf.Tensor:
        # PAD and UNKNOWN are the ids below BOUNDARY, and are never written.
        allowed = next_logits(prefix)[:, corpus.BOUNDARY :]
        return tf.cast(choose(allowed), tf.int32) + corpus.BOUNDARY

    ids = np.full([rows, 1], corpus.BOUNDARY, np.int32)
    while ids.shape[1] <= max_length and not (ids[:, 1:] == corpus.BOUNDARY).any(1).all():
        ids = np.column_stack([ids, next_ids(ids)])
    return ids[:, 1:].tolist()
