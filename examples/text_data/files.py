"""Text files as words, with errors that name the faulty line."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterator
from typing import TextIO, TypeVar

from text_data.errors import InputError

Words = list[str]
Pair = tuple[Words, Words]  # A source sentence and its target.
Item = TypeVar("Item")

# `\w` lacks the combining marks, which many scripts write their vowels with.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
_TOKEN = re.compile(rf"[\w{_MARKS}]+|\S")
# A quoted column with a doubled quote inside, or two quoted columns.
_SPREADSHEET_QUOTES = re.compile(r'(^|\t)"[^"\t]*(""[^"\t]*)+"(\t|$)|^"[^"\t]*"\t"[^"\t]*"(\t|$)')
_MAX_LINE_CHARACTERS = 1_000_000


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a UTF-8 file that are not blank. A `.gz` file is unpacked."""
    try:
        with _open(path) as file:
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


def _open(path: str) -> TextIO:
    if path.lower().endswith(".gz"):
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return open(path, encoding="utf-8-sig")


def tokenize(text: str, tokenized: bool = False) -> Words:
    """Words and single punctuation marks; or, if `tokenized`, whatever stands between blanks."""
    text = unicodedata.normalize("NFC", text)
    return text.split() if tokenized else _TOKEN.findall(text)


def read_pairs(
    path: str, max_length: int, tokenized: bool = False, quoted: bool | None = None
) -> list[Pair]:
    """The first two tab-separated columns of each line, as words."""
    pairs = []
    for number, line in read_lines(path):
        try:
            pairs.append(_parse_pair(line, max_length, tokenized, quoted))
        except (InputError, csv.Error) as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
    if not pairs:
        raise InputError(f"{path} has no sentence pairs.")
    return pairs


def _parse_pair(line: str, max_length: int, tokenized: bool, quoted: bool | None) -> Pair:
    excerpt = repr(line[:60])
    if quoted is None and _SPREADSHEET_QUOTES.search(line):
        raise InputError(
            f"the quotes in {excerpt} may be a spreadsheet's. Pass --quoted to remove them, or "
            "--noquoted to keep them"
        )
    columns = next(csv.reader([line], "excel-tab")) if quoted else line.split("\t", 2)
    if len(columns) < 2:
        raise InputError(f"no tab between source and target in {excerpt}")
    source, target = (tokenize(column, tokenized) for column in columns[:2])
    if not source or not target:
        raise InputError(f"the {'target' if source else 'source'} is empty in {excerpt}")
    if (length := max(len(source), len(target))) > max_length:
        raise InputError(f"a sentence of {length} tokens is over --max_length={max_length}")
    return source, target


def hold_out(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """Training and validation parts. Every 50th item validates, up to about 3,000 of them."""
    if len(items) < 2:
        raise InputError("--train has one line, too few to hold some out. Add more, or --valid.")
    stride = max(50, len(items) // 3000)
    return [item for i, item in enumerate(items) if i % stride], items[::stride]
