"""Trains the next-token model through `compile`, `fit` and `evaluate`."""

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss
from text_data.batching import Batch, Example
from text_data.vocabulary import UNKNOWN, Vocabulary
from text_models import next_token
from text_training import options
from text_training.options import LossName
from text_training.trainer import AfterStep, Trainer


def as_dataset(batches: list[Batch]) -> tf.data.Dataset:
    """Each id is the label of the one before it."""
    flat = [ids.ravel() for (ids,) in batches]
    packed = tf.RaggedTensor.from_row_lengths(np.concatenate(flat), list(map(len, flat)))

    def unpack(flat: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids = tf.reshape(flat, [rows, -1])
        return ids[:, :-1], ids[:, 1:]

    rows = [len(ids) for (ids,) in batches]
    return tf.data.Dataset.from_tensor_slices((packed, rows)).map(unpack)


def compile_for_any_shape(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """Compiles the model so that `fit` and `evaluate` each trace their step once.

    Keras traces for the shape of the first batch, whatever the dataset declares, and again when the
    length or the batch size first differs. So the steps get their own `tf.function`, with B and T
    unknown. `run_eagerly` only keeps Keras from wrapping them in another.
    """
    known_words = sampled_seq_loss.Perplexity(ignore_class=UNKNOWN)
    model.compile(optimizer, metrics=[known_words], run_eagerly=True)
    ids_and_labels = (tf.TensorSpec([None, None], tf.int32),) * 2
    model.train_step = tf.function(model.train_step, [ids_and_labels], autograph=False)
    model.test_step = tf.function(model.test_step, [ids_and_labels], autograph=False)


class KerasLoop(Trainer):
    """Trains with `fit` and scores with `evaluate`."""

    def __init__(self, examples: list[Example], vocabulary: Vocabulary, loss: LossName) -> None:
        super().__init__(examples, loss, clipnorm=1.0)
        # A sample of every class is the full softmax.
        num_sampled = options.NUM_SAMPLED.value if loss == "sampled" else len(vocabulary)
        self.model = next_token.make_model(vocabulary, options.HIDDEN_SIZE.value, num_sampled)
        compile_for_any_shape(self.model, self.optimizer)
        self.optimizer.build(self.model.trainable_variables)

    @property
    def weights(self) -> list[keras.Variable]:
        return self.model.weights

    def take_steps(self, batches: list[Batch], after_step: AfterStep) -> None:
        class Report(keras.callbacks.Callback):
            def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
                self.model.stop_training = after_step(logs["loss"])

        self.model.fit(as_dataset(batches), shuffle=False, verbose=0, callbacks=[Report()])

    def perplexity(self, batches: list[Batch]) -> float:
        return self.model.evaluate(as_dataset(batches), verbose=0, return_dict=True)["perplexity"]
