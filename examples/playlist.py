"""Trains a next-item model on playlists or events, and continues a playlist without repeats.

    python examples/playlist.py --train=playlists.txt --start=17,4

It shows `head.ranks` and `decode(no_repeat=True)`. With no file it makes up data.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from absl import flags

import sampled_seq_loss
from launching import command_line
from recommending import reading
from text_data import batching, files
from text_data.errors import InputError
from text_data.files import Words
from text_data.vocabulary import BOUNDARY, PAD, UNKNOWN, Vocabulary
from text_models import next_token
from text_training import options, resuming, splits, windows
from text_training.keras_loop import KerasLoop

START = flags.DEFINE_list("start", None, "Items between commas. By default, a validation line's.")
LENGTH = flags.DEFINE_integer("length", 10, "How many items to add.", 1, 10_000)
K = flags.DEFINE_integer("k", 10, "The cut-off of recall and NDCG.", lower_bound=1)

_RESERVED = [PAD, UNKNOWN, BOUNDARY]
_GENRES, _SONGS_PER_GENRE, _PLAYLISTS, _SONGS_PER_PLAYLIST = 100, 50, 20_000, 12


def read_playlists(path: str) -> list[Words]:
    playlists = list(reading.items_by_user(path).values())
    if not any(len(items) > 1 for items in playlists):
        raise InputError(f"{path} has no line with two or more items.")
    return playlists


def make_up_playlists() -> list[Words]:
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
        return model.head.ranks(last[:, 0], hidden, seen, weights=possible, ignore_class=None)

    window = windows.WINDOW.value
    examples = [(ids[:-2][-window:], _RESERVED + ids[:-2], ids[-2:-1]) for ids in playlists]
    batches = batching.batches(examples, options.BATCH_SIZE.value, 0)
    return np.concatenate([rank(*batch) for batch in batches])


def read_data() -> tuple[list[Words], list[Words]]:
    """The training and the validation playlists."""
    if options.TRAIN.value:
        return splits.read_splits(read_playlists)
    if options.VALID.value:
        raise InputError("--valid needs --train.")
    print("No --train, so these playlists are made up, and say nothing about real ones.")
    return files.hold_out(make_up_playlists())


def read_start(items: Vocabulary) -> Words:
    """The items of `--start`, if any."""
    start = [word for item in START.value or [] for word in files.tokenize(item, tokenized=True)]
    if unknown := [item for item in start if UNKNOWN in items.encode([item])]:
        raise InputError(f"--start must have items of --train. Received: {unknown[0]!r}.")
    return start


def show_ranking(ranks: np.ndarray) -> None:
    k = K.value
    print(
        f"Last items of {len(ranks):,} playlists, ranked among all: recall@{k} "
        f"{np.mean(ranks <= k):.3f}, NDCG@{k} {np.mean((ranks <= k) / np.log2(1 + ranks)):.3f}, "
        f"MRR {np.mean(1 / ranks):.3f}; {np.isinf(ranks).sum():,} are new or repeats, and so misses"
    )


def show_continuation(
    model: sampled_seq_loss.SequenceModel, items: Vocabulary, start: Words
) -> None:
    ids = items.encode(start)[:-1]
    (added,) = next_token.generate(
        model, np.array([ids], np.int32), LENGTH.value, no_repeat=True, exclude=_RESERVED + ids
    )
    print(f"start:     {' '.join(start)}\ncontinued: {items.decode(added)}")
    if len(items) - len({*_RESERVED, *ids}) < LENGTH.value:
        print("No other item is left.")


def main() -> None:
    train_lines, valid_lines = read_data()
    items = Vocabulary(train_lines)
    tested = [items.encode(line) for line in valid_lines if len(line) > 1]
    if not tested:
        raise InputError("No validation line has two or more items. Pass --valid.")
    start = read_start(items) or valid_lines[0][:3]

    train, valid = (windows.encode(lines, items) for lines in (train_lines, valid_lines))
    splits.describe(train, valid, len(items))
    program = "playlist" if options.TRAIN.value else "playlist-made-up"
    trainer = KerasLoop(train, items, options.loss_name(), resuming.max_tokens_of(program))
    resuming.resume_and_train(program, trainer, valid, [items], windows.settings())

    show_ranking(ranks_of_last_items(trainer.model, tested))
    show_continuation(trainer.model, items, start)


if __name__ == "__main__":
    flags.adopt_module_key_flags(options)
    flags.adopt_module_key_flags(reading)
    flags.adopt_module_key_flags(windows)
    flags.set_default(options.HIDDEN_SIZE, 64)
    flags.set_default(options.LEARNING_RATE, 1e-2)
    flags.set_default(options.EPOCHS, 2)
    command_line.run(main)
