"""Trains a word-level language model on plain text, one sequence a line.

    python examples/language_model.py --train=text.txt

It shows `compile`, `fit` and `evaluate`. With no arguments it trains on the source of Python's
standard library, and compares the sampled softmax with the full one.
"""

import numpy as np
from absl import flags

import sampled_seq_loss
from launching import command_line
from text_data import files, standard_library
from text_data.errors import InputError
from text_data.files import Words
from text_data.vocabulary import BOUNDARY, PAD, UNKNOWN, Vocabulary
from text_models import next_token
from text_training import comparison, options, resuming, splits, windows
from text_training.keras_loop import KerasLoop

COMPARE = flags.DEFINE_bool("compare", None, "Train with both losses, and save nothing.")
SECONDS = flags.DEFINE_float("seconds", 45, "With --compare, each loss's time.", lower_bound=0)
SAMPLES = flags.DEFINE_integer("samples", 4, "Lines to generate.", 0, 1000)


def read_text(path: str) -> list[Words]:
    lines = [files.tokenize(line, options.TOKENIZED.value) for _, line in files.read_lines(path)]
    if not lines:
        raise InputError(f"{path} has no text.")
    return lines


def read_data() -> tuple[list[Words], list[Words]]:
    """The training and the validation lines."""
    if options.TRAIN.value:
        return splits.read_splits(read_text)
    if options.VALID.value:
        raise InputError("--valid needs --train.")
    return standard_library.read_splits()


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
    train_lines, valid_lines = read_data()
    vocabulary = Vocabulary(train_lines)
    if comparing and not options.LOG_UNIFORM.value:  # To show that the ids' order does not matter.
        vocabulary = vocabulary.alphabetical()
    train, valid = (windows.encode(lines, vocabulary) for lines in (train_lines, valid_lines))
    splits.describe(train, valid, len(vocabulary))
    if comparing:
        comparison.compare_losses(train, valid, vocabulary, SECONDS.value)
        return
    trainer = KerasLoop(
        train, vocabulary, options.loss_name(), resuming.max_tokens_of("language_model")
    )
    resuming.resume_and_train("language_model", trainer, valid, [vocabulary], windows.settings())
    show_samples(trainer.model, vocabulary)


if __name__ == "__main__":
    flags.adopt_module_key_flags(options)
    flags.adopt_module_key_flags(windows)
    flags.set_default(options.HIDDEN_SIZE, 128)
    flags.set_default(options.LEARNING_RATE, 5e-3)
    command_line.run(main)
