"""A whole fine-tuning step with each loss: `python benchmarks/fine_tuning.py --train=FILE`.

It takes the flags of `examples/fine_tune.py`, and needs the same extra.
"""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import keras
import numpy as np
from absl import flags

import fine_tune
from common import program
from common.batches import Ids
from measuring import on_tensorflow, timing
from measuring.timing import Contender

_ROUNDS = 8


def make_step(model: keras.Model, train: Ids) -> Contender:
    model.make_train_function()
    batches = iter(fine_tune.as_dataset(train).repeat())
    return lambda: float(model.train_function(batches)["loss"])


def main() -> None:
    train, losses = fine_tune.read_windows(fine_tune.TRAIN.value), fine_tune.LOSSES.value
    steps = [make_step(fine_tune.make_trainer(fine_tune.load(), x, train), train) for x in losses]
    times = np.array(timing.take_turns(steps, timing.scaled(_ROUNDS) + 1))[:, 1:] / 1000
    print(f"{on_tensorflow.describe_machine()}; medians, and times as fast as the first")
    for loss, seconds in zip(losses, times, strict=True):
        print(f"{loss:10}{np.median(seconds):8.2f} s{np.median(times[0] / seconds):8.2f}x")


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    program.run(main)
