"""The example programs, run as a user runs them, for their checkpoints and their flags."""

import json
import pathlib
import re
import shutil
from xml.etree import ElementTree

import h5py
import numpy as np

from tests import forking

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
PROGRAMS = ("distributed", "language_model", "playlist", "recommend", "translate")

# For each program that saves: a name for its training file, and the text.
PAIRS = [("one", "eins"), ("two, three", "zwei, drei"), ("five", "fünf"), ("Four!", "Vier!")]
TEXTS = {
    "language_model": ("text.txt", "".join(f"{a} {b} {c}\n" for a, b in PAIRS for c, _ in PAIRS)),
    "playlist": ("lists.csv", "".join(f"{i % 7},{i % 5 + 1},{i % 3 + 9}\n" for i in range(16))),
    "translate": ("pairs.tsv", "".join(f"{a} {c}\t{b} {d}\n" for a, b in PAIRS for c, d in PAIRS)),
}
SMALL = ["--hidden_size=4", "--batch_size=4", "--num_sampled=5", "--learning_rate=0.05"]
SAVED_STEP, RESUMED_STEP = 3, 4
# The programs that use a saved model alone: their text, their folder's flag, and their other flags
# for training and for use.
USES = {
    "recommend": (
        ("lists.csv", "".join(f"{i % 7},{i % 5 + 1},{i % 3 + 9},{i % 4},5\n" for i in range(16))),
        "--model_dir",
        ["--epochs=2", "--blocks=1", "--window=2", "--attributes=attributes.json"],
        ["--history=3,4", "--k=3"],
    ),
    "translate": (
        TEXTS["translate"],
        "--checkpoint_dir",
        ["--epochs=40", "--max_tokens=96", "--learning_rate=0.02", "--vocab_size=60"],
        ["--input=pairs.tsv"],
    ),
}


def run(program, *flags, folder=None):
    return forking.run(EXAMPLES / f"{program}.py", *flags, folder=folder)


def train(program, folder, steps, checkpoint=None):
    """Runs in `folder` up to a step. Returns the checkpoint's folder, and what was printed."""
    name, text = TEXTS[program]
    (folder / name).write_text(text, "utf-8")
    path = folder / "runs" / f"{program}-sampled"
    if checkpoint is not None:
        path.mkdir(parents=True)
        shutil.copyfile(checkpoint, path / checkpoint.name)
    flags = [f"--train={name}", f"--steps={steps}", *SMALL, "--log_uniform"]
    result = run(program, *flags, *["--model=gru"] * (program == "translate"), folder=folder)
    assert result.returncode == 0, result.stderr
    return path, result.stdout


def arrays_in(path):
    """The variables of a checkpoint of either format. The optimiser's are in their order."""
    if path.suffix == ".npz":
        with np.load(path) as file:
            return [file[name] for name in file if name != "settings"]
    with h5py.File(path) as file:
        file.visit((names := []).append)
        names = [x for x in names if "vars/" in x and "exact_loss" not in x]
        return [
            file[x][()]
            for x in sorted(
                names, key=lambda x: x.rpartition("/")[0] + x.rpartition("/")[2].zfill(4)
            )
        ]


def state_in(path):
    """Sorted by shape and size. Of `RowAdam`'s clocks, only the distance to a stamp counts."""
    arrays = arrays_in(path)
    for i in [i for i, x in enumerate(arrays) if x.shape == (2,) and x.dtype == np.float64]:
        clock = arrays[i]
        arrays[i - 2], arrays[i], arrays[i + 1] = (
            clock[0] - arrays[i - 2],
            0 * clock,
            clock - arrays[i + 1],
        )
    return sorted(arrays, key=lambda x: (x.shape, np.abs(x, dtype=float).sum()))


def train_for_use(program, folder, model_folder, *more):
    (name, text), flag, flags, _ = USES[program]
    (folder / name).write_text(text, "utf-8")
    (folder / "attributes.json").write_text(json.dumps({i: [i % 3] for i in range(13)}))
    flags = [f"--train={name}", f"{flag}={model_folder}", "--hidden_size=8", *flags, *more]
    result = run(program, *flags, folder=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def use(program, folder, model_folder):
    """The lines that the saved model gives, with their numbers cut to two decimals."""
    (name, text), flag, _, flags = USES[program]
    (folder / name).write_text(re.sub("\t.*", "", text), "utf-8")
    result = run(program, f"{flag}={model_folder}", *flags, folder=folder)
    assert result.returncode == 0, result.stderr
    return re.sub(r"(\.\d\d)\d+", r"\1", result.stdout).splitlines()


def perplexity_in(output):
    return float(re.findall(r"perplexity ([\d.]+)", output)[-1])


def flags_of(program):
    """Each flag's type, default, bounds and choices, without the flags of absl and TensorFlow."""
    result = run(program, "--helpxml")
    assert "<AllFlags>" in result.stdout, result.stderr
    flags = {}
    for flag in ElementTree.fromstring(result.stdout).iter("flag"):
        if flag.findtext("file").startswith(("absl.", "tensorflow.")):
            continue
        entry = {key: flag.findtext(key) for key in ("type", "default")}
        for key in ("lower_bound", "upper_bound"):
            if flag.find(key) is not None:
                entry[key] = float(flag.findtext(key))
        if choices := [choice.text for choice in flag.iter("enum_value")]:
            entry["choices"] = choices
        flags[flag.findtext("name")] = entry
    return dict(sorted(flags.items()))
