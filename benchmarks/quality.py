"""Perplexity against training time, for the full softmax and for each way to pick candidates.

python benchmarks/quality.py --pairs=train.tsv,valid.tsv --text=train.txt,valid.txt --seeds=3
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import numpy as np
from absl import app, flags

import language_model
from common import next_token, options, program, text
from common.program import InputError
from common.vocabulary import Vocabulary
from contest import methods, results
from contest.bitext import LONGEST, Bitext
from contest.methods import Method
from contest.run import Run, race
from contest.task import Task
from measuring import on_tensorflow, timing
from translating.pairs import Pairs
from translating.splitting import WholeWords

PAIRS = flags.DEFINE_list("pairs", None, "TRAIN,VALID: sentence pairs, as for translate.py.")
TEXT = flags.DEFINE_list("text", None, "TRAIN,VALID: text with blanks between its tokens.")
PARALLEL = flags.DEFINE_list(
    "parallel", None, "SOURCE,TARGET,VALID_SOURCE,VALID_TARGET: a source script without blanks."
)
SHARE = flags.DEFINE_float("share", 0.25, "The share of --parallel's pairs that train.", 1e-3, 1)
CONTEST = flags.DEFINE_enum(
    "contest", "default", ["default", "guided", "sizes"], "The first has shuffled ids."
)
SEEDS = flags.DEFINE_integer("seeds", 1, "How often each method runs.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", None, "The .svg or .png file to draw in.")

for _files in (PAIRS, TEXT):
    flags.register_validator(_files, lambda x: x is None or len(x) == 2, "must be TRAIN,VALID")
flags.register_validator(PARALLEL, lambda x: x is None or len(x) == 4, "must be four files")
flags.register_validator(
    PLOT,
    lambda x: x is None or (x.endswith((".svg", ".png")) and pathlib.Path(x).parent.is_dir()),
    "must be an .svg or .png file in a folder that exists",
)

_PAIRS_PER_WINDOW = 4  # So that the batches of both contests have about as many tokens.


class Contest(NamedTuple):
    name: str
    task: Task
    methods: Sequence[Method]
    points: int  # How often each run is validated.


def translation(paths: Sequence[str]) -> Task:
    train, valid = (Pairs(path) for path in paths)
    data = Bitext(train, valid, WholeWords())
    source, target = data.source, data.target
    epochs = 2 if CONTEST.value == "sizes" else 1
    sizes = options.BATCH_SIZE.value, epochs, options.STEPS.value
    return Task(data.train, data.valid, len(source), target.counts, *sizes)


def characters_to_words(paths: Sequence[str]) -> Task:
    """Every target word of the whole file is a class, whether or not its pair trains."""

    def read(source: str, target: str) -> list[tuple[text.Words, text.Words]]:
        found = Pairs(source, target)
        return [([*"".join(x.text.split())], text.tokenize(y.text)) for x, y in found]

    def fitting(part: Sequence[tuple[text.Words, ...]]) -> list[tuple[text.Words, ...]]:
        return [pair for pair in part if max(map(len, pair)) <= LONGEST]

    whole, valid = read(*paths[:2]), fitting(read(*paths[2:]))
    order = np.random.default_rng(0).permutation(len(whole))
    train = fitting([whole[i] for i in order[: round(len(whole) * SHARE.value)]])
    source = Vocabulary.of([x for x, _ in train])
    target = Vocabulary.of([y for _, y in train], (word for _, y in whole for word in y))
    parts = [[(source.encode(x), target.encode(y)) for x, y in part] for part in (train, valid)]
    sizes = options.BATCH_SIZE.value, 1, options.STEPS.value
    return Task(parts[0], parts[1], len(source), target.counts, *sizes)


def language(paths: Sequence[str]) -> Task:
    parts = [language_model.read_text(path) for path in paths]
    vocabulary = Vocabulary.of(parts[0])
    train, valid = (next_token.windows(lines, vocabulary) for lines in parts)
    batch_size = max(options.BATCH_SIZE.value // _PAIRS_PER_WINDOW, 1)
    return Task(train, valid, None, vocabulary.counts, batch_size, 1, options.STEPS.value)


def check_vocabulary(name: str, task: Task) -> None:
    """A sample that holds every word would be the full softmax."""
    most = max(method.num_sampled or 0 for method in methods.SIZES_FOR_PAIRS)
    if len(task.counts) <= most:
        raise InputError(
            f"{name} needs over {most:,} target words. Received: {len(task.counts):,}."
        )


def contest_on(name: str, task: Task) -> Contest:
    if CONTEST.value == "default":
        return Contest(name, task.shuffled(), methods.DEFAULT, points=1)
    if CONTEST.value == "guided":
        return Contest(name, task, methods.GUIDED, points=1)
    if task.source_size is None:
        return Contest(name, task, methods.SIZES_FOR_TEXT, points=4)
    return Contest(name, task, methods.SIZES_FOR_PAIRS, points=8)


def read_contests() -> list[Contest]:
    readers = [
        ("Translation", translation, PAIRS.value),
        ("Translation from characters", characters_to_words, PARALLEL.value),
        ("Language model", language, TEXT.value),
    ]
    contests = [contest_on(name, read(paths)) for name, read, paths in readers if paths]
    if not contests:
        raise app.UsageError("Pass --pairs, --parallel or --text.")
    for contest in contests:
        check_vocabulary(contest.name, contest.task)
        timing.check_only(method.title for method in contest.methods)
    return contests


def main() -> None:
    contests = read_contests()
    print(on_tensorflow.describe_machine())
    finished = {}
    for name, task, contenders, points in contests:
        title = f"{name}, V={len(task.counts):,}"
        by_seed = []
        for seed in range(options.SEED.value, options.SEED.value + SEEDS.value):
            runs = [Run(task, x, seed) for x in contenders if timing.is_selected(x.title)]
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
    program.run(main)
