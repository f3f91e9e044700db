"""The examples, run as a user runs them."""

import functools
import itertools
import pathlib
import re
import signal
import subprocess
import sys
from typing import NamedTuple

import h5py
import numpy as np
import pytest

from tests import forking

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
SMALL = ["--hidden_size=32", "--num_sampled=5", "--learning_rate=0.01"]
TRANSLATION = ["--train=pairs.tsv", "--epochs=25", "--learning_rate=0.005", "--batch_size=16"]
TRANSLATION += ["--model=gru"]
LANGUAGE = ["--train=text.txt", "--epochs=6", "--window=5", "--max_tokens=96"]


class UnbrokenRun(NamedTuple):
    """One run serves both to show that a program learns, and to compare a resumed run with."""

    output: str
    checkpoint_dir: pathlib.Path


def run(program, folder, *flags, fails=False, stdin=None):
    result = forking.run(EXAMPLES / f"{program}.py", *SMALL, *flags, folder=folder, stdin=stdin)
    assert result.returncode == fails, result.stderr
    assert "Traceback" not in result.stderr
    assert "retracing" not in result.stderr
    return result.stderr if fails else result.stdout


def perplexity(output):
    return float(re.findall(r"perplexity ([\d.]+)", output)[-1])


def assert_same_weights(*folders):
    one, other = (h5py.File(folder / "checkpoint.weights.h5") for folder in folders)
    with one, other:
        one.visit((names := []).append)
        names = [x for x in names if "vars/" in x or x == "seeds"]
        assert len(names) > 20
        for name in names:
            np.testing.assert_allclose(one[name], other[name], atol=1e-3, err_msg=name)


def write_data(folder):
    sentences = [s for n in (1, 2, 3) for s in itertools.product(NUMBERS, repeat=n)]
    pairs = [f"{' '.join(s)}\t{' '.join(NUMBERS[word] for word in s)}\n" for s in sentences]
    (folder / "pairs.tsv").write_text("".join(reversed(pairs)), "utf-8")
    (folder / "text.txt").write_text("a b c d e f g h\n" * 200)
    return folder


def run_unbroken(program, tmp_path_factory, flags):
    folder = write_data(tmp_path_factory.mktemp(program))
    return UnbrokenRun(run(program, folder, *flags, "--checkpoint_dir=whole"), folder / "whole")


@pytest.fixture
def folder(tmp_path):
    return write_data(tmp_path)


@pytest.fixture(scope="module")
def translation(tmp_path_factory):
    return run_unbroken("translate", tmp_path_factory, TRANSLATION)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return run_unbroken("language_model", tmp_path_factory, LANGUAGE)


def test_translation_learns(translation):
    whole = translation.output
    assert perplexity(whole) < 1.2
    assert "Validation BLEU, on tokens: " in whole
    assert re.findall("reference: (.*)", whole) == re.findall("model: +(.*)", whole) != []


def test_a_resumed_translation_run_equals_an_unbroken_one(folder, translation):
    flags = [*TRANSLATION, "--beam_width=1", "--shortlist=0"]  # The quickest way to decode.
    run("translate", folder, *flags, "--steps=13", "--samples=0")
    assert "Resumed from runs/translate-sampled at step 13" in run("translate", folder, *flags)
    assert_same_weights(translation.checkpoint_dir, folder / "runs/translate-sampled")

    assert run("translate", folder, "--input=-", stdin="two one\n") == "zwei eins\n"

    error = run("translate", folder, *flags, "--hidden_size=8", fails=True)
    assert "different --hidden_size (32, not 8)" in error


def test_the_language_model_learns(language_model):
    output = language_model.output
    assert "1,764 target tokens" in output  # 196 lines of 8 words and a boundary.
    assert perplexity(output) < 1.05


def test_an_interrupted_language_model_run_equals_an_unbroken_one(folder, language_model):
    flags = LANGUAGE

    # The signal may come at any step after the first epoch.
    command = [sys.executable, EXAMPLES / "language_model.py", *SMALL, *flags, "--epochs=9999"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell may ignore it.
    with subprocess.Popen(command, cwd=folder, preexec_fn=heed, **pipes) as process:
        while process.poll() is None and b"Step" not in process.stdout.readline():
            pass
        process.send_signal(signal.SIGSTOP)
        second = run("language_model", folder, *flags, fails=True)
        for number in (signal.SIGINT, signal.SIGCONT):
            process.send_signal(number)
        assert b"Interrupted" in process.stderr.read() and "Another run is using" in second
    assert "Resumed from" in run("language_model", folder, *flags, "--samples=0")
    assert_same_weights(language_model.checkpoint_dir, folder / "runs/language_model-sampled")


def test_a_playlist_is_continued_without_repeats(folder):
    (folder / "lists.csv").write_text(
        "".join(f"{i % 7},{i % 7 + 1},{i % 7 + 2}\r\n" for i in range(300))
    )
    output = run(
        "playlist",
        folder,
        "--train=lists.csv",
        "--nouser_first",
        "--start=2,3",
        "--k=1",
        "--length=20",
        "--max_tokens=96",
    )
    assert "recall@1 1.000" in output
    added = re.search("continued: (.*)", output)[1].split()
    assert added[0] == "4" and sorted(added) == list("0145678")


def test_the_default_compares_both_losses_on_the_standard_library(folder):
    output = run("language_model", folder, "--seconds=0.2", "--batch_size=16")
    size = int(re.search(r"V=([\d,]+)", output)[1].replace(",", ""))
    assert size >= 40_000
    for loss in ("full softmax", "sampled, same time"):
        perplexity = re.search(rf"{loss}( +[\d,.]+){{4}}", output)[1]
        assert 1 < float(perplexity.replace(",", "")) < size / 10
    assert not (folder / "runs").exists()


@pytest.mark.parametrize(
    ("strategy", "workers"), [("mirrored", 2), ("multi_worker", 2), ("parameter_server", 1)]
)
def test_each_strategy_learns_from_one_command(strategy, workers):
    flags = [f"--strategy={strategy}", f"--workers={workers}", "--vocab_size=1000", "--steps=40"]
    # The pipes close only when every process of the cluster has ended.
    command = [sys.executable, EXAMPLES / "distributed.py", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    (figures,) = re.findall(r"([\d,.]+) before, ([\d,.]+) after", result.stdout)
    before, after = (float(figure.replace(",", "")) for figure in figures)
    assert before == pytest.approx(1000, rel=0.1) and after < 50
