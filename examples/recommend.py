"""Trains a SASRec on an events file or on sequences, and recommends from the saved model.

    python examples/recommend.py --train=ratings.csv --model_dir=runs/films
    python examples/recommend.py --model_dir=runs/films --history=318,296

It shows `tower`, `seen`, the ranking metrics and `recommender`.
"""

import csv
import math
import pathlib
import sys
from typing import get_args

import keras
import numpy as np
import pandas as pd
from absl import flags

from launching import command_line
from recommending import fitting, model_folder, reading, splitting, tables
from recommending.catalogue import Catalogue, read_attributes
from recommending.splitting import Splits
from sampled_seq_loss import SequenceModel
from text_data.batching import Ids
from text_data.errors import InputError
from text_data.files import Words

TRAIN = flags.DEFINE_string("train", None, "Events as CSV or Parquet, or one sequence a line.")
ATTRIBUTES = flags.DEFINE_string("attributes", None, "The items' attributes: JSON, CSV or Parquet.")
SPLIT = flags.DEFINE_enum(
    "split", "last", ["last", "time"], "Hold out each user's last items, or the last period."
)
HELD_OUT = flags.DEFINE_float(
    "held_out", 0.1, "By time, the test's share, and validation's.", 1e-6, 0.4
)
MODEL_DIR = flags.DEFINE_string("model_dir", "runs/recommend", "Where the model is saved.")
HISTORY = flags.DEFINE_list("history", None, "Recommend after these items, the oldest first.")
HISTORIES = flags.DEFINE_string("histories", None, "Or after each user's, in a file like --train.")
K = flags.DEFINE_integer("k", 10, "The length of a list, for the metrics too.", 1, 10_000)
REPEATS = flags.DEFINE_bool(
    "repeats",
    None,
    "Recommend items of the history too, in validation and from the saved model. By default, if "
    "over a tenth of the training events are repeats.",
)
SAMPLER = flags.DEFINE_enum(
    "sampler",
    "unigram",
    get_args(fitting.SamplerName),
    "full is the exact loss. guided takes no attributes.",
)
NUM_SAMPLED = flags.DEFINE_integer("num_sampled", 4096, "Negatives in a step.", lower_bound=1)
HIDDEN_SIZE = flags.DEFINE_integer("hidden_size", 64, "The model's width.", 2, 8192)
BLOCKS = flags.DEFINE_integer("blocks", 2, "Its depth.", 0, 48)
WINDOW = flags.DEFINE_integer("window", 50, "The latest items that it reads.", 1, 8192)
DROPOUT = flags.DEFINE_float(
    "dropout",
    None,
    "By default 0.2, or 0.5 below 50 events an item, as SASRec's authors chose.",
    0,
    0.99,
)
LEARNING_RATE = flags.DEFINE_float(
    "learning_rate", 2e-3, "It falls to 0 along a cosine over the epochs.", 0, 1
)
MAX_TOKENS = flags.DEFINE_integer(
    "max_tokens",
    2048,
    "The most events in a batch. A small file gets fewer, for about 32 steps an epoch.",
    1,
    2**24,
)
EPOCHS = flags.DEFINE_integer("epochs", 30, "The most passes over the events.", 1, 100_000)
SEED = flags.DEFINE_integer("seed", 0, "Seeds weights, batches and negatives.", 0, 2**31 - 1)

for flag in (HELD_OUT, DROPOUT, LEARNING_RATE):
    flags.register_validator(flag, lambda x: x is None or math.isfinite(x), "must be a number")

# SASRec's authors drop half on sparse data, with about 10 events an item, and a fifth on dense.
_FEW_EVENTS_PER_ITEM = 50
_OFTEN = 0.1  # Of the events repeat an item.


def read_data() -> tuple[Catalogue, Ids, Ids | None, Splits]:
    """The catalogue, its counts and its attributes, which no held-out event shapes; the splits."""
    events = reading.read_events(TRAIN.value)
    by_time = SPLIT.value == "time"
    parts = (
        splitting.by_time(events, HELD_OUT.value) if by_time else splitting.by_last_items(events)
    )
    items = events["item"][parts == splitting.TRAIN]
    named = read_attributes(ATTRIBUTES.value, reading.ITEM.value) if ATTRIBUTES.value else {}
    catalogue = Catalogue.of(items, named)
    splits = Splits.of(events, parts, catalogue)
    counts = np.bincount(catalogue.ids_of(items), minlength=len(catalogue)).astype(np.int32)
    attributes = catalogue.number_attributes(named) if ATTRIBUTES.value else None
    if attributes is not None and not attributes[counts > 0].any():
        raise InputError("No item of --train shares an attribute. Do both files name items alike?")
    print(
        f"{len(events):,} events of {events['user'].nunique():,} users; {len(items):,} train. "
        f"{len(catalogue) - 1:,} items, of which {np.sum(counts[1:] == 0):,} have only attributes."
    )
    return catalogue, counts, attributes, splits


def read_settings(counts: Ids, splits: Splits) -> fitting.Settings:
    is_sparse = counts[counts > 0].mean() < _FEW_EVENTS_PER_ITEM
    settings = fitting.Settings(
        hidden_size=HIDDEN_SIZE.value,
        blocks=BLOCKS.value,
        window=WINDOW.value,
        dropout=(0.5 if is_sparse else 0.2) if DROPOUT.value is None else DROPOUT.value,
        sampler=SAMPLER.value,
        num_sampled=NUM_SAMPLED.value,
        learning_rate=LEARNING_RATE.value,
        max_tokens=MAX_TOKENS.value,
        epochs=EPOCHS.value,
        k=K.value,
        seed=SEED.value,
        repeats=splits.repeat_share > _OFTEN if REPEATS.value is None else REPEATS.value,
    )
    print(
        f"Dropout is {settings.dropout}. {splits.repeat_share:.0%} of events are repeats, and the "
        f"model leaves the history {'in' if settings.repeats else 'out'}."
    )
    return settings


def show_scores(model: SequenceModel, counts: Ids, splits: Splits, repeats: bool) -> None:
    k, test, popular = K.value, splits.test, fitting.popularity_model(counts)
    print(f"\nTest: {test.total:,} users. {test.unknown:,} are misses, for lack of a known item.")
    print(f"{'':24}{'history':8}{f'Recall@{k}':>12}{f'NDCG@{k}':>12}{'MRR':>12}")
    rows = [("SASRec, validation", model, splits.valid, repeats)]
    for left_in in (False, True):
        ranker = model if left_in == repeats else fitting.judge(model, k, left_in)
        rows.append(("SASRec", ranker, test, left_in))
        rows.append(("Popularity", fitting.judge(popular, k, left_in), test, left_in))
    for name, ranker, cases, left_in in rows:
        scores = "".join(f"{x:12.4f}" for x in fitting.score(ranker, cases, k))
        print(f"{name:24}{'in' if left_in else 'out':8}{scores}")


def train(folder: pathlib.Path) -> Words:
    """Saves a model, and returns a history to try it on."""
    if SAMPLER.value == "guided" and ATTRIBUTES.value:
        raise InputError("--sampler=guided needs a stored table, so it takes no --attributes.")
    catalogue, counts, attributes, splits = read_data()
    model_folder.check_replaceable(folder)
    settings = read_settings(counts, splits)
    keras.utils.set_random_seed(settings.seed)
    model = fitting.make_model(counts, attributes, settings)
    fitting.train(model, splits, settings)
    model_folder.save(folder, model, catalogue, min(K.value, len(catalogue)))
    show_scores(model, counts, splits, settings.repeats)
    print(f"\nSaved to {folder}.")
    return catalogue.names_of(splits.test.histories[0][-5:])


def read_histories() -> dict[str, Words]:
    """Each user's items. Those of `--history` have no user."""
    if HISTORY.value is not None and HISTORIES.value:
        raise InputError("Pass --history or --histories, but not both.")
    if HISTORY.value is not None:
        return {"": tables.as_text(pd.Series(HISTORY.value, dtype="string")).tolist()}
    if HISTORIES.value:
        return reading.items_by_user(HISTORIES.value)
    if not TRAIN.value:
        raise InputError("Pass --train to make a model, or --history to use a saved one.")
    return {}


def recommend(folder: pathlib.Path, histories: dict[str, Words]) -> None:
    """Writes CSV rows of a user, a rank, an item and its score."""
    model, catalogue = model_folder.load(folder)
    if REPEATS.value is not None:
        model = fitting.ranker(model.body, model.head, REPEATS.value)
    names = [name for history in histories.values() for name in history]
    ids = catalogue.ids_of(names)
    if not ids.any():
        raise InputError(f"The model knows no item of the history. Received: {names[:5]}.")
    if not ids.all():
        tables.note(
            f"Unknown items are left out: {np.sum(ids == 0):,}, such as {names[ids.argmin()]!r}."
        )
    rows = np.split(ids, np.cumsum([len(history) for history in histories.values()])[:-1])
    places, batches = zip(*fitting.padded_batches(rows), strict=True)
    server = model.recommender(min(K.value, len(catalogue)))
    best = server.predict((batch for batch in zip(batches)), steps=len(batches), verbose=0)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["user", "rank", "item", "score"])
    for user, row in zip(histories, np.argsort(np.concatenate(places)), strict=True):
        found = zip(catalogue.names_of(best["ids"][row]), best["scores"][row], strict=False)
        writer.writerows([user, n, item, f"{x:.4f}"] for n, (item, x) in enumerate(found, 1))


def main() -> None:
    folder, histories = pathlib.Path(MODEL_DIR.value).expanduser().resolve(), read_histories()
    if TRAIN.value:
        sample = train(folder)
        if not histories:
            print(f"After {', '.join(sample)}:")
            histories = {"": sample}
    recommend(folder, histories)


if __name__ == "__main__":
    flags.adopt_module_key_flags(reading)
    command_line.run(main)
