"""Perplexity against training time, for the full softmax and for each way to pick candidates.

python benchmarks/quality.py --pairs=train.tsv,valid.tsv --text=train.txt,valid.txt --plot=out.svg
"""

import functools
import pathlib
import sys
from collections.abc import Mapping, Sequence

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import keras
import matplotlib.figure
from absl import app, flags

import contest
import harness
import language_model
import proposals
from contest import Method
from launching import command_line
from text_data import files
from text_data.bitext import Bitext
from text_data.errors import InputError
from text_data.vocabulary import Vocabulary
from text_training import options, windows

PAIRS = flags.DEFINE_list("pairs", None, "TRAIN,VALID: sentence pairs, as for translate.py.")
TEXT = flags.DEFINE_list("text", None, "TRAIN,VALID: text with blanks between its tokens.")
PLOT = flags.DEFINE_string("plot", None, "The .svg or .png file to draw in.")

for _files in (PAIRS, TEXT):
    flags.register_validator(_files, lambda x: x is None or len(x) == 2, "must be TRAIN,VALID")
flags.register_validator(
    PLOT,
    lambda x: x is None or (x.endswith((".svg", ".png")) and pathlib.Path(x).parent.is_dir()),
    "must be an .svg or .png file in a folder that exists",
)

_LONGEST_SENTENCE = 256
_FULL = Method("Full softmax, Adam", optimizer=keras.optimizers.Adam)
_STATIC = [Method(f"S={size:,}", size) for size in (1024, 2048, 4096)]
_LONGER = Method("S=1,024, 1.5 times the steps", 1024, stretch=1.5)
_LIKELY = Method("S=1,024 + 16 translations", 1024, translations=16)
_TWO_PASS = Method(
    "S=1,280 + 768 by two passes", 1280, proposal=functools.partial(proposals.TwoPass, size=768)
)
_WITH_ADAM = Method("S=4,096, Adam", 4096, optimizer=keras.optimizers.Adam)
# The same model as from `_FULL`, but sooner: a sample of every class is the exact loss.
_EXACT = Method("Full softmax in blocks, Adam", 2**31 - 1, optimizer=keras.optimizers.Adam)
_FOR_TEXT = [_EXACT, *_STATIC[::2], _WITH_ADAM]
_FOR_PAIRS = [
    _FULL,
    *_STATIC,
    _WITH_ADAM,
    _LONGER,
    _TWO_PASS,
    Method(
        "S=1,280 + 768 by quantising",
        1280,
        proposal=functools.partial(proposals.Quantised, size=768),
    ),
    _LIKELY,
    Method("Parts of 4,096 words", 0, max_classes=4096),
]
_PLOTTED = (_FULL, *_STATIC[::2], _LONGER, _EXACT)


def translation(paths: Sequence[str]) -> contest.Task:
    data = Bitext(*(files.read_pairs(path, _LONGEST_SENTENCE) for path in paths))
    sizes = {"batch_size": 128, "epochs": 2}
    return contest.Task(data.train, data.valid, len(data.source), data.target.counts, **sizes)


def language(paths: Sequence[str]) -> contest.Task:
    parts = [language_model.read_text(path) for path in paths]
    vocabulary = Vocabulary(parts[0])
    train, valid = (windows.encode(lines, vocabulary) for lines in parts)
    return contest.Task(train, valid, None, vocabulary.counts, batch_size=32, epochs=1)


def show(runs: Sequence[contest.Run]) -> None:
    """The first run is the baseline."""
    seconds, goal = runs[0].curve[-1]
    print(f"{'':30}{'perplexity':>11}{'gap':>8}{'ms a step':>11}{'seconds':>9}  to the baseline's")
    for run in runs:
        spent, perplexity = run.curve[-1]
        reached = next((time for time, value in run.curve if value <= goal), None)
        print(
            f"{run.method.title:30}{perplexity:11.3f}{perplexity / goal - 1:+8.1%}"
            f"{run.seconds / run.steps * 1000:11.1f}{spent:9.0f}  "
            + ("never" if reached is None else f"{reached:.0f} s, {seconds / reached:.1f}x")
        )
    for run in runs:
        if run.method in (*_STATIC, _LIKELY):
            report = run.report(num_sampled=run.method.num_sampled)
            print(f"\n{run.method.title}, at the end:\n{report}", flush=True)


def plot(results: Mapping[str, Sequence[contest.Run]], path: str) -> None:
    figure = matplotlib.figure.Figure((5.2 * len(results), 4.2), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, runs) in zip(panels, results.items(), strict=True):
        for run in runs:
            if run.method in _PLOTTED:
                color = f"C{_PLOTTED.index(run.method)}"
                axes.plot(*zip(*run.curve, strict=True), ".-", color=color, label=run.method.title)
        goal = runs[0].curve[-1][1]
        axes.axhline(goal, color="C0", linestyle=":", linewidth=1)
        axes.set(
            title=title, xscale="log", xlabel="Seconds of training", ylim=(goal * 0.85, goal * 1.9)
        )
        axes.set_ylabel("Exact validation perplexity")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    contests = []
    if PAIRS.value:
        contests.append(("Translation", translation(PAIRS.value), _FOR_PAIRS, 8))
    if TEXT.value:
        contests.append(("Language model", language(TEXT.value), _FOR_TEXT, 4))
    if not contests:
        raise app.UsageError("Pass --pairs, --text or both.")
    most = max(method.num_sampled or 0 for method in _FOR_PAIRS)
    for title, task, _, _ in contests:
        if len(task.counts) <= most:
            raise InputError(
                f"{title} needs over {most:,} target words. Received: {len(task.counts):,}."
            )
    print(harness.describe_machine())
    results = {}
    for name, task, methods, points in contests:
        title = f"{name}, V={len(task.counts):,}"
        results[title] = runs = [contest.Run(task, method) for method in methods]
        contest.race(runs, points)
        print(f"\n{title}, {task.steps:,} steps")
        show(runs)
        if PLOT.value:
            plot(results, PLOT.value)


if __name__ == "__main__":
    flags.set_default(options.HIDDEN_SIZE, 128)
    flags.set_default(options.LEARNING_RATE, 4e-3)
    flags.set_default(options.TOKENIZED, True)
    command_line.run(main)
