"""Trains a next-item model on lines of item ids, and continues a playlist without repeats.

    python examples/playlist.py --train=playlists.txt --start=17,4

It shows `label_ranks` and `decode(no_repeat=True)`. With no file it makes up data.
"""

import csv
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from absl import flags

import corpus
import next_token
import sampled_seq_loss
import training

START = flags.DEFINE_list("start", None, "Items between commas. By default, a validation line's.")
LENGTH = flags.DEFINE_integer("length", 10, "How many items to add.", 1, 10_000)
K = flags.DEFINE_integer("k", 10, "The cut-off of recall and NDCG.", lower_bound=1)

_RESERVED = [corpus.PAD, corpus.UNKNOWN, corpus.BOUNDARY]
_GENRES, _SONGS_PER_GENRE, _PLAYLISTS, _SONGS_PER_PLAYLIST = 100, 50, 20_000, 12


def read_playlists(path: str) -> list[corpus.Words]:
    """Each line's ids, which stand between blanks, commas or semicolons, and may be quoted."""
    playlists = []
    for number, line in corpus.read_lines(path):
        spaced = " ".join(corpus.tokenize(line.replace(",", " ").replace(";", " "), True))
        try:
            items = next(csv.reader([spaced], delimiter=" ", strict=True), [])
        except csv.Error as error:
            raise corpus.InputError(f"{path}, line {number}: {error}.") from None
        playlists.append([word for item in items for word in item.split()])
    if not any(len(items) > 1 for items in playlists):
        raise corpus.InputError(f"{path} has no line with two or more items.")
    return [items for items in playlists if items]


def make_up_playlists() -> list[corpus.Words]:
    """Each keeps to one genre, and prefers its popular songs."""
    rng = np.random.default_rng(0)
    keenness = rng.gumbel(size=[_PLAYLISTS, _SONGS_PER_GENRE]) - np.log1p(range(_SONGS_PER_GENRE))
    songs = np.argsort(-keenness)[:, :_SONGS_PER_PLAYLIST]
    genres = rng.integers(_GENRES, size=_PLAYLISTS)
    return [[f"g{genre}-s{song}" for song in row] for genre, row in zip(genres, songs, strict=True)]


def ranks_of_last_items(
    model: sampled_seq_loss.SequenceModel, playlists: Sequence[list[int]]
) -> np.ndarray:
    """Among all items that the playlist does not have yet. A new or repeated one is a miss."""

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 3, autograph=False)
    def rank(recent: tf.Tensor, seen: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
        steps = tf.math.count_nonzero(recent, 1, dtype=tf.int32)
        hidden = tf.gather(model.body(recent), steps - 1, batch_dims=1)
        possible = tf.reduce_all(seen != last, 1)
        head = model.head
        return sampled_seq_loss.label_ranks(
            last[:, 0], hidden, head.embeddings, head.bias, exclude=seen, weights=possible
        )

    window = next_token.WINDOW.value
    examples = [(ids[:-2][-window:], _RESERVED + ids[:-2], ids[-2:-1]) for ids in playlists]
    batches = corpus.batches(examples, training.BATCH_SIZE.value, 0)
    return np.concatenate([rank(*batch) for batch in batches])


def main() -> None:
    if training.TRAIN.value:
        train_lines, valid_lines = training.read_splits(read_playlists)
    elif training.VALID.value:
        raise corpus.InputError("--valid needs --train.")
    else:
        print("No --train, so these playlists are made up, and say nothing about real ones.")
        train_lines, valid_lines = corpus.hold_out(make_up_playlists())
    items = corpus.Vocabulary(train_lines)
    tested = [items.encode(line) for line in valid_lines if len(line) > 1]
    if not tested:
        raise corpus.InputError("No validation line has two or more items. Pass --valid.")
    start = [word for item in START.value or [] for word in corpus.tokenize(item, True)]
    if unknown := [item for item in start if corpus.UNKNOWN in items.encode([item])]:
        raise corpus.InputError(f"--start must have items of --train. Received: {unknown[0]!r}.")
    start = start or valid_lines[0][:3]

    train, valid = (next_token.encode(lines, items) for lines in (train_lines, valid_lines))
    training.describe(train, valid, len(items))
    trainer = next_token.KerasLoop(train, items, training.LOSS.value)
    program = "playlist" if training.TRAIN.value else "playlist-made-up"
    training.resume_and_train(program, trainer, valid, [items], next_token.WINDOW)

    ranks, k = ranks_of_last_items(trainer.model, tested), K.value
    print(
        f"Last items of {len(ranks):,} playlists, ranked among all: recall@{k} "
        f"{np.mean(ranks <= k):.3f}, NDCG@{k} {np.mean((ranks <= k) / np.log2(1 + ranks)):.3f}, "
        f"MRR {np.mean(1 / ranks):.3f}; {np.isinf(ranks).sum():,} are new or repeats, and so misses"
    )
    ids = items.encode(start)[:-1]
    (added,) = trainer.write([ids], LENGTH.value, no_repeat=True, exclude=_RESERVED + ids)
    print(f"start:     {' '.join(start)}\ncontinued: {items.decode(added)}")
    if len(items) - len({*_RESERVED, *ids}) < LENGTH.value:
        print("No other item is left.")


if __name__ == "__main__":
    flags.adopt_module_key_flags(training)
    flags.adopt_module_key_flags(next_token)
    flags.set_default(training.HIDDEN_SIZE, 64)
    flags.set_default(training.LEARNING_RATE, 1e-2)
    flags.set_default(training.EPOCHS, 2)
    training.run(main)
