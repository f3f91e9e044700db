"""Sequences of ids as padded batches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

import sampled_seq_loss
from text_data.vocabulary import PAD

Ids = npt.NDArray[np.int32]
Example = tuple[list[int], ...]  # One list of ids for each input of the model; the target is last.
Batch = tuple[Ids, ...]

_BATCHES_PER_POOL = 50


def pad(examples: Sequence[Example]) -> Batch:
    """One `[B, T]` array for each input, padded to its longest sequence."""
    return tuple(
        np.array(list(itertools.zip_longest(*column, fillvalue=PAD)), np.int32).T
        for column in zip(*examples, strict=True)
    )


def batches(
    examples: Sequence[Example], batch_size: int, seed: int | Sequence[int]
) -> Iterator[Batch]:
    """One shuffled epoch, in batches of `batch_size` rows.

    A batch holds similar lengths: the loss pays nothing for padding, but the recurrent layers do.
    """
    rng = np.random.default_rng(seed)
    order, pool_size = rng.permutation(len(examples)), batch_size * _BATCHES_PER_POOL
    groups = []
    for start in range(0, len(order), pool_size):
        pool = sorted(order[start : start + pool_size], key=lambda i: len(examples[i][-1]))
        groups += [pool[i : i + batch_size] for i in range(0, len(pool), batch_size)]
    for index in rng.permutation(len(groups)):
        yield pad([examples[i] for i in groups[index]])


def batches_by_tokens(
    examples: Sequence[Example], max_tokens: int, seed: int | Sequence[int]
) -> list[Batch]:
    """One shuffled epoch, in batches of `max_tokens` steps. A longer example widens them all."""
    rng = np.random.default_rng(seed)
    columns = [*zip(*(examples[i] for i in rng.permutation(len(examples))), strict=True)]
    dataset = tf.data.Dataset.from_tensor_slices(tuple(map(_ragged, columns)))
    longest = max(len(ids) for column in columns for ids in column)
    batched = sampled_seq_loss.batch_by_tokens(
        dataset, max(max_tokens, longest), padding_values=PAD
    )
    found = list(batched.as_numpy_iterator())
    # The last batches are the smaller ones, which should not all end the epoch.
    return [found[i] for i in rng.permutation(len(found))]


def _ragged(rows: Sequence[list[int]]) -> tf.RaggedTensor:
    ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
    return tf.RaggedTensor.from_row_lengths(ids, [len(row) for row in rows])
