"""The translation example's GRU model."""

import warnings

import keras
import tensorflow as tf

import sampled_seq_loss
from text_data.vocabulary import PAD, Vocabulary
from text_models.embedding import tied_embedding
from text_models.search import Beam, search

# Keras 3.16's recurrent layers obey a mask, but warn that they do not pass it on. None needs it.
warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")


class RecurrentTranslator(keras.layers.Layer):
    """A bidirectional GRU reads the source, and a GRU decoder's states attend to it.

    There is no output layer: the loss takes the states with `table` and `bias`.
    """

    def __init__(self, source_size: int, target: Vocabulary, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.embed = tied_embedding(len(target), hidden_size)
        self.recur = keras.layers.GRU(hidden_size, return_sequences=True)
        self.normalize = keras.layers.LayerNormalization()
        start = sampled_seq_loss.UnigramBias(target.counts)
        self.bias = self.add_weight(shape=[len(target)], initializer=start, name="bias")
        self.embed_source = tied_embedding(source_size, hidden_size)
        self.encode = keras.layers.Bidirectional(
            keras.layers.GRU(hidden_size // 2, return_sequences=True, return_state=True)
        )
        self.bridge = keras.layers.Dense(hidden_size, "tanh")
        self.to_query = keras.layers.Dense(hidden_size // 2 * 2, use_bias=False)
        self.combine = keras.layers.Dense(hidden_size, "tanh")
        self((tf.ones([1, 1], tf.int32),) * 2)

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    @property
    def table(self) -> keras.Variable:
        return self.embed.embeddings

    def call(self, inputs: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        source, prefix = inputs
        memory, first = self.read(source)
        # The target's padding comes last, so it reaches no real step and needs no mask.
        states = self.recur(self.embed(prefix) * self.hidden_size**0.5, initial_state=first)
        return self.attend(states, memory, source)

    def read(self, source: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The `[B, source T, H]` memory, and the decoder's first state."""
        words = self.embed_source(source) * self.hidden_size**0.5
        memory, *ends = self.encode(words, mask=tf.not_equal(source, PAD))
        return memory, self.bridge(tf.concat(ends, -1))

    def attend(self, states: tf.Tensor, memory: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
        """From the GRU's `[B, T, H]` states to those that predict a word."""
        scores = tf.matmul(self.to_query(states), tf.linalg.matrix_transpose(memory))
        real = tf.not_equal(source, PAD)[:, None]
        attention = sampled_seq_loss.masked_softmax(scores * self.hidden_size**-0.25, real)
        return self.normalize(self.combine(tf.concat([states, attention @ memory], -1)))

    def translate(self, source: tf.Tensor, beam: Beam) -> tf.Tensor:
        """The `[B, T]` ids that a beam search finds."""
        memory, first = self.read(source)

        def step(ids: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            state, _ = self.recur.cell(self.embed(ids) * self.hidden_size**0.5, [state])
            # A sentence's hypotheses stand in for time, so that its memory needs no copies.
            states = tf.reshape(state, [-1, beam.width, self.hidden_size])
            return tf.reshape(self.attend(states, memory, source), [-1, self.hidden_size]), state

        return search(step, first, self.table, self.bias, source, beam)
