"""Trains a word-level language model on plain text, one sequence a line.

    python examples/language_model.py --train=text.txt

It shows `compile`, `fit` and `evaluate`. With no arguments it trains on the source of Python's
standard library, and compares the sampled softmax with the full one.
"""

import math
import pathlib
import sysconfig
import tokenize
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import corpus
import decoder
import sampled_seq_loss
import training

COMPARE = flags.DEFINE_bool("compare", None, "Train with both losses, and save nothing.")
SECONDS = flags.DEFINE_float("seconds", 45, "With --compare, each loss's time.", lower_bound=0)
WINDOW = flags.DEFINE_integer("window", 64, "Longer lines are cut into pieces.", 1, 4096)
SAMPLES = flags.DEFINE_integer("samples", 4, "Lines to generate.", 0, 1000)

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_LIBRARY_VALID_LINES = 1000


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

    def write(self, lines: int) -> list[list[int]]:
        """Samples from the model."""

        def next_logits(prefix: tf.Tensor) -> tf.Tensor:
            return self.model.head(self.model.body(prefix)[:, -1])

        return decoder.generate(
            next_logits, lines, WINDOW.value, lambda x: tf.random.categorical(x, 1)[:, 0]
        )


def read_text(path: str) -> list[corpus.Words]:
    lines = [corpus.tokenize(line, training.TOKENIZED.value) for _, line in corpus.read_lines(path)]
    if not lines:
        raise corpus.InputError(f"{path} has no text.")
    return lines


def read_standard_library() -> tuple[list[corpus.Words], list[corpus.Words]]:
    """Training lines, and validation lines from other files."""
    root, files = pathlib.Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        if _SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                files.append([words for line in file if (words := corpus.tokenize(line))])
    train, valid = ([line for file in part for line in file] for part in corpus.hold_out(files))
    return train, valid[:: len(valid) // _LIBRARY_VALID_LINES + 1]


def encode(lines: Sequence[corpus.Words], vocabulary: corpus.Vocabulary) -> list[corpus.Example]:
    """Windows that overlap by one id, so that every token is a label exactly once."""
    return [
        (ids[start : start + WINDOW.value + 1],)
        for ids in map(vocabulary.encode, lines)
        for start in range(0, len(ids) - 1, WINDOW.value)
    ]


def compare(
    train: list[corpus.Example], valid: list[corpus.Example], vocabulary: corpus.Vocabulary
) -> None:
    """Gives each loss the same time, from the same weights and on the same batches."""
    rows: list[str] = []

    def train_until(trainer: KerasLoop, title: str, last_step: float = math.inf) -> None:
        def is_done() -> bool:
            return trainer.step >= last_step or trainer.timed_seconds > SECONDS.value

        def after_step(loss: float) -> bool:
            training.show_step(bar, trainer, loss)
            return is_done()

        with training.progress_bar(title, initial=trainer.step) as bar:
            while not is_done():
                trainer.train_epoch(after_step)
        if trainer.step >= last_step or math.isinf(last_step):
            rows.append(
                f"{title:22}{trainer.step:6}{trainer.timed_seconds:9.0f}"
                f"{trainer.tokens_per_second:10,.0f}{trainer.validate(valid):18.1f}"
            )

    full = KerasLoop(train, vocabulary, "full")
    train_until(full, "full softmax")
    sampled = KerasLoop(train, vocabulary, "sampled")
    train_until(sampled, "sampled, same steps", full.step)
    train_until(sampled, "sampled, same time")
    print(f"\n{'':22}{'steps':>6}{'seconds':>9}{'tokens/s':>10}{'exact perplexity':>18}")
    print("\n".join(rows))


def wants_comparison() -> bool:
    """Unless told, the program compares when no flag asks for a model of one's own."""
    one_model = (training.LOSS, training.EPOCHS, training.STEPS, training.CHECKPOINT_DIR, SAMPLES)
    given = [f"--{flag.name}" for flag in one_model if flag.present]
    if COMPARE.value and given:
        raise corpus.InputError(f"--compare runs for --seconds, and takes no {', '.join(given)}.")
    return not (given or training.TRAIN.value) if COMPARE.value is None else COMPARE.value


def main() -> None:
    comparing = wants_comparison()
    if training.TRAIN.value:
        train_lines, valid_lines = training.read_splits(read_text)
    elif training.VALID.value:
        raise corpus.InputError("--valid needs --train.")
    else:
        train_lines, valid_lines = read_standard_library()
    vocabulary = corpus.Vocabulary(train_lines)
    train, valid = encode(train_lines, vocabulary), encode(valid_lines, vocabulary)
    training.describe(train, valid, len(vocabulary))
    if comparing:
        compare(train, valid, vocabulary)
        return
    trainer = KerasLoop(train, vocabulary, training.LOSS.value)
    training.resume_and_train("language_model", trainer, valid, [vocabulary], WINDOW)
    for ids in trainer.write(SAMPLES.value):
        print(f"sample: {vocabulary.decode(ids)}")


if __name__ == "__main__":
    flags.adopt_module_key_flags(training)
    flags.set_default(training.HIDDEN_SIZE, 128)
    flags.set_default(training.LEARNING_RATE, 5e-3)
    training.run(main)
