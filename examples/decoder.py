"""What the examples' models share: a recurrent decoder with a tied output table."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import corpus


def embedding(vocab_size: int, hidden_size: int) -> keras.layers.Embedding:
    """Short rows, so that tied logits start small beside the bias."""
    initializer = keras.initializers.RandomNormal(stddev=0.5 * hidden_size**-0.5)
    return keras.layers.Embedding(vocab_size, hidden_size, embeddings_initializer=initializer)


class Decoder(keras.layers.Layer):
    """Subclasses map a batch, with the target's last step cut off, to `[B, T, H]` states.

    There is no output layer: the loss takes those states with `table` and `bias`.
    """

    def __init__(self, vocabulary: corpus.Vocabulary, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.embed = embedding(len(vocabulary), hidden_size)
        self.recur = keras.layers.GRU(hidden_size, return_sequences=True)
        self.normalize = keras.layers.LayerNormalization()
        # From the log frequencies the model starts as a unigram model, and ends better.
        self.bias = self.add_weight(shape=[len(vocabulary)], initializer="zeros", name="bias")
        smoothed = vocabulary.counts + 0.5
        self.bias.assign(np.log(smoothed / smoothed.sum()))

    def build(self, _: Any) -> None:
        """The inner layers build themselves in the first call."""

    @property
    def table(self) -> keras.Variable:
        return self.embed.embeddings

    def read_prefix(self, ids: tf.Tensor, state: tf.Tensor | None = None) -> tf.Tensor:
        """Padding comes last, so it reaches no real step and needs no mask."""
        return self.recur(self.embed(ids) * self.hidden_size**0.5, initial_state=state)

    def generate(
        self, context: corpus.Batch, rows: int, max_length: int, choose: Callable[..., tf.Tensor]
    ) -> list[list[int]]:
        """Extends `rows` empty targets with the ids that `choose` picks from `[B, V]` logits."""
        spec = [tf.TensorSpec([None, None], tf.int32)] * (len(context) + 1)

        @tf.function(input_signature=spec)
        def next_ids(*inputs: tf.Tensor) -> tf.Tensor:
            logits = tf.matmul(self(inputs)[:, -1], self.table, transpose_b=True) + self.bias
            # PAD and UNKNOWN are the ids below BOUNDARY, and are never written.
            return tf.cast(choose(logits[:, corpus.BOUNDARY :]), tf.int32) + corpus.BOUNDARY

        ids = np.full([rows, 1], corpus.BOUNDARY, np.int32)
        while ids.shape[1] <= max_length and not (ids[:, 1:] == corpus.BOUNDARY).any(1).all():
            ids = np.column_stack([ids, next_ids(*context, ids)])
        return ids[:, 1:].tolist()
