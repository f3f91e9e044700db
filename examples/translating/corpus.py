"""Millions of sentence pairs as ids. A subword takes two bytes."""

import array
import collections
import contextlib
import dataclasses
import hashlib
import json
import pathlib
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from common import folders, text
from common.batches import Example
from common.text import Words
from common.vocabulary import Vocabulary
from translating.pairs import Pair, Pairs, Sentence
from translating.splitting import Splitter

USUAL_SLACK = 50
Examples: TypeAlias = Any  # One for an index, and a list for a slice.


def split(sentence: Sentence, splitter: Splitter, max_length: int) -> Words:
    if len(tokens := splitter.split(sentence.text)) > max_length:
        raise sentence.fault(f"{len(tokens)} tokens are over --max_length={max_length}")
    return tokens


@dataclasses.dataclass
class Corpus(Sequence[Example]):
    """For each language: its vocabulary, its sentences end to end, and where each of those ends."""

    vocabularies: Sequence[Vocabulary]
    ids: Sequence[np.ndarray]
    ends: Sequence[np.ndarray]
    held_out: list[Pair]

    def __len__(self) -> int:
        return len(self.ends[0]) - 1

    def __getitem__(self, index: int | slice) -> Examples:
        if isinstance(i := range(len(self))[index], range):
            return [self[place] for place in i]
        return tuple(x[ends[i] : ends[i + 1]] for x, ends in zip(self.ids, self.ends, strict=True))

    def encode(self, pairs: Iterable[Pair], splitter: Splitter, max_length: int) -> list[Example]:
        """Further pairs, with these vocabularies."""
        words = ([split(sentence, splitter, max_length) for sentence in pair] for pair in pairs)
        return [tuple(map(Vocabulary.encode, self.vocabularies, pair)) for pair in words]

    def digest(self) -> str:
        return "".join(hashlib.sha256(x.data).hexdigest() for x in self.ids)

    def slack(self) -> int:
        """By how many tokens a target may exceed twice its source."""
        excess = np.maximum(np.diff(self.ends[1]) - 2 * np.diff(self.ends[0]), 0)
        # The rare pairs far beyond the others are misaligned, and would only lengthen loops.
        return int(max(np.quantile(excess, 0.999, method="higher"), min(excess.max(), USUAL_SLACK)))


def encode(pairs: Iterable[Pair], splitter: Splitter, max_length: int, holds_out: bool) -> Corpus:
    left = text.held_out(sum(1 for _ in pairs)) if holds_out else range(0)

    def encode_side(side: int) -> tuple[Vocabulary, np.ndarray, np.ndarray]:
        """The ids follow from the counts, so words are first numbered as they come."""
        numbers: dict[str, int] = collections.defaultdict(lambda: len(numbers) + 1)
        kind = "H" if 0 < len(splitter.pieces) < 65_000 else "i"
        stored, ends = array.array(kind), array.array("q", [0])

        def sentences() -> Iterator[Words]:
            for pair in (pair for i, pair in enumerate(pairs) if i not in left):
                yield (words := split(pair[side], splitter, max_length))
                stored.extend([0, *map(numbers.__getitem__, words), 0])
                ends.append(len(stored))

        vocabulary = Vocabulary.of(sentences(), splitter.pieces)
        ids, table = np.frombuffer(stored, kind), np.array(vocabulary.encode(numbers))
        for some in np.array_split(ids, 100):
            some[:] = table[some]
        return vocabulary, ids, np.array(ends)

    vocabularies, ids, ends = zip(*map(encode_side, (0, 1)), strict=True)
    held_out = [pair for i, pair in enumerate(pairs) if i in left] if left else []
    return Corpus(vocabularies, ids, ends, held_out)


def encode_once(
    folder: pathlib.Path, pairs: Pairs, splitter: Splitter, max_length: int, holds_out: bool
) -> Corpus:
    """`encode`, whose result stays in `folder` for as long as its files and arguments are these."""
    key = hashlib.sha256(splitter.model + repr([pairs, max_length, holds_out]).encode())
    key.update(repr(splitter.split("a, b")).encode())  # Which tells the kinds of whole words apart.
    for path in filter(None, [pairs.path, pairs.target_path]):
        with open(path, "rb") as file:
            while block := file.read(2**20):
                key.update(block)
    unusable = contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)
    with unusable, np.load(folder / "corpus.npz") as file:
        words, held_out = json.loads(file[key.hexdigest()].item())
        arrays = [file[f"arr_{i}"] for i in range(4)]
        held_out = [[Sentence(*x) for x in pair] for pair in held_out]
        return Corpus([Vocabulary(*x) for x in words], arrays[:2], arrays[2:], held_out)
    found = encode(pairs, splitter, max_length, holds_out)
    notes = json.dumps([[(x.words, x.counts.tolist()) for x in found.vocabularies], found.held_out])
    with folders.publishing(folder) as new:
        named: dict[str, Any] = {key.hexdigest(): notes.encode()}
        np.savez(new / "corpus.npz", *found.ids, *found.ends, **named)
    return found
