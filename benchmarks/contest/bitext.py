"""Sentence pairs as the translation example encodes them."""

from collections.abc import Iterable

from common.batches import Example
from translating import corpus
from translating.pairs import Pair
from translating.splitting import Splitter

LONGEST = 256


class Bitext:
    """Training and validation pairs, with the vocabularies of the former."""

    def __init__(self, train: Iterable[Pair], valid: Iterable[Pair], splitter: Splitter) -> None:
        encoded = corpus.encode(train, splitter, LONGEST, holds_out=False)
        (self.source, self.target), self.splitter = encoded.vocabularies, splitter
        self.train: list[Example] = encoded[:]
        self.valid_pairs = list(valid)
        self.valid = encoded.encode(self.valid_pairs, splitter, LONGEST)
