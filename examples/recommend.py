"""Trains a SASRec on an events file or on sequences, and recommends from the saved model.

    python examples/recommend.py --train=ratings.csv --model_dir=runs/films
    python examples/recommend.py --model_dir=runs/films --history=318,296

Repeat a training command to resume it. This shows `tower`, `seen`, the metrics and `recommender`.
"""

import csv
import hashlib
import json
import pathlib
import sys
import zipfile

import keras
import numpy as np
from absl import flags

import sampled_seq_loss as seq
from common import batches, folders, program, training
from common.batches import Ids
from common.checkpoints import Checkpoint, Settings
from common.program import InputError
from common.text import Words
from common.vocabulary import PAD
from recommending import reading, sasrec, scores, splitting, tables
from recommending.catalogue import Catalogue, read_attributes
from recommending.splitting import Splits

_SAMPLERS = ["default", "unigram", "uniform", "in_batch", "guided", "full"]

TRAIN = flags.DEFINE_string("train", None, "Events as CSV or Parquet, or one sequence a line.")
ATTRIBUTES = flags.DEFINE_string("attributes", None, "The items' attributes: JSON, CSV or Parquet.")
SPLIT = flags.DEFINE_enum("split", "last", ["last", "time"], "Hold out last items, or a period.")
HELD_OUT = flags.DEFINE_float("held_out", 0.1, "By time, the share of each period.", 1e-6, 0.4)
MODEL_DIR = flags.DEFINE_string("model_dir", "runs/recommend", "Where the model is saved.")
HISTORY = flags.DEFINE_list("history", None, "Recommend after these items, the oldest first.")
HISTORIES = flags.DEFINE_string("histories", None, "Or after each user's, in a file like --train.")
K = flags.DEFINE_integer("k", 10, "The length of a list, for the metrics too.", 1, 10_000)
REPEATS = flags.DEFINE_bool("repeats", None, "Rank seen items. By default, if a tenth are repeats.")
SAMPLER = flags.DEFINE_enum("sampler", "default", _SAMPLERS, "full is the exact loss.")
NUM_SAMPLED = flags.DEFINE_integer("num_sampled", None, "By default the library chooses.", 1)
HIDDEN_SIZE = flags.DEFINE_integer("hidden_size", 64, "The model's width.", 2, 8192)
BLOCKS = flags.DEFINE_integer("blocks", 2, "Its depth.", 0, 48)
WINDOW = flags.DEFINE_integer("window", 50, "The latest items that it reads.", 1, 8192)
DROPOUT = flags.DEFINE_float("dropout", None, "0.2, or 0.5 below 50 events an item.", 0, 0.99)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-3, "It falls along a cosine.", 0, 1)
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 2048, "The most events in a batch.", 1, 2**24)
EPOCHS = flags.DEFINE_integer("epochs", 30, "The most passes over the events.", 1, 100_000)
SEED = flags.DEFINE_integer("seed", 0, "Seeds weights, batches and negatives.", 0, 2**31 - 1)

_PATIENCE, _VALIDATION_CASES, _BEST = 10, 10_000, "best.weights.h5"


def read_data() -> tuple[Catalogue, Ids, Ids | None, Splits]:
    """The catalogue, its counts and its attributes, which no held-out event shapes; the splits."""
    events, by_time = reading.read_events(TRAIN.value), SPLIT.value == "time"
    parts = splitting.by_time(events, HELD_OUT.value) if by_time else splitting.by_last(events)
    items = events["item"][parts == splitting.TRAIN]
    named = read_attributes(ATTRIBUTES.value, reading.layout()) if ATTRIBUTES.value else {}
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


def make_model(counts: Ids, attributes: Ids | None, splits: Splits, loss: str) -> seq.SequenceModel:
    """It has no bias, which a new item would lack."""
    usual = 0.5 if counts[counts > 0].mean() < 50 else 0.2  # As SASRec's authors chose.
    dropout, share = usual if DROPOUT.value is None else DROPOUT.value, splits.repeat_share
    repeats = share > 0.1 if REPEATS.value is None else REPEATS.value
    left = f"the model leaves the history {'in' if repeats else 'out'}"
    print(f"Dropout is {dropout}. {share:.0%} of events are repeats, and {left}.")

    keras.utils.set_random_seed(SEED.value)
    if attributes is None:
        items = sasrec.embedding(len(counts), HIDDEN_SIZE.value, "items")
    else:
        items = sasrec.ItemTower.of(
            attributes, int(np.count_nonzero(counts)) + 1, HIDDEN_SIZE.value
        )
    samplers = dict[str, seq.Sampler](uniform=seq.UniformSampler(), guided=seq.GuidedSampler())
    samplers.update(unigram=seq.UnigramSampler(counts), in_batch=seq.InBatchSampler(counts))
    head = seq.SampledSoftmax(
        len(counts),
        len(counts) if loss == "full" else NUM_SAMPLED.value,
        sampler=samplers.get(loss),
        use_bias=False,
        ignore_class=PAD,
        exclude=[PAD],
        **{"tie_to" if attributes is None else "tower": items},
    )
    body = sasrec.make_body(items, WINDOW.value, BLOCKS.value, dropout)
    model = scores.ranker(body, head, repeats)
    head.adapt(np.concatenate(splits.train))
    return model


def fit(model: seq.SequenceModel, splits: Splits, folder: pathlib.Path, settings: Settings) -> None:
    """Leaves `model` with the weights of the epoch that validated best."""
    size = WINDOW.value  # Each event but a user's first is a label once.
    rows = [(x[max(i - size - 1, 0) : i],) for x in splits.train for i in range(len(x), 1, -size)]
    enough = max(sum(map(len, splits.train)) // 32, 128)  # A small file needs small batches.
    epochs = batches.Epochs(rows, None, min(MAX_TOKENS.value, enough), SEED.value, parts=1)
    steps = sum(epochs.steps)
    rate = keras.optimizers.schedules.CosineDecay(LEARNING_RATE.value, steps * EPOCHS.value)
    model.compile(
        seq.RowAdam(rate),
        metrics=scores.metrics(K.value),
        steps_per_execution=training.STEPS_PER_EXECUTION,
        jit_compile=False,  # XLA would compile each shape of batch.
    )
    callback, checkpoint = training.Training(model, epochs), Checkpoint(folder)
    callback.resume(checkpoint, settings)
    found = callback.settings["scores"] = checkpoint.saved.get("scores", [])
    valid = splits.valid.sample(_VALIDATION_CASES)
    while len(found) < EPOCHS.value and not (found and len(found) - np.argmax(found) > _PATIENCE):
        loss = ""
        for dataset in callback.until((len(found) + 1) * steps):
            logs = model.fit(dataset, callbacks=[callback], shuffle=False, verbose=0).history
            loss = f"loss {logs['loss'][0]:.3f}, "
        _, ndcg, _ = scores.score(model, valid)
        if ndcg > max(found, default=-1):
            model.save_weights(folder / _BEST)
        found.append(ndcg)
        callback.save()
        result = f"validation NDCG@{K.value} {ndcg:.4f}, {callback.seconds:.0f} s"
        print(f"Epoch {len(found):3}: {loss}{result}")
    model.load_weights(folder / _BEST)


def show_scores(model: seq.SequenceModel, counts: Ids, splits: Splits) -> None:
    def show(name: str, ranker: seq.SequenceModel, cases: splitting.Cases) -> None:
        figures = "".join(f"{x:12.4f}" for x in scores.score(ranker, cases))
        print(f"{name:24}{'in' if ranker.seen is None else 'out':8}{figures}")

    k, test = K.value, splits.test
    print(f"\nTest: {test.total:,} users. {test.unknown:,} are misses, for lack of a known item.")
    print(f"{'':24}{'history':8}{f'Recall@{k}':>12}{f'NDCG@{k}':>12}{'MRR':>12}")
    show("SASRec, validation", model, splits.valid)
    models = {"SASRec": model, "Popularity": scores.popularity_model(counts)}
    for repeats in (False, True):
        for name, each in models.items():
            ranker = scores.ranker(each.body, each.head, repeats)
            ranker.compile(metrics=scores.metrics(k), run_eagerly=True)
            show(name, ranker, test)


def train(folder: pathlib.Path) -> Words:
    """Saves a model, and returns a history to try it on."""
    if SAMPLER.value == "guided" and ATTRIBUTES.value:
        raise InputError("--sampler=guided needs a stored table, so it takes no --attributes.")
    folders.claim(folder)
    catalogue, counts, attributes, splits = read_data()
    model = make_model(counts, attributes, splits, SAMPLER.value)
    fixed = HIDDEN_SIZE, BLOCKS, WINDOW, DROPOUT, MAX_TOKENS, SEED, K, REPEATS, SAMPLER, EPOCHS
    data = json.dumps(
        [catalogue.names, splits.train, splits.valid, attributes], default=np.ndarray.tolist
    )
    settings = {f"--{flag.name}": flag.value for flag in fixed}
    fit(
        model,
        splits,
        folder,
        settings | {"set of events": hashlib.sha256(data.encode()).hexdigest()},
    )

    with folders.publishing(folder) as new:
        saved = scores.ranker(model.body, model.head, model.seen is None)
        saved.save(new / "model.keras")
        saved.recommender(min(K.value, len(catalogue))).export(new / "served", verbose=False)
        (new / "items.json").write_text(json.dumps([None, *catalogue.names]))
    for path in (Checkpoint(folder).path, folder / _BEST):  # The next run starts anew.
        path.unlink()
    show_scores(model, counts, splits)
    print(f"\nSaved to {folder}.")
    return catalogue.names_of(splits.test.histories[0][-5:])


def recommend(folder: pathlib.Path, histories: dict[str, Words]) -> None:
    """Writes CSV rows of a user, a rank, an item and its score."""
    try:
        catalogue = Catalogue(json.loads((folder / "items.json").read_text())[1:])
        model = keras.saving.load_model(folder / "model.keras")
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read a model in {folder}: {error}. See --train.") from None
    if REPEATS.value is not None:
        model = scores.ranker(model.body, model.head, REPEATS.value)
    names = [name for history in histories.values() for name in history]
    if not (ids := catalogue.ids_of(names)).any():
        raise InputError(f"The model knows no item of the history. Received: {names[:5]}.")
    if unknown := np.sum(ids == PAD):
        program.note(f"Unknown items are left out: {unknown:,}, such as {names[ids.argmin()]!r}.")
    rows = np.split(ids, np.cumsum([*map(len, histories.values())])[:-1])
    dataset = scores.batches_of(rows, list(range(len(rows))))
    best = model.recommender(min(K.value, len(catalogue))).predict(dataset, verbose=0)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["user", "rank", "item", "score"])
    for user, row in zip(
        histories, np.argsort(np.concatenate([x for _, x in dataset])), strict=True
    ):
        found = zip(catalogue.names_of(best["ids"][row]), best["scores"][row], strict=False)
        writer.writerows([user, n, item, f"{x:.4f}"] for n, (item, x) in enumerate(found, 1))


def main() -> None:
    if HISTORY.value is not None and HISTORIES.value:
        raise InputError("Pass --history or --histories, but not both.")
    folder = pathlib.Path(MODEL_DIR.value).expanduser().resolve()
    histories = reading.by_user(HISTORIES.value) if HISTORIES.value else {}
    if HISTORY.value is not None:
        histories = {"": tables.as_text(HISTORY.value).tolist()}
    if TRAIN.value:
        sample = train(folder)
        if not histories:
            print(f"After {', '.join(sample)}:")
            histories = {"": sample}
    elif not histories:
        raise InputError("Pass --train to make a model, or --history to use a saved one.")
    recommend(folder, histories)


if __name__ == "__main__":
    flags.adopt_module_key_flags(reading)
    for flag in (HELD_OUT, DROPOUT, LEARNING_RATE):
        flags.register_validator(flag, lambda x: x is None or x >= 0, "must be a number")
    program.run(main)
