"""Trains a word-level language model on plain text, one sequence a line.

    python examples/language_model.py --train=text.txt

With no arguments it trains on the source of Python's standard library, and compares the sampled
softmax with the full one.
"""

import pathlib
import sysconfig
import tokenize
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from absl import flags

import corpus
import training
from decoder import Decoder

COMPARE = flags.DEFINE_bool("compare", None, "Train with both losses, and save nothing.")
SECONDS = flags.DEFINE_float("seconds", 45, "With --compare, each loss's time.", lower_bound=0)
WINDOW = flags.DEFINE_integer("window", 64, "Longer lines are cut into pieces.", 1, 4096)
SAMPLES = flags.DEFINE_integer("samples", 4, "Lines to generate.", 0, 1000)

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_LIBRARY_VALID_LINES = 1000


class LanguageModel(Decoder):
    """One GRU layer."""

    def __init__(self, vocabulary: corpus.Vocabulary, hidden_size: int) -> None:
        super().__init__(vocabulary, hidden_size)
        self.project = keras.layers.Dense(hidden_size)

    def call(self, inputs: tuple[tf.Tensor]) -> tf.Tensor:
        return self.normalize(self.project(self.read_prefix(inputs[0])))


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


def compare(make_trainer: Callable[[str], training.Trainer], valid: list[corpus.Example]) -> None:
    """Gives each loss the same time, from the same weights and on the same batches."""
    rows: list[str] = []

    def record(trainer: training.Trainer, title: str) -> None:
        rows.append(
            f"{title:22}{trainer.step:6}{trainer.timed_seconds:9.0f}"
            f"{trainer.tokens_per_second:10,.0f}{trainer.perplexity(valid):18.1f}"
        )

    full_steps = None
    for loss in ("full", "sampled"):
        trainer = make_trainer(loss)
        with training.progress_bar(loss) as bar:
            for value in trainer.train():
                training.show_speed(bar, trainer, value)
                bar.update()
                if trainer.step == full_steps:
                    record(trainer, "sampled, same steps")
                if trainer.timed_seconds > SECONDS.value:
                    break
        record(trainer, "sampled, same time" if full_steps else "full softmax")
        full_steps = trainer.step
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

    def make_trainer(loss: str) -> training.Trainer:
        hidden_size = training.HIDDEN_SIZE.value
        return training.Trainer(lambda: LanguageModel(vocabulary, hidden_size), train, loss)

    if comparing:
        compare(make_trainer, valid)
        return
    trainer = make_trainer(training.LOSS.value)
    training.fit("language_model", trainer, valid, [vocabulary], WINDOW)
    for ids in trainer.model.generate(
        (), SAMPLES.value, WINDOW.value, lambda logits: tf.random.categorical(logits, 1)[:, 0]
    ):
        print(f"sample: {vocabulary.decode(ids)}")


if __name__ == "__main__":
    flags.adopt_module_key_flags(training)
    flags.set_default(training.HIDDEN_SIZE, 128)
    flags.set_default(training.LEARNING_RATE, 5e-3)
    training.run(main)
