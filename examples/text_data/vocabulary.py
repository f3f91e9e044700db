"""Words as ids, and back."""

import collections
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from text_data.files import Words

PAD, UNKNOWN, BOUNDARY = range(3)  # BOUNDARY both starts and ends a sentence.
_RESERVED = ("<pad>", "<unk>", "</s>")


class Vocabulary:
    """Every word of a corpus, most frequent first, as a shortlist and `--log_uniform` expect.

    The `further` words that the corpus lacks come last.
    """

    def __init__(self, sentences: Sequence[Words], further: Iterable[str] = ()) -> None:
        counter = collections.Counter(itertools.chain.from_iterable(sentences))
        counter.update(dict.fromkeys(further, 0))
        counts = counter.most_common()
        self.words = [*_RESERVED, *(word for word, _ in counts)]
        self.counts = np.array([0, 0, len(sentences), *(count for _, count in counts)])
        # The reserved names are not in here, so a "<pad>" in the text is an ordinary word.
        self._ids = {word: i for i, (word, _) in enumerate(counts, len(_RESERVED))}

    @classmethod
    def from_words(cls, words: Words) -> "Vocabulary":
        """The vocabulary with these `words`, without its counts."""
        return cls([words[len(_RESERVED) :]])

    def alphabetical(self) -> "Vocabulary":
        """The same words in alphabetical order, without their counts."""
        return Vocabulary([sorted(self.words[len(_RESERVED) :])])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Words) -> list[int]:
        """Ids with a boundary at each end."""
        return [BOUNDARY, *(self._ids.get(word, UNKNOWN) for word in words), BOUNDARY]

    def tokens(self, ids: Iterable[int]) -> Words:
        """The words up to the first boundary, or to the -1 that follows a decoded sequence."""
        return [self.words[i] for i in itertools.takewhile(lambda i: i not in (BOUNDARY, -1), ids)]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.tokens(ids))
