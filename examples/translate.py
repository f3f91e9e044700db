"""Trains a word-level attention encoder-decoder on a tab-separated file of sentence pairs.

    python examples/translate.py --train=pairs.tsv

Run it again to resume from its checkpoint.
"""

import warnings

import keras
import tensorflow as tf
from absl import flags

import corpus
import training
from decoder import Decoder, embedding

MAX_LENGTH = flags.DEFINE_integer("max_length", 256, "Refuse longer sentences.", lower_bound=1)
QUOTED = flags.DEFINE_bool("quoted", None, "Whether columns are quoted as a spreadsheet does it.")
SAMPLES = flags.DEFINE_integer("samples", 8, "Validation sentences to translate.", 0, 1000)

# Keras 3.16's recurrent layers obey a mask, but warn that they do not pass it on. None needs it.
warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")


class Translator(Decoder):
    """A bidirectional GRU reads the source, and the decoder's states attend to it."""

    def __init__(self, source_size: int, target: corpus.Vocabulary, hidden_size: int) -> None:
        super().__init__(target, hidden_size)
        self.embed_source = embedding(source_size, hidden_size)
        self.encode = keras.layers.Bidirectional(
            keras.layers.GRU(hidden_size // 2, return_sequences=True, return_state=True)
        )
        self.bridge = keras.layers.Dense(hidden_size, "tanh")
        self.to_query = keras.layers.Dense(hidden_size // 2 * 2, use_bias=False)
        self.combine = keras.layers.Dense(hidden_size, "tanh")

    def call(self, inputs: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        source, prefix = inputs
        real = tf.not_equal(source, corpus.PAD)
        words = self.embed_source(source) * self.hidden_size**0.5
        memory, *ends = self.encode(words, mask=real)  # [B, source T, H]
        states = self.read_prefix(prefix, self.bridge(tf.concat(ends, -1)))  # [B, T, H]
        scores = tf.matmul(self.to_query(states), tf.linalg.matrix_transpose(memory))
        attention = tf.nn.softmax(tf.where(real[:, None], scores * self.hidden_size**-0.25, -1e9))
        return self.normalize(self.combine(tf.concat([states, attention @ memory], -1)))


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
    trainer = training.Trainer(
        lambda: Translator(len(source), target, training.HIDDEN_SIZE.value),
        train,
        training.LOSS.value,
    )
    training.fit("translate", trainer, valid, [source, target], QUOTED)

    if shown := valid[: SAMPLES.value]:
        sources, _ = corpus.pad(shown)
        outputs = trainer.model.generate(
            (sources,), len(shown), 2 * sources.shape[1], lambda logits: tf.argmax(logits, 1)
        )
        for (words, reference), ids in zip(valid_pairs, outputs, strict=False):
            print(f"\nsource:    {' '.join(words)}\nreference: {' '.join(reference)}")
            print(f"model:     {target.decode(ids)}")


if __name__ == "__main__":
    flags.adopt_module_key_flags(training)
    flags.mark_flag_as_required("train")
    training.run(main)
