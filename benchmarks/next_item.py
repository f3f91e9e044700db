"""The default head against the full softmax, in the example's SASRec, with shuffled item ids.

python benchmarks/next_item.py --train=events.csv
"""

import pathlib
import sys
import tempfile

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import numpy as np
from absl import flags

import recommend
from common import program
from measuring import on_tensorflow, timing
from recommending import reading, splitting
from recommending.catalogue import Catalogue
from recommending.splitting import Splits

_FULL, _DEFAULT = "Full softmax", "Default"


def read_shuffled() -> tuple[int, Splits]:
    """The number of classes, and the splits."""
    events = reading.read_events(recommend.TRAIN.value)
    parts = splitting.by_last(events)
    names = Catalogue.of(events["item"][parts == splitting.TRAIN]).names
    catalogue = Catalogue(np.random.default_rng(0).permutation(names).tolist())
    return len(catalogue), Splits.of(events, parts, catalogue)


def train_and_score(title: str, size: int, splits: Splits) -> None:
    counts = np.bincount(np.concatenate(splits.train), minlength=size).astype(np.int32)
    model = recommend.make_model(counts, None, splits, "full" if title == _FULL else "default")
    with tempfile.TemporaryDirectory() as folder:
        recommend.fit(model, splits, pathlib.Path(folder), {})
    print(f"\n{title}, V={size:,}")
    recommend.show_scores(model, counts, splits)


def main() -> None:
    timing.check_only([_FULL, _DEFAULT])
    size, splits = read_shuffled()
    print(on_tensorflow.describe_machine())
    for title in filter(timing.is_selected, [_FULL, _DEFAULT]):
        train_and_score(title, size, splits)


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    program.run(main)
