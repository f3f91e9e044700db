"""Trains a word-level attention encoder-decoder on a tab-separated file of sentence pairs.

    python examples/translate.py --train=pairs.tsv

It shows the loss in a custom training step. Run it again to resume from its checkpoint.
"""

import warnings
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import corpus
import decoder
import sampled_seq_loss
import training

MAX_LENGTH = flags.DEFINE_integer("max_length", 256, "Refuse longer sentences.", lower_bound=1)
QUOTED = flags.DEFINE_bool("quoted", None, "Whether columns are quoted as a spreadsheet does it.")
SAMPLES = flags.DEFINE_integer("samples", 8, "Validation sentences to translate.", 0, 1000)

# With B and T unknown, one trace serves every batch.
_BATCH = [tf.TensorSpec([None, None], tf.int32)] * 2

# Keras 3.16's recurrent layers obey a mask, but warn that they do not pass it on. None needs it.
warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")


class Translator(keras.layers.Layer):
    """A bidirectional GRU reads the source, and a GRU decoder's states attend to it.

    There is no output layer: the loss takes the states with `table` and `bias`.
    """

    def __init__(self, source_size: int, target: corpus.Vocabulary, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.embed = decoder.embedding(len(target), hidden_size)
        self.recur = keras.layers.GRU(hidden_size, return_sequences=True)
        self.normalize = keras.layers.LayerNormalization()
        start = sampled_seq_loss.UnigramBias(target.counts)
        self.bias = self.add_weight(shape=[len(target)], initializer=start, name="bias")
        self.embed_source = decoder.embedding(source_size, hidden_size)
        self.encode = keras.layers.Bidirectional(
            keras.layers.GRU(hidden_size // 2, return_sequences=True, return_state=True)
        )
        self.bridge = keras.layers.Dense(hidden_size, "tanh")
        self.to_query = keras.layers.Dense(hidden_size // 2 * 2, use_bias=False)
        self.combine = keras.layers.Dense(hidden_size, "tanh")

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    @property
    def table(self) -> keras.Variable:
        return self.embed.embeddings

    def call(self, inputs: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        source, prefix = inputs
        real = tf.not_equal(source, corpus.PAD)
        words = self.embed_source(source) * self.hidden_size**0.5
        memory, *ends = self.encode(words, mask=real)  # [B, source T, H]
        # The target's padding comes last, so it reaches no real step and needs no mask.
        written = self.embed(prefix) * self.hidden_size**0.5
        states = self.recur(written, initial_state=self.bridge(tf.concat(ends, -1)))  # [B, T, H]
        scores = tf.matmul(self.to_query(states), tf.linalg.matrix_transpose(memory))
        attention = tf.nn.softmax(tf.where(real[:, None], scores * self.hidden_size**-0.25, -1e9))
        return self.normalize(self.combine(tf.concat([states, attention @ memory], -1)))


class CustomLoop(training.Trainer):
    """Trains and scores with the library's functions, in steps of its own."""

    def __init__(
        self, examples: Sequence[corpus.Example], source_size: int, target: corpus.Vocabulary
    ) -> None:
        super().__init__(examples, training.LOSS.value, global_clipnorm=1.0)
        self.model = Translator(source_size, target, training.HIDDEN_SIZE.value)
        self.model(tuple(map(tf.constant, corpus.pad(examples[:1]))))
        self.optimizer.build(self.weights)

    @property
    def weights(self) -> list[keras.Variable]:
        return self.model.trainable_variables

    @tf.function(input_signature=_BATCH)
    def _step(self, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = sampled_seq_loss.sampled_softmax_loss(
                target[:, 1:],
                self.model((source, target[:, :-1])),
                self.model.table,
                self.model.bias,
                num_sampled=training.NUM_SAMPLED.value,
                ignore_class=corpus.PAD,
                # A seed from the step makes a resumed run draw what an unbroken one would.
                seed=tf.stack([training.SEED.value, tf.cast(self.optimizer.iterations, tf.int32)]),
                training=self.loss == "sampled",  # False gives the full softmax.
            )
        gradients = tape.gradient(loss, self.weights)
        if not isinstance(self.optimizer, sampled_seq_loss.RowAdam):
            # Keras's optimisers need each row once, and the input embeddings repeat rows.
            gradients = sampled_seq_loss.merge_rows(gradients)
        self.optimizer.apply(gradients, self.weights)
        return loss

    @tf.function(input_signature=_BATCH)
    def _score(self, source: tf.Tensor, target: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        labels, hidden = target[:, 1:], self.model((source, target[:, :-1]))
        known = (labels != corpus.PAD) & (labels != corpus.UNKNOWN)
        total = sampled_seq_loss.full_softmax_loss(
            labels, hidden, self.model.table, self.model.bias, weights=known, reduction="sum"
        )
        return total, tf.math.count_nonzero(known)

    def take_steps(self, batches: list[corpus.Batch], after_step: Callable[[float], bool]) -> None:
        for batch in batches:
            if after_step(float(self._step(*batch))):
                return

    def perplexity(self, batches: list[corpus.Batch]) -> float:
        total, count = np.array([self._score(*batch) for batch in batches], np.float64).sum(0)
        return float(np.exp(total / count))

    def translate(self, sources: np.ndarray) -> list[list[int]]:
        """Greedily."""

        def next_logits(prefix: tf.Tensor) -> tf.Tensor:
            state = self.model((tf.constant(sources), prefix))[:, -1]
            return tf.matmul(state, self.model.table, transpose_b=True) + self.model.bias

        rows, length = sources.shape
        return decoder.generate(next_logits, rows, 2 * length, lambda x: tf.argmax(x, 1))


def main() -> None:
    def read(path: str) -> list[tuple[corpus.Words, corpus.Words]]:
        return corpus.read_pairs(path, MAX_LENGTH.value, training.TOKENIZED.value, QUOTED.value)

    train_pairs, valid_pairs = training.read_splits(read)
    source, target = (corpus.Vocabulary(side) for side in zip(*train_pairs, strict=True))
    train, valid = (
        [(source.encode(words), target.encode(translation)) for words, translation in pairs]
        for pairs in (train_pairs, valid_pairs)
    )
    training.describe(train, valid, len(target))
    trainer = CustomLoop(train, len(source), target)
    training.resume_and_train("translate", trainer, valid, [source, target], QUOTED)

    if shown := valid[: SAMPLES.value]:
        outputs = trainer.translate(corpus.pad(shown)[0])
        for (words, reference), ids in zip(valid_pairs, outputs, strict=False):
            print(f"\nsource:    {' '.join(words)}\nreference: {' '.join(reference)}")
            print(f"model:     {target.decode(ids)}")


if __name__ == "__main__":
    flags.adopt_module_key_flags(training)
    flags.mark_flag_as_required("train")
    training.run(main)
