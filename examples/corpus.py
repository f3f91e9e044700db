"""Text files, vocabularies and padded batches for the examples."""

import collections
import csv
import gzip
import itertools
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

PAD, UNKNOWN, BOUNDARY = range(3)  # BOUNDARY both starts and ends a sentence.
_RESERVED = ("<pad>", "<unk>", "</s>")
# `\w` lacks the combining marks, which many scripts write their vowels with.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
_TOKEN = re.compile(rf"[\w{_MARKS}]+|\S")
# A quoted column with a doubled quote inside, or two quoted columns.
_SPREADSHEET_QUOTES = re.compile(r'(^|\t)"[^"\t]*(""[^"\t]*)+"(\t|$)|^"[^"\t]*"\t"[^"\t]*"(\t|$)')
_MAX_LINE_CHARACTERS = 1_000_000
_BATCHES_PER_POOL = 50

Words = list[str]
Example = tuple[list[int], ...]  # One list of ids for each input of the model; the target is last.
Batch = tuple[npt.NDArray[np.int32], ...]


class InputError(Exception):
    """A fault in the user's files or flags, to be shown without a traceback."""


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a UTF-8 file that are not blank. A `.gz` file is unpacked."""
    opener: Any = gzip.open if path.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(_MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                line = line.rstrip("\n")
                if len(line) > _MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number}: over {_MAX_LINE_CHARACTERS:,} characters long."
                    )
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: a NUL byte. Save the file as UTF-8.")
                if line.strip():
                    yield number, line
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8; if it is gzipped, end "
            "its name in .gz."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def tokenize(text: str, tokenized: bool = False) -> Words:
    """Words and single punctuation marks; or, if `tokenized`, whatever stands between blanks."""
    text = unicodedata.normalize("NFC", text)
    return text.split() if tokenized else _TOKEN.findall(text)


def read_pairs(
    path: str, max_length: int, tokenized: bool = False, quoted: bool | None = None
) -> list[tuple[Words, Words]]:
    """The first two tab-separated columns of each line, as words."""
    pairs = []
    for number, line in read_lines(path):
        where, found = f"{path}, line {number}", repr(line[:60])
        if quoted is None and _SPREADSHEET_QUOTES.search(line):
            raise InputError(
                f"{where}: the quotes in {found} may be a spreadsheet's. Pass --quoted to remove "
                "them, or --noquoted to keep them."
            )
        try:
            columns = next(csv.reader([line], "excel-tab")) if quoted else line.split("\t", 2)
        except csv.Error as error:
            raise InputError(f"{where}: {error}.") from None
        if len(columns) < 2:
            raise InputError(f"{where}: no tab between source and target in {found}.")
        source, target = (tokenize(column, tokenized) for column in columns[:2])
        if not source or not target:
            raise InputError(
                f"{where}: the {'target' if source else 'source'} is empty in {found}."
            )
        if (length := max(len(source), len(target))) > max_length:
            raise InputError(
                f"{where}: a sentence of {length} tokens is over --max_length={max_length}."
            )
        pairs.append((source, target))
    if not pairs:
        raise InputError(f"{path} has no sentence pairs.")
    return pairs


def hold_out(items: list[Any]) -> tuple[list[Any], list[Any]]:
    """Training and validation parts. Every 50th item validates, up to about 3,000 of them."""
    if len(items) < 2:
        raise InputError("--train has one line, too few to hold some out. Add more, or --valid.")
    stride = max(50, len(items) // 3000)
    return [item for i, item in enumerate(items) if i % stride], items[::stride]


class Vocabulary:
    """Every word of a corpus, most frequent first, as the default sampler expects."""

    def __init__(self, sentences: Sequence[Words]) -> None:
        counts = collections.Counter(itertools.chain.from_iterable(sentences)).most_common()
        self.words = [*_RESERVED, *(word for word, _ in counts)]
        self.counts = np.array([0, 0, len(sentences), *(count for _, count in counts)])
        # The reserved names are not in here, so a "<pad>" in the text is an ordinary word.
        self._ids = {word: i for i, (word, _) in enumerate(counts, len(_RESERVED))}

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Words) -> list[int]:
        """Ids with a boundary at each end."""
        return [BOUNDARY, *(self._ids.get(word, UNKNOWN) for word in words), BOUNDARY]

    def decode(self, ids: Iterable[int]) -> str:
        """The words up to the first boundary, or to the -1 that follows a decoded sequence."""
        words = itertools.takewhile(lambda i: i not in (BOUNDARY, -1), ids)
        return " ".join(self.words[i] for i in words)


def pad(examples: Sequence[Example]) -> Batch:
    """One `[B, T]` array for each input, padded to its longest sequence."""
    return tuple(
        np.array(list(itertools.zip_longest(*column, fillvalue=PAD)), np.int32).T
        for column in zip(*examples, strict=True)
    )


def batches(
    examples: Sequence[Example], batch_size: int, seed: Any, skip: int = 0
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
