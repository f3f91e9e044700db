"""The default head against the full softmax, in the example's SASRec, with shuffled item ids.

python benchmarks/next_item.py --train=events.csv
"""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import keras
import numpy as np
from absl import flags

import recommend
from launching import command_line
from measuring import on_tensorflow, timing
from recommending import fitting, reading, sasrec, splitting
from recommending.catalogue import Catalogue
from recommending.splitting import Splits
from sampled_seq_loss import SampledSoftmax
from text_data.vocabulary import PAD

ADAPT = flags.DEFINE_bool("adapt", True, "Call `adapt` on both heads.")
TEST = flags.DEFINE_bool("test", True, "Score the test items too, and not only validation's.")

_FULL, _DEFAULT = "Full softmax", "Default"


def read_shuffled() -> tuple[int, Splits]:
    """The number of classes, and the splits."""
    events = reading.read_events(recommend.TRAIN.value)
    parts = splitting.by_last_items(events)
    names = Catalogue.of(events["item"][parts == splitting.TRAIN]).names
    catalogue = Catalogue(np.random.default_rng(0).permutation(names).tolist())
    return len(catalogue), Splits.of(events, parts, catalogue)


def train_and_score(title: str, size: int, splits: Splits) -> None:
    labels = np.concatenate([row[1:] for row in splits.train])
    settings = recommend.read_settings(np.bincount(labels).astype(np.int32), splits)
    keras.utils.set_random_seed(settings.seed)
    items = sasrec.embedding(size, settings.hidden_size, "items")
    head = SampledSoftmax(size, size if title == _FULL else None, tie_to=items, ignore_class=PAD)
    body = sasrec.make_body(items, settings.window, settings.blocks, settings.dropout)
    model = fitting.ranker(body, head, repeats=False)
    if ADAPT.value:
        head.adapt(labels)
    fitting.train(model, splits, settings)
    rows = [("validation, history out", model, splits.valid)]
    if TEST.value:
        rows.append(("test, history out", model, splits.test))
        rows.append(("test, history in", fitting.judge(model, settings.k, True), splits.test))
    for name, ranker, cases in rows:
        recall, ndcg, _ = fitting.score(ranker, cases, settings.k)
        print(f"{title}, V={size:,}, {name}: Recall {recall:.4f}, NDCG {ndcg:.4f}", flush=True)


def main() -> None:
    timing.check_only([_FULL, _DEFAULT])
    size, splits = read_shuffled()
    print(on_tensorflow.describe_machine())
    for title in filter(timing.is_selected, [_FULL, _DEFAULT]):
        train_and_score(title, size, splits)


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    command_line.run(main)
