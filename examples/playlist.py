"""Trains a next-item model on playlists or events, and continues a playlist without repeats.

    python examples/playlist.py --train=playlists.txt --start=17,4

It shows `head.ranks` and `decode(no_repeat=True)`. With no file it makes up data.
"""

import numpy as np
import tensorflow as tf
from absl import flags

import sampled_seq_loss as seq
from common import batches, next_token, options, program
from common.next_token import Lines
from common.vocabulary import BOUNDARY, PAD, UNKNOWN, Vocabulary
from recommending import reading, tables

START = flags.DEFINE_list("start", None, "Items between commas. By default, a validation line's.")
LENGTH = flags.DEFINE_integer("length", 10, "How many items to add.", 1, 10_000)
K = flags.DEFINE_integer("k", 10, "The cut-off of recall and NDCG.", lower_bound=1)

_RESERVED = [PAD, UNKNOWN, BOUNDARY]


def make_up_playlists(count: int = 20_000, length: int = 12) -> Lines:
    """Each keeps to one of 100 genres, and prefers the popular ones among its 50 songs."""
    print("No --train, so these playlists are made up, and say nothing about real ones.")
    rng = np.random.default_rng(0)
    songs = np.argsort(np.log1p(range(50)) - rng.gumbel(size=[count, 50]))[:, :length]
    genres = rng.integers(100, size=count)
    return [[f"g{genre}-s{song}" for song in row] for genre, row in zip(genres, songs, strict=True)]


def ranks_of_last_items(model: seq.SequenceModel, playlists: list[list[int]]) -> np.ndarray:
    """Among all items that the playlist does not have yet. A new or repeated one is a miss."""

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 3, autograph=False)
    def rank(recent: tf.Tensor, seen: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
        steps = tf.math.count_nonzero(recent, 1, dtype=tf.int32)
        hidden = tf.gather(model.body(recent), steps - 1, batch_dims=1)
        possible = tf.reduce_all(seen != last, 1)
        return model.head.ranks(last[:, 0], hidden, seen, weights=possible, ignore_class=None)

    window = next_token.WINDOW.value
    cases = [(ids[:-2][-window:], _RESERVED + ids[:-2], ids[-2:-1]) for ids in playlists]
    return np.concatenate([rank(*x) for x in batches.by_rows(cases, options.BATCH_SIZE.value)])


def main() -> None:
    splits = next_token.read_splits(lambda x: [*reading.by_user(x).values()], make_up_playlists)
    items = Vocabulary.of(splits[0])
    tested = [items.encode(line) for line in splits[1] if len(line) > 1]
    if not tested or max(map(len, splits[0])) < 2:
        raise program.InputError("Training and validation each need a line of two or more items.")
    given = tables.as_text(START.value or []).tolist()
    if unknown := [item for item in given if UNKNOWN in items.encode([item])]:
        raise program.InputError(f"--start must have items of --train. Received: {unknown[0]!r}.")

    name = "playlist" if options.TRAIN.value else "playlist-made-up"
    model = next_token.train(name, splits, items)
    ranks, k = ranks_of_last_items(model, tested), K.value
    print(
        f"Last items of {len(ranks):,} playlists, ranked among all: recall@{k} "
        f"{np.mean(ranks <= k):.3f}, NDCG@{k} {np.mean((ranks <= k) / np.log2(1 + ranks)):.3f}, "
        f"MRR {np.mean(1 / ranks):.3f}; {np.isinf(ranks).sum():,} are new or repeats, and so misses"
    )

    ids = items.encode(start := given or splits[1][0][:3])[:-1]
    rules = {"max_length": LENGTH.value, "no_repeat": True, "exclude": _RESERVED + ids}
    added = items.decode(next_token.generate(model, np.array([ids], np.int32), **rules)[0])
    print(f"start:     {' '.join(start)}\ncontinued: {' '.join(added)}")
    if len(added) < LENGTH.value:
        print("No other item is left.")


if __name__ == "__main__":
    for module in (options, reading, next_token):
        flags.adopt_module_key_flags(module)
    flags.set_default(options.HIDDEN_SIZE, 64)
    flags.set_default(options.LEARNING_RATE, 1e-2)
    flags.set_default(options.EPOCHS, 2)
    program.run(main)
