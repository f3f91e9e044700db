"""Sequences of ids as padded batches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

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
    examples: Sequence[Example], batch_size: int, seed: int | Sequence[int], skip: int = 0
) -> Iterator[Batch]:
    """One shuffled epoch, less its first `skip` batches.

    A batch holds similar lengths: the loss pays nothing for padding, but the recurrent layers do.
    """
    rng = np.random.default_rng(seed)
    order, pool_size = rng.permutation(len(examples)), batch_size * _BATCHES_PER_POOL
    groups = []
    for start in range(0, len(order), pool_size):
        pool = sorted(order[start : start + pool_size], key=lambda i: len(examples[i][-1]))
        groups += [pool[i : i + batch_size] for i in range(0, len(pool), batch_size)]
    for index in rng.permutation(len(groups))[skip:]:
        yield pad([examples[i] for i in groups[index]])
