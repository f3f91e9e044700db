"""Sentence pairs as ids, and translations as text."""

import dataclasses
from collections.abc import Iterable, Sequence

from text_data.batching import Example
from text_data.files import Words
from text_data.pairs import Pair, Sentence
from text_data.splitting import Splitter
from text_data.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Languages:
    """All that stands between text and the model. A checkpoint holds it."""

    splitter: Splitter
    source: Vocabulary
    target: Vocabulary

    def encode_sources(self, sentences: Iterable[Sentence], max_length: int) -> list[list[int]]:
        return [self.source.encode(_split(x, self.splitter, max_length)) for x in sentences]

    def decode(self, ids: Iterable[int]) -> str:
        return self.splitter.join(self.target.tokens(ids))


class Bitext:
    """Training and validation pairs, with the vocabularies of the former."""

    def __init__(
        self, train: Sequence[Pair], valid: Sequence[Pair], splitter: Splitter, max_length: int
    ) -> None:
        parts = [
            [[_split(sentence, splitter, max_length) for sentence in pair] for pair in pairs]
            for pairs in (train, valid)
        ]
        source, target = (Vocabulary(x, splitter.pieces) for x in zip(*parts[0], strict=True))
        self.languages, self.valid_pairs = Languages(splitter, source, target), valid
        self.train: Sequence[Example]
        self.valid: Sequence[Example]
        self.train, self.valid = (
            [(source.encode(one), target.encode(other)) for one, other in part] for part in parts
        )


def _split(sentence: Sentence, splitter: Splitter, max_length: int) -> Words:
    tokens = splitter.split(sentence.text)
    if len(tokens) > max_length:
        raise sentence.fault(
            f"a sentence of {len(tokens)} tokens is over --max_length={max_length}"
        )
    return tokens
