"""Sentence pairs from a tab-separated file, or from two parallel files."""

import csv
import re
from typing import NamedTuple

from text_data import files
from text_data.errors import InputError

# A quoted column with a doubled quote or a tab inside, or two quoted columns.
_SPREADSHEET_QUOTES = re.compile(
    r'(^|\t)"[^"\t]*((""|\t)[^"\t]*)+"(\t|$)|^"[^"\t]*"\t"[^"\t]*"(\t|$)'
)


class Sentence(NamedTuple):
    text: str
    path: str
    line: int

    def fault(self, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {message}.")


Pair = tuple[Sentence, Sentence]  # A source and its target.


def read_sentences(path: str) -> list[Sentence]:
    """Every line, the blank ones too. A stray carriage return must not shift the later ones."""
    return [Sentence(text, files.name_of(path), n) for n, text in files.read_all_lines(path, "\n")]


def read_pairs(path: str, target_path: str | None = None, quoted: bool | None = None) -> list[Pair]:
    """The first two columns of each line; or, with `target_path`, the lines of both files."""
    if target_path is None:
        pairs = [_split(Sentence(text, path, n), quoted) for n, text in files.read_lines(path)]
    else:
        pairs = _align(path, target_path)
    for pair in pairs:
        for side, sentence, other in zip(("source", "target"), pair, pair[::-1], strict=True):
            if not sentence.text.strip():
                raise sentence.fault(f"the {side} is empty beside {other.text[:60]!r}")
    if not pairs:
        raise InputError(f"{path} has no sentence pairs.")
    return pairs


def _split(line: Sentence, quoted: bool | None) -> Pair:
    excerpt = repr(line.text[:60])
    if quoted is None and _SPREADSHEET_QUOTES.search(line.text):
        raise line.fault(
            f"the quotes in {excerpt} may be a spreadsheet's. Pass --quoted to remove them, or "
            "--noquoted to keep them"
        )
    try:
        columns = next(csv.reader([line.text], "excel-tab")) if quoted else line.text.split("\t", 2)
    except csv.Error as error:
        raise line.fault(str(error)) from None
    if len(columns) < 2:
        raise line.fault(
            f"no tab between source and target in {excerpt}. If the targets are in a file of their "
            "own, name it with a flag such as --train_target"
        )
    return line._replace(text=columns[0]), line._replace(text=columns[1])


def _align(*paths: str) -> list[Pair]:
    sources, targets = (read_sentences(path) for path in paths)
    for lines in (sources, targets):
        while lines and not lines[-1].text.strip():
            lines.pop()
    if len(sources) != len(targets):
        raise InputError(
            f"Parallel files must have the same number of lines, but {paths[0]} has "
            f"{len(sources):,} and {paths[1]} has {len(targets):,}."
        )
    pairs = zip(sources, targets, strict=True)
    return [(one, other) for one, other in pairs if one.text.strip() or other.text.strip()]
