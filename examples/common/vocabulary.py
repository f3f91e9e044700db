"""Words as ids, and back."""

import collections
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from common.text import Words

PAD, UNKNOWN, BOUNDARY = range(3)  # BOUNDARY both starts and ends a sentence.
RESERVED = ("<pad>", "<unk>", "</s>")


class Vocabulary:
    """`words` and `counts` are by id, and begin with the reserved ones."""

    def __init__(self, words: Words, counts: Sequence[int] = ()) -> None:
        self.words, self.counts = words, np.array(counts or [1] * len(words))
        # A "<pad>" in the text is an ordinary word.
        self._ids = {word: i for i, word in enumerate(words) if i >= len(RESERVED)}

    @classmethod
    def of(cls, sentences: Iterable[Words], further: Iterable[str] = ()) -> "Vocabulary":
        """Most frequent first, as a shortlist expects, and last the unused `further` words."""
        counter, ends = collections.Counter[str](), 0
        for words in sentences:
            counter.update(words)
            ends += 1
        counter.update(dict.fromkeys(further, 0))
        found = dict(counter.most_common())
        return cls([*RESERVED, *found], [0, 0, ends, *found.values()])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Iterable[str]) -> list[int]:
        """Ids with a boundary at each end."""
        return [BOUNDARY, *(self._ids.get(word, UNKNOWN) for word in words), BOUNDARY]

    def decode(self, ids: Iterable[int]) -> Words:
        """The words up to the first boundary, or to the -1 that follows a decoded sequence."""
        return [self.words[i] for i in itertools.takewhile(lambda i: i not in (BOUNDARY, -1), ids)]
