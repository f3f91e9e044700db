"""A GRU that predicts the next word or item, trained through `compile` and `fit`."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import corpus
import decoder
import sampled_seq_loss
import training

WINDOW = flags.DEFINE_integer("window", 64, "Longer lines are cut into pieces.", 1, 4096)


def encode(lines: Sequence[corpus.Words], vocabulary: corpus.Vocabulary) -> list[corpus.Example]:
    """Windows that overlap by one id, so that every token is a label exactly once."""
    return [
        (ids[start : start + WINDOW.value + 1],)
        for ids in map(vocabulary.encode, lines)
        for start in range(0, len(ids) - 1, WINDOW.value)
    ]


def make_model(vocabulary: corpus.Vocabulary, loss: str) -> sampled_seq_loss.SequenceModel:
    """One GRU layer, with the output table tied to the input embedding."""
    size, vocab_size = training.HIDDEN_SIZE.value, len(vocabulary)
    ids, embed = keras.Input([None], dtype="int32"), decoder.embedding(vocab_size, size)
    # Padding comes last, so it reaches no real step and needs no mask.
    states = keras.layers.GRU(size, return_sequences=True)(embed(ids) * size**0.5)
    body = keras.Model(ids, keras.layers.LayerNormalization()(keras.layers.Dense(size)(states)))
    head = sampled_seq_loss.SampledSoftmax(
        vocab_size,
        # A sample of every class is the full softmax.
        num_sampled=training.NUM_SAMPLED.value if loss == "sampled" else vocab_size,
        tie_to=embed,
        ignore_class=corpus.PAD,
        bias_initializer=sampled_seq_loss.UnigramBias(vocabulary.counts),
    )
    return sampled_seq_loss.SequenceModel(body, head)


def as_dataset(batches: list[corpus.Batch]) -> tf.data.Dataset:
    """Each id is the label of the one before it."""
    flat = [ids.ravel() for (ids,) in batches]
    packed = tf.RaggedTensor.from_row_lengths(np.concatenate(flat), list(map(len, flat)))

    def unpack(flat: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids = tf.reshape(flat, [rows, -1])
        return ids[:, :-1], ids[:, 1:]

    rows = [len(ids) for (ids,) in batches]
    return tf.data.Dataset.from_tensor_slices((packed, rows)).map(unpack)


class KerasLoop(training.Trainer):
    """Trains with `fit` and scores with `evaluate`."""

    def __init__(
        self, examples: list[corpus.Example], vocabulary: corpus.Vocabulary, loss: str
    ) -> None:
        super().__init__(examples, loss, clipnorm=1.0)
        self.model = make_model(vocabulary, loss)
        known_words = sampled_seq_loss.Perplexity(ignore_class=corpus.UNKNOWN)
        self.model.compile(self.optimizer, metrics=[known_words])
        self.optimizer.build(self.model.trainable_variables)

    @property
    def weights(self) -> list[keras.Variable]:
        return self.model.weights

    def take_steps(self, batches: list[corpus.Batch], after_step: Callable[[float], bool]) -> None:
        class Report(keras.callbacks.Callback):
            def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
                self.model.stop_training = after_step(logs["loss"])

        self.model.fit(as_dataset(batches), shuffle=False, verbose=0, callbacks=[Report()])

    def perplexity(self, batches: list[corpus.Batch]) -> float:
        return self.model.evaluate(as_dataset(batches), verbose=0, return_dict=True)["perplexity"]

    def write(self, start_ids: Any, max_length: int, **options: Any) -> np.ndarray:
        """The `[B, T]` ids from `decode`, after `[B, P]` ids. It takes the `options`."""
        embed, (*_, recur, project, normalize) = self.model.head.tie_to, self.model.body.layers

        def step(ids: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            state, _ = recur.cell(embed(ids) * recur.units**0.5, [state])
            return normalize(project(state[:, None])), state

        *prompt, last = tf.unstack(start_ids, axis=1)
        state, head = tf.zeros([len(last), recur.units]), self.model.head
        for ids in prompt:
            state = step(ids, state)[1]
        arguments = step, last, state, head.embeddings, head.bias
        return sampled_seq_loss.decode(*arguments, max_length=max_length, **options).ids.numpy()
