"""Trains the GRU model with the library's functions, in steps of its own."""

import keras
import tensorflow as tf

import sampled_seq_loss
from text_data.batching import Batch
from text_data.bitext import Bitext
from text_data.vocabulary import PAD
from text_models.recurrent import RecurrentTranslator
from text_training import options, scoring
from text_training.trainer import AfterStep, Trainer

# With B and T unknown, one trace serves every batch.
_BATCH = [tf.TensorSpec([None, None], tf.int32)] * 2


class GruLoop(Trainer):
    def __init__(self, data: Bitext, max_tokens: int | None) -> None:
        super().__init__(data.train, options.loss_name(), max_tokens, global_clipnorm=1.0)
        source, target = data.languages.source, data.languages.target
        self.network = RecurrentTranslator(len(source), target, options.HIDDEN_SIZE.value)
        self._num_sampled, self._sampler = options.sampling(self.loss, len(target))
        self.optimizer.build(self.weights)

    @property
    def weights(self) -> list[keras.Variable]:
        return self.network.trainable_variables

    @tf.function(input_signature=_BATCH)
    def _step(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = sampled_seq_loss.sampled_softmax_loss(
                target[:, 1:],
                self.network((source, target[:, :-1])),
                self.network.table,
                self.network.bias,
                num_sampled=self._num_sampled,
                sampler=self._sampler,
                ignore_class=PAD,
                # A seed from the step makes a resumed run draw what an unbroken one would.
                seed=tf.stack([options.SEED.value, tf.cast(self.optimizer.iterations, tf.int32)]),
            )
        gradients = tape.gradient(loss, self.weights)
        if not isinstance(self.optimizer, sampled_seq_loss.RowAdam):
            # Keras's optimisers need each row once, and the input embeddings repeat rows.
            gradients = sampled_seq_loss.merge_rows(gradients)
        self.optimizer.apply(gradients, self.weights)
        return loss

    @tf.function(input_signature=_BATCH)
    def _score(self, source: tf.Tensor, target: tf.Tensor) -> scoring.Score:
        labels, hidden = target[:, 1:], self.network((source, target[:, :-1]))
        return scoring.score_known_words(labels, hidden, self.network.table, self.network.bias)

    def take_steps(self, batches: list[Batch], after_step: AfterStep) -> None:
        for batch in batches:
            if after_step(float(self._step(*batch))):
                return

    def perplexity(self, batches: list[Batch]) -> float:
        return scoring.perplexity([self._score(*batch) for batch in batches])
