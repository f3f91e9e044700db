"""Sentence pairs from a tab-separated file, or from two parallel files."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from common import text
from common.program import InputError

# A quoted column with a doubled quote or a tab inside, or two quoted columns.
_QUOTES = re.compile(r'(^|\t)"[^"\t]*((""|\t)[^"\t]*)+"(\t|$)|^"[^"\t]*"\t"[^"\t]*"(\t|$)')


class Sentence(NamedTuple):
    text: str
    path: str
    line: int

    def fault(self, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {message}.")


Pair = Sequence[Sentence]  # A source and its target.


def read_sentences(path: str) -> Iterator[Sentence]:
    """Every line, the blank ones too. Only a line feed ends one, so none can shift."""
    return (Sentence(line.strip(" "), path, n) for n, line in text.all_lines(path, "\n"))


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Reads the files anew at each iteration, and holds no text."""

    path: str
    target_path: str | None = None
    quoted: bool | None = None
    columns: Sequence[int] | None = None  # From 1.

    def __iter__(self) -> Iterator[Pair]:
        count = 0
        for pair in self._aligned(self.target_path) if self.target_path else self._columns():
            for side, sentence, other in zip(("source", "target"), pair, pair[::-1], strict=True):
                if not sentence.text.strip():
                    raise sentence.fault(f"the {side} is empty beside {other.text[:60]!r}")
            count += 1
            yield pair
        if not count:
            raise InputError(f"{self.path} has no sentence pairs.")
        if count == 1 and any("\r" in line.text for line in read_sentences(self.path)):
            raise InputError(f"{self.path} ends its lines in carriage returns. Use line feeds.")

    def _aligned(self, target_path: str) -> Iterator[Pair]:
        sides = read_sentences(self.path), read_sentences(target_path)
        for pair in itertools.zip_longest(*sides):
            if filled := [x for x in pair if x is not None and x.text.strip()]:
                if None in pair:
                    raise filled[0].fault("the parallel file has ended. Both need as many lines")
                yield pair

    def _columns(self) -> Iterator[Pair]:
        lines = (line for line in read_sentences(self.path) if line.text.strip())
        first, places = list(itertools.islice(lines, 100)), self.columns or (1, 2)
        rows = [cells for line in first if len(cells := line.text.split("\t")) > 2 and cells[2]]
        for column in [*zip(*rows, strict=False)][:2] if self.columns is None else []:
            ids = sum(" " not in cell and any(map(str.isdigit, cell)) for cell in column)
            if 2 * ids > len(first) or (len(column) > 4 and len(set(column)) == 1):
                raise first[0].fault(
                    f"{column[0][:60]!r} may be an id or a label. Name the source's and the "
                    "target's column, as in --columns=2,4 for Tatoeba's export"
                )
        for line in itertools.chain(first, lines):
            if len(cells := self._cells(line)) < max(places):
                raise line.fault(
                    f"no tab between source and target in {line.text[:60]!r}. If the targets are "
                    "in a file of their own, see --train_target; for other columns, --columns"
                )
            yield [Sentence(cells[i - 1].strip(" "), line.path, line.line) for i in places]

    def _cells(self, line: Sentence) -> list[str]:
        if self.quoted is None and '"' in line.text and _QUOTES.search(line.text):
            raise line.fault(
                f"the quotes in {line.text[:60]!r} may be a spreadsheet's. Pass --quoted to remove "
                "them, or --noquoted to keep them"
            )
        try:
            rows = csv.reader([line.text], "excel-tab", strict=True)
            return next(rows) if self.quoted else line.text.split("\t")
        except csv.Error as error:
            raise line.fault(f"{error}. See --quoted") from None
