"""Sequences of ids as padded batches, in an order that can be taken up again at any step."""

import functools
from collections.abc import Sequence

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

import sampled_seq_loss as seq

Ids = npt.NDArray[np.int32]
Example = tuple[Ids | list[int], ...]  # The ids of each input of the model. The target is last.
Batch = tuple[Ids, ...]

PART_SIZE = 250_000
_BATCHES_PER_POOL = 50


def pad(examples: Sequence[Example]) -> Batch:
    return tuple(keras.utils.pad_sequences(x, padding="post") for x in zip(*examples, strict=True))


def by_tokens(examples: Sequence[Example], size: int, seed: int | list[int] = 0) -> list[Batch]:
    """Shuffled batches of `size` steps, padding included. A longer example widens them all."""
    rng = np.random.default_rng(seed)
    columns = list(zip(*(examples[i] for i in rng.permutation(len(examples))), strict=True))
    ragged = tuple(
        tf.RaggedTensor.from_row_lengths(np.concatenate(x, dtype=np.int32), np.r_[[*map(len, x)]])
        for x in columns
    )
    size = max(size, *(len(max(x, key=len)) for x in columns))
    dataset = seq.batch_by_tokens(tf.data.Dataset.from_tensor_slices(ragged), size)
    found = list(dataset.as_numpy_iterator())
    # The last batches are the smaller ones, which should not all end the epoch.
    return [found[i] for i in rng.permutation(len(found))]


def by_rows(examples: Sequence[Example], size: int, seed: int | list[int] = 0) -> list[Batch]:
    """Shuffled batches of `size` examples, of similar lengths."""
    rng = np.random.default_rng(seed)
    order, pool_size, groups = rng.permutation(len(examples)), size * _BATCHES_PER_POOL, []
    for start in range(0, len(order), pool_size):
        pool = [examples[i] for i in order[start : start + pool_size]]
        pool.sort(key=lambda example: len(example[-1]))
        groups += [pool[i : i + size] for i in range(0, len(pool), size)]
    return [pad(groups[i]) for i in rng.permutation(len(groups))]


def as_dataset(batches: Sequence[Batch]) -> tf.data.Dataset:
    """Inputs and labels for Keras. Each target id is the label of the one before it."""
    pairs = [((*xs, y[:, :-1]) if xs else y[:, :-1], y[:, 1:]) for *xs, y in batches]
    signature = tf.nest.map_structure(lambda _: tf.TensorSpec([None, None], tf.int32), pairs[0])
    dataset = tf.data.Dataset.from_generator(lambda: pairs, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(pairs)))


class Epochs:
    """A large corpus is dealt out into parts, and only one of those is in batches at a time."""

    def __init__(
        self, examples: Sequence[Example], rows: int | None, tokens: int, seed: int, parts: int = 0
    ) -> None:
        """A batch has `rows` examples, or else `tokens` steps."""
        self.examples, self.parts = examples, parts or -(-len(examples) // PART_SIZE)
        self.batch = functools.partial(by_rows if rows else by_tokens, size=rows or tokens)
        self._seed, self._part = seed, functools.lru_cache(1)(self._batch_part)

    @functools.cached_property
    def steps(self) -> list[int]:
        """Those of each part, which its order does not change. A resumed run sets them."""
        return [len(self._part(number)) for number in range(self.parts)]

    def rest_of_part(self, step: int) -> list[Batch]:
        epoch, done = divmod(step, sum(self.steps))
        part = int(np.searchsorted(np.cumsum(self.steps), done, "right"))
        return self._part(epoch * self.parts + part)[done - sum(self.steps[:part]) :]

    def _batch_part(self, number: int) -> list[Batch]:
        examples = self.examples[number % self.parts :: self.parts]
        return self.batch(examples, seed=[self._seed, number])
