"""Trains through `compile`, `fit` and `evaluate`."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss
from text_data.batching import Batch, Example, Ids
from text_data.vocabulary import UNKNOWN, Vocabulary
from text_models import next_token
from text_training import options
from text_training.options import LossName
from text_training.trainer import AfterStep, Trainer


def as_dataset(batches: Sequence[Batch]) -> tf.data.Dataset:
    """Each target id is the label of the one before it."""

    def pack(column: Sequence[Ids]) -> tf.RaggedTensor:
        flat = np.concatenate([ids.ravel() for ids in column])
        return tf.RaggedTensor.from_row_lengths(flat, [ids.size for ids in column])

    def unpack(flat: Sequence[tf.Tensor], rows: tf.Tensor) -> tuple[object, tf.Tensor]:
        *sources, target = (tf.reshape(ids, [rows, -1]) for ids in flat)
        return (*sources, target[:, :-1]) if sources else target[:, :-1], target[:, 1:]

    columns = tuple(map(pack, zip(*batches, strict=True)))
    rows = [len(batch[0]) for batch in batches]
    return tf.data.Dataset.from_tensor_slices((columns, rows)).map(unpack)


class FitLoop(Trainer):
    """Trains with `fit` and scores with `evaluate`. A subclass makes the model."""

    def compile(self, model: keras.Model) -> None:
        """Compiles the model so that `fit` and `evaluate` each trace their step once.

        Keras traces for the shape of the first batch, whatever the dataset declares, and again when
        the length or the batch size first differs. So the steps get their own `tf.function`, with B
        and T unknown. `run_eagerly` only keeps Keras from wrapping them in another.
        """
        known_words = sampled_seq_loss.Perplexity(ignore_class=UNKNOWN)
        model.compile(self.optimizer, metrics=[known_words], run_eagerly=True)
        batch = as_dataset(self._epoch(0)[:1]).element_spec
        model.train_step = tf.function(model.train_step, [batch], autograph=False)
        model.test_step = tf.function(model.test_step, [batch], autograph=False)
        self.optimizer.build(model.trainable_variables)
        self.model = model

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


class KerasLoop(FitLoop):
    """Trains the next-token model."""

    def __init__(
        self,
        examples: list[Example],
        vocabulary: Vocabulary,
        loss: LossName,
        max_tokens: int | None,
    ) -> None:
        super().__init__(examples, loss, max_tokens, clipnorm=1.0)
        sampling = options.sampling(loss, len(vocabulary))
        model = next_token.make_model(len(vocabulary), options.HIDDEN_SIZE.value, *sampling)
        model.head.adapt(np.concatenate([ids[1:] for (ids,) in examples]))
        self.compile(model)
