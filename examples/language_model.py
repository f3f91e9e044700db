"""Trains a word-level language model on plain text, one sequence a line, and samples from it.

    python examples/language_model.py --train=text.txt

With no arguments it compares the sampled softmax with the full one, on the source of Python's
standard library. The model, with `SampledSoftmax` and `SequenceModel`, is `common/next_token.py`.
"""

import pathlib
import sys
import sysconfig
import tokenize

import numpy as np
from absl import flags

from common import batches, next_token, options, program, text
from common.next_token import Lines
from common.training import Training
from common.vocabulary import BOUNDARY, PAD, RESERVED, UNKNOWN, Vocabulary

COMPARE = flags.DEFINE_bool("compare", None, "Train with both losses, and save nothing.")
SECONDS = flags.DEFINE_float("seconds", 45, "With --compare, each loss's time.", lower_bound=0)
SAMPLES = flags.DEFINE_integer("samples", 4, "Lines to generate.", 0, 1000)

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def read_text(path: str) -> Lines:
    if lines := [text.tokenize(x, options.TOKENIZED.value) for _, x in text.read_lines(path)]:
        return lines
    raise program.InputError(f"{path} has no text.")


def read_standard_library() -> list[Lines]:
    """Training lines, and 1,000 validation lines from other files."""
    root, splits = pathlib.Path(sysconfig.get_path("stdlib")), [Lines(), Lines()]
    paths = [x for x in root.rglob("*.py") if _NOT_LIBRARY.isdisjoint(x.relative_to(root).parts)]
    for number, path in enumerate(sorted(paths)):
        with tokenize.open(path) as file:
            splits[number in text.held_out(len(paths))] += filter(None, map(text.tokenize, file))
    return [splits[0], splits[1][:: len(splits[1]) // 1000 + 1]]


def compare_losses(splits: list[Lines], vocabulary: Vocabulary) -> None:
    """Gives each loss the same time, from the same weights and on the same batches."""
    if not options.LOG_UNIFORM.value:  # To show that the order of the ids does not matter.
        vocabulary = Vocabulary([*RESERVED, *sorted(vocabulary.words[len(RESERVED) :])])
    train, valid = next_token.encode(splits, vocabulary)
    epochs = batches.Epochs(train, options.rows({}), options.MAX_TOKENS.value, options.SEED.value)
    models = (next_token.make_model(len(vocabulary), train, x) for x in ("full", "sampled"))
    full, sampled = (Training(model, epochs) for model in models)

    def show(title: str, run: Training, last_step: int = sys.maxsize) -> None:
        run.most_seconds = max(SECONDS.value, 1e-9)
        for dataset in run.until(last_step):
            run.model.fit(dataset, callbacks=[run], shuffle=False, verbose=0)
        _, exact = run.model.evaluate(batches.as_dataset(epochs.batch(valid)), verbose=0)
        if last_step in (run.step, sys.maxsize):  # With few words, its time may run out first.
            speed = f"{run.seconds:9.0f}{run.tokens / run.seconds:10,.0f}"
            print(f"{title:22}{run.step:6}{speed}{exact:18.1f}")

    print(f"\n{'':22}{'steps':>6}{'seconds':>9}{'tokens/s':>10}{'exact perplexity':>18}")
    show("full softmax", full)
    show("sampled, same steps", sampled, full.step)
    show("sampled, same time", sampled)


def main() -> None:
    one_model = options.LOSS, options.EPOCHS, options.STEPS, options.CHECKPOINT_DIR, SAMPLES
    given = [f"--{flag.name}" for flag in one_model if flag.present]
    if COMPARE.value and given:
        raise program.InputError(f"--compare runs for --seconds, and takes no {', '.join(given)}.")
    has_files = options.TRAIN.value or options.VALID.value
    splits = next_token.read_splits(read_text, list) if has_files else read_standard_library()
    vocabulary = Vocabulary.of(splits[0])
    if COMPARE.value or (COMPARE.value is None and not (given or has_files)):
        return compare_losses(splits, vocabulary)

    model = next_token.train("language_model", splits, vocabulary)
    prompts, longest = np.full([SAMPLES.value, 1], BOUNDARY, np.int32), next_token.WINDOW.value
    for ids in next_token.generate(
        model, prompts, max_length=longest, sample=True, end_id=BOUNDARY, exclude=[PAD, UNKNOWN]
    ):
        print("sample:", *vocabulary.decode(ids))


if __name__ == "__main__":
    flags.adopt_module_key_flags(options)
    flags.adopt_module_key_flags(next_token)
    flags.set_default(options.HIDDEN_SIZE, 128)
    flags.set_default(options.LEARNING_RATE, 5e-3)
    program.run(main)
