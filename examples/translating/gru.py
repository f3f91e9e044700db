"""A translator without an output layer, which calls the library's losses in steps of its own."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss as seq
from common.vocabulary import PAD, UNKNOWN
from translating.transformer import Search, embedding

Batch = tuple[tuple[tf.Tensor, tf.Tensor], tf.Tensor]  # The source and the prefix; the labels.

# Keras 3.16's recurrent layers obey a mask, but warn that they do not pass it on. None needs it.
warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")


class RecurrentTranslator(keras.Model):
    """A bidirectional GRU reads the source, and a GRU decoder's states attend to it."""

    def __init__(
        self, sources: int, counts: np.ndarray, width: int, seed: int = 0, **sample: Any
    ) -> None:
        """`counts` are the target words', and `sample` has options of the sampled loss."""
        super().__init__()
        self.width, self.seed, self.sample = width, seed, sample
        self.embed = embedding(len(counts), width)  # It is the output table too.
        self.recur = keras.layers.GRU(width, return_sequences=True)
        self.normalize = keras.layers.LayerNormalization()
        self.bias = self.add_weight([len(counts)], seq.UnigramBias(counts), name="bias")
        self.embed_source = embedding(sources, width)
        forwards = keras.layers.GRU(width // 2, return_sequences=True, return_state=True)
        self.encode = keras.layers.Bidirectional(forwards)
        self.bridge = keras.layers.Dense(width, "tanh")
        self.to_query = keras.layers.Dense(width // 2 * 2, use_bias=False)
        self.combine = keras.layers.Dense(width, "tanh")
        self.exact_loss = keras.metrics.Mean("exact_loss")
        self((tf.ones([1, 1], tf.int32),) * 2)

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        (inputs, labels), table = batch, self.embed.embeddings
        # A seed from the step makes a resumed run draw what an unbroken one would.
        seed = tf.stack([self.seed, tf.cast(self.optimizer.iterations, tf.int32)])
        with tf.GradientTape() as tape:
            loss = seq.sampled_softmax_loss(
                labels, self(inputs), table, self.bias, ignore_class=PAD, seed=seed, **self.sample
            )
        # Keras's optimisers need each row once. `RowAdam` would merge them itself.
        gradients = seq.merge_rows(tape.gradient(loss, self.trainable_variables))
        self.optimizer.apply(gradients, self.trainable_variables)
        return {"loss": loss}

    def test_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        (inputs, labels), table = batch, self.embed.embeddings
        known = (labels != PAD) & (labels != UNKNOWN)
        loss = seq.full_softmax_loss(labels, self(inputs), table, self.bias, weights=known)
        self.exact_loss.update_state(loss, tf.math.count_nonzero(known, dtype=tf.float32))
        return {"perplexity": tf.exp(self.exact_loss.result())}

    def call(self, inputs: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        """The `[B, T, H]` states that predict each next word."""
        source, prefix = inputs
        memory, first = self.read(source)
        # The target's padding comes last, so it reaches no real step and needs no mask.
        states = self.recur(self.embed(prefix) * self.width**0.5, initial_state=first)
        return self.attend(states, memory, source)

    def read(self, source: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The `[B, source T, H]` memory, and the decoder's first state."""
        words = self.embed_source(source) * self.width**0.5
        memory, *ends = self.encode(words, mask=tf.not_equal(source, PAD))
        return memory, self.bridge(tf.concat(ends, -1))

    def attend(self, states: tf.Tensor, memory: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
        scores = tf.matmul(self.to_query(states), tf.linalg.matrix_transpose(memory))
        shares = seq.masked_softmax(scores * self.width**-0.25, tf.not_equal(source, PAD)[:, None])
        return self.normalize(self.combine(tf.concat([states, shares @ memory], -1)))

    def start_search(self, source: tf.Tensor, beam_width: int) -> Search:
        memory, first = self.read(source)

        def step(ids: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            state, _ = self.recur.cell(self.embed(ids) * self.width**0.5, [state])
            # A sentence's hypotheses stand in for time, so that its memory needs no copies.
            states = tf.reshape(state, [-1, beam_width, self.width])
            return tf.reshape(self.attend(states, memory, source), [-1, self.width]), state

        return step, first, self.embed.embeddings, self.bias
