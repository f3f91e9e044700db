"""Perplexity against training time, for the full softmax and for each way to pick candidates.

python benchmarks/quality.py --pairs=train.tsv,valid.tsv --text=train.txt,valid.txt --plot=out.svg
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

from absl import app, flags

import language_model
from contest import results
from contest.methods import FOR_PAIRS, FOR_TEXT, REPEATED_FOR_PAIRS, REPEATED_FOR_TEXT, Method
from contest.run import Run, race
from contest.task import Task
from launching import command_line
from measuring import on_tensorflow, timing
from text_data import pairs
from text_data.bitext import Bitext
from text_data.errors import InputError
from text_data.splitting import WholeWords
from text_data.vocabulary import Vocabulary
from text_training import options, windows

PAIRS = flags.DEFINE_list("pairs", None, "TRAIN,VALID: sentence pairs, as for translate.py.")
TEXT = flags.DEFINE_list("text", None, "TRAIN,VALID: text with blanks between its tokens.")
PLOT = flags.DEFINE_string("plot", None, "The .svg or .png file to draw in.")
SEEDS = flags.DEFINE_integer(
    "seeds", None, "Run the guided sampler's shorter contest, with this many seeds.", lower_bound=1
)

for _files in (PAIRS, TEXT):
    flags.register_validator(_files, lambda x: x is None or len(x) == 2, "must be TRAIN,VALID")
flags.register_validator(
    PLOT,
    lambda x: x is None or (x.endswith((".svg", ".png")) and pathlib.Path(x).parent.is_dir()),
    "must be an .svg or .png file in a folder that exists",
)

_LONGEST_SENTENCE = 256
_PAIRS_PER_WINDOW = 4  # So that the batches of both contests have about as many tokens.


class Contest(NamedTuple):
    name: str
    task: Task
    methods: Sequence[Method]
    points: int  # How often each run is validated.


def translation(paths: Sequence[str]) -> Task:
    train, valid = (pairs.read_pairs(path) for path in paths)
    data = Bitext(train, valid, WholeWords(), _LONGEST_SENTENCE)
    source, target = data.languages.source, data.languages.target
    epochs = 1 if SEEDS.value else 2
    sizes = options.BATCH_SIZE.value, epochs, options.STEPS.value
    return Task(data.train, data.valid, len(source), target.counts, *sizes)


def language(paths: Sequence[str]) -> Task:
    parts = [language_model.read_text(path) for path in paths]
    vocabulary = Vocabulary(parts[0])
    train, valid = (windows.encode(lines, vocabulary) for lines in parts)
    batch_size = max(options.BATCH_SIZE.value // _PAIRS_PER_WINDOW, 1)
    return Task(train, valid, None, vocabulary.counts, batch_size, 1, options.STEPS.value)


def check_vocabulary(name: str, task: Task) -> None:
    """A sample that holds every word would be the full softmax."""
    most = max(method.num_sampled or 0 for method in FOR_PAIRS)
    if len(task.counts) <= most:
        raise InputError(
            f"{name} needs over {most:,} target words. Received: {len(task.counts):,}."
        )


def read_contests() -> list[Contest]:
    contests = []
    if PAIRS.value:
        methods = REPEATED_FOR_PAIRS if SEEDS.value else FOR_PAIRS
        contests.append(Contest("Translation", translation(PAIRS.value), methods, points=8))
    if TEXT.value:
        methods, points = (REPEATED_FOR_TEXT, 1) if SEEDS.value else (FOR_TEXT, 4)
        contests.append(Contest("Language model", language(TEXT.value), methods, points))
    if not contests:
        raise app.UsageError("Pass --pairs, --text or both.")
    for contest in contests:
        check_vocabulary(contest.name, contest.task)
        timing.check_only(method.title for method in contest.methods)
    return contests


def main() -> None:
    contests = read_contests()
    print(on_tensorflow.describe_machine())
    finished = {}
    for name, task, methods, points in contests:
        title = f"{name}, V={len(task.counts):,}"
        by_seed = []
        for seed in range(options.SEED.value, options.SEED.value + (SEEDS.value or 1)):
            runs = [Run(task, x, seed) for x in methods if timing.is_selected(x.title)]
            finished[title] = runs
            race(runs, points)
            print(f"\n{title}, {task.steps:,} steps, seed {seed}")
            results.show(runs)
            by_seed.append(runs)
        if len(by_seed) > 1:
            print(f"\n{title}, mean of {len(by_seed)} seeds")
            results.show_means(by_seed)
        if PLOT.value:
            results.plot(finished, PLOT.value)


if __name__ == "__main__":
    flags.set_default(options.HIDDEN_SIZE, 128)
    flags.set_default(options.LEARNING_RATE, 4e-3)
    flags.set_default(options.TOKENIZED, True)
    command_line.run(main)
