"""Each source word's likely translations, from how often words share a sentence pair."""

from collections.abc import Sequence

import numpy as np

from common.batches import Example, Ids

_PAIRS_AT_A_TIME = 2**22


def likely_translations(examples: Sequence[Example], source_size: int, width: int) -> Ids:
    """`[source_size, width]` target ids, best first and filled up with -1.

    Words are ranked by the Dice coefficient, since by plain counts the same few frequent words
    would head every list.
    """
    sides = [[np.unique(ids[1:-1]) for ids in side] for side in zip(*examples, strict=True)]
    source_counts, target_counts = (np.bincount(np.concatenate(side)) for side in sides)
    keys, together = _count_pairs(sides, len(target_counts))
    sources, targets = np.divmod(keys, len(target_counts))
    dice = together / (source_counts[sources] + target_counts[targets])
    ranked = targets[np.lexsort([-dice, sources])]
    ranks = np.arange(len(keys)) - np.searchsorted(sources, sources)
    table, kept = np.full([source_size, width], -1, np.int32), ranks < width
    table[sources[kept], ranks[kept]] = ranked[kept]
    return table


def _count_pairs(sides: list[list[np.ndarray]], target_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The ascending `source * target_size + target` of the pairs that occur, and their counts."""
    counts: np.ndarray = np.zeros(0)
    keys, waiting, size = np.zeros(0, np.int64), [], 0
    for number, (source, target) in enumerate(zip(*sides, strict=True), 1):
        waiting.append(np.add.outer(source.astype(np.int64) * target_size, target).ravel())
        size += waiting[-1].size
        if size >= max(_PAIRS_AT_A_TIME, len(keys)) or number == len(sides[0]):
            keys, places = np.unique(np.concatenate([keys, *waiting]), return_inverse=True)
            counts, waiting, size = np.bincount(places, np.r_[counts, np.ones(size)]), [], 0
    return keys, counts
