"""Trains a word-level language model on plain text, one sequence a line.

    python examples/language_model.py --train=text.txt

It shows `compile`, `fit` and `evaluate`. With no arguments it trains on the source of Python's
standard library, and compares the sampled softmax with the full one.
"""

import math
import pathlib
import sysconfig
import tokenize

import numpy as np
from absl import flags

import corpus
import next_token
import training
from next_token import WINDOW, KerasLoop, encode

COMPARE = flags.DEFINE_bool("compare", None, "Train with both losses, and save nothing.")
SECONDS = flags.DEFINE_float("seconds", 45, "With --compare, each loss's time.", lower_bound=0)
SAMPLES = flags.DEFINE_integer("samples", 4, "Lines to generate.", 0, 1000)

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_LIBRARY_VALID_LINES = 1000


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
    starts, never = np.full([SAMPLES.value, 1], corpus.BOUNDARY), [corpus.PAD, corpus.UNKNOWN]
    for ids in trainer.write(
        starts, WINDOW.value, sample=True, end_id=corpus.BOUNDARY, exclude=never
    ):
        print(f"sample: {vocabulary.decode(ids)}")


if __name__ == "__main__":
    flags.adopt_module_key_flags(training)
    flags.adopt_module_key_flags(next_token)
    flags.set_default(training.HIDDEN_SIZE, 128)
    flags.set_default(training.LEARNING_RATE, 5e-3)
    training.run(main)
