"""Trains a word-level attention encoder-decoder on a tab-separated file of sentence pairs.

    python examples/translate.py --train=pairs.tsv

It shows the loss in a custom step, and `decode`. Run it again to resume from its checkpoint.
"""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from absl import flags

import sampled_seq_loss
from launching import command_line
from text_data import batching, files, lexicon
from text_data.batching import Batch, Example
from text_data.bitext import Bitext
from text_data.files import Pair
from text_data.vocabulary import PAD, Vocabulary
from text_models.translator import Translator
from text_training import options, resuming, scoring, splits
from text_training.trainer import AfterStep, Trainer

MAX_LENGTH = flags.DEFINE_integer("max_length", 256, "Refuse longer sentences.", lower_bound=1)
QUOTED = flags.DEFINE_bool("quoted", None, "Whether columns are quoted as a spreadsheet does it.")
SAMPLES = flags.DEFINE_integer("samples", 8, "Translations to show.", 0, 1000)
BEAM_WIDTH = flags.DEFINE_integer("beam_width", 4, "Hypotheses for each sentence.", 1, 64)
SHORTLIST = flags.DEFINE_integer("shortlist", 20, "Translations of a word; 0 for all.", 0, 1000)
FREQUENT = flags.DEFINE_integer("frequent", 1000, "Words on every shortlist.", lower_bound=0)

# With B and T unknown, one trace serves every batch.
_BATCH = [tf.TensorSpec([None, None], tf.int32)] * 2


class CustomLoop(Trainer):
    """Trains and scores with the library's functions, in steps of its own."""

    def __init__(self, examples: Sequence[Example], source_size: int, target: Vocabulary) -> None:
        super().__init__(examples, options.loss_name(), global_clipnorm=1.0)
        self.model = Translator(source_size, target, options.HIDDEN_SIZE.value)
        self.model(tuple(map(tf.constant, batching.pad(examples[:1]))))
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
                num_sampled=options.NUM_SAMPLED.value,
                ignore_class=PAD,
                # A seed from the step makes a resumed run draw what an unbroken one would.
                seed=tf.stack([options.SEED.value, tf.cast(self.optimizer.iterations, tf.int32)]),
                training=self.loss == "sampled",  # False gives the full softmax.
            )
        gradients = tape.gradient(loss, self.weights)
        if not isinstance(self.optimizer, sampled_seq_loss.RowAdam):
            # Keras's optimisers need each row once, and the input embeddings repeat rows.
            gradients = sampled_seq_loss.merge_rows(gradients)
        self.optimizer.apply(gradients, self.weights)
        return loss

    @tf.function(input_signature=_BATCH)
    def _score(self, source: tf.Tensor, target: tf.Tensor) -> scoring.Score:
        labels, hidden = target[:, 1:], self.model((source, target[:, :-1]))
        return scoring.score_known_words(labels, hidden, self.model.table, self.model.bias)

    def take_steps(self, batches: list[Batch], after_step: AfterStep) -> None:
        for batch in batches:
            if after_step(float(self._step(*batch))):
                return

    def perplexity(self, batches: list[Batch]) -> float:
        return scoring.perplexity([self._score(*batch) for batch in batches])


def read_data() -> Bitext:
    def read(path: str) -> list[Pair]:
        return files.read_pairs(path, MAX_LENGTH.value, options.TOKENIZED.value, QUOTED.value)

    return Bitext(*splits.read_splits(read))


def resume_and_train(data: Bitext) -> Translator:
    splits.describe(data.train, data.valid, len(data.target))
    trainer = CustomLoop(data.train, len(data.source), data.target)
    resuming.resume_and_train("translate", trainer, data.valid, [data.source, data.target], QUOTED)
    return trainer.model


def make_translate(
    model: Translator, data: Bitext, with_shortlist: bool
) -> Callable[[tf.Tensor], tf.Tensor]:
    """The function from `[B, T]` sources to the ids of their translations."""
    if with_shortlist:
        table = lexicon.likely_translations(data.train, len(data.source), SHORTLIST.value)

    @tf.function(input_signature=_BATCH[:1], autograph=False)
    def translate(source: tf.Tensor) -> tf.Tensor:
        if not with_shortlist:
            return model.translate(source, BEAM_WIDTH.value)
        return model.translate(source, BEAM_WIDTH.value, tf.gather(table, source), FREQUENT.value)

    return translate


def main() -> None:
    data = read_data()
    translate = make_translate(resume_and_train(data), data, SHORTLIST.value > 0)
    outputs = data.as_text([translate(sources) for sources in data.source_batches()])
    print(f"Validation BLEU, on tokens: {data.bleu(outputs):.2f}")
    for (words, reference), output in zip(data.valid_words[: SAMPLES.value], outputs, strict=False):
        print(f"\nsource:    {' '.join(words)}\nreference: {' '.join(reference)}")
        print(f"model:     {output}")


if __name__ == "__main__":
    flags.adopt_module_key_flags(options)
    flags.mark_flag_as_required("train")
    command_line.run(main)
