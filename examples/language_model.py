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

import sampled_seq_loss
from launching import command_line
from text_data import files
from text_data.batching import Example
from text_data.errors import InputError
from text_data.files import Words
from text_data.vocabulary import BOUNDARY, PAD, UNKNOWN, Vocabulary
from text_models import next_token
from text_training import options, progress, resuming, splits, windows
from text_training.keras_loop import KerasLoop

COMPARE = flags.DEFINE_bool("compare", None, "Train with both losses, and save nothing.")
SECONDS = flags.DEFINE_float("seconds", 45, "With --compare, each loss's time.", lower_bound=0)
SAMPLES = flags.DEFINE_integer("samples", 4, "Lines to generate.", 0, 1000)

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_LIBRARY_VALID_LINES = 1000


def read_text(path: str) -> list[Words]:
    lines = [files.tokenize(line, options.TOKENIZED.value) for _, line in files.read_lines(path)]
    if not lines:
        raise InputError(f"{path} has no text.")
    return lines


def read_standard_library() -> tuple[list[Words], list[Words]]:
    """Training lines, and validation lines from other files."""
    root, modules = pathlib.Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        if _SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                modules.append([words for line in file if (words := files.tokenize(line))])
    train, valid = ([line for lines in part for line in lines] for part in files.hold_out(modules))
    return train, valid[:: len(valid) // _LIBRARY_VALID_LINES + 1]


def compare(train: list[Example], valid: list[Example], vocabulary: Vocabulary) -> None:
    """Gives each loss the same time, from the same weights and on the same batches."""
    rows: list[str] = []

    def train_until(trainer: KerasLoop, title: str, last_step: float = math.inf) -> None:
        def is_done() -> bool:
            return trainer.step >= last_step or trainer.timed_seconds > SECONDS.value

        def after_step(loss: float) -> bool:
            progress.show_step(bar, trainer, loss)
            return is_done()

        with progress.progress_bar(title, initial=trainer.step) as bar:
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
    one_model = (options.LOSS, options.EPOCHS, options.STEPS, options.CHECKPOINT_DIR, SAMPLES)
    given = [f"--{flag.name}" for flag in one_model if flag.present]
    if COMPARE.value and given:
        raise InputError(f"--compare runs for --seconds, and takes no {', '.join(given)}.")
    return not (given or options.TRAIN.value) if COMPARE.value is None else COMPARE.value


def show_samples(model: sampled_seq_loss.SequenceModel, vocabulary: Vocabulary) -> None:
    prompts = np.full([SAMPLES.value, 1], BOUNDARY, np.int32)
    lines = next_token.generate(
        model, prompts, windows.WINDOW.value, sample=True, end_id=BOUNDARY, exclude=[PAD, UNKNOWN]
    )
    for ids in lines:
        print(f"sample: {vocabulary.decode(ids)}")


def main() -> None:
    comparing = wants_comparison()
    if options.TRAIN.value:
        train_lines, valid_lines = splits.read_splits(read_text)
    elif options.VALID.value:
        raise InputError("--valid needs --train.")
    else:
        train_lines, valid_lines = read_standard_library()
    vocabulary = Vocabulary(train_lines)
    train, valid = (windows.encode(lines, vocabulary) for lines in (train_lines, valid_lines))
    splits.describe(train, valid, len(vocabulary))
    if comparing:
        compare(train, valid, vocabulary)
        return
    trainer = KerasLoop(train, vocabulary, options.loss_name())
    resuming.resume_and_train("language_model", trainer, valid, [vocabulary], windows.WINDOW)
    show_samples(trainer.model, vocabulary)


if __name__ == "__main__":
    flags.adopt_module_key_flags(options)
    flags.adopt_module_key_flags(windows)
    flags.set_default(options.HIDDEN_SIZE, 128)
    flags.set_default(options.LEARNING_RATE, 5e-3)
    command_line.run(main)
