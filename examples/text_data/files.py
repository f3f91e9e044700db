"""Text files as words, with errors that name the faulty line."""

import contextlib
import gzip
import pathlib
import re
import sys
import tempfile
import unicodedata
import zlib
from collections.abc import Iterator
from typing import TextIO, TypeVar

from text_data.errors import InputError

Words = list[str]
Item = TypeVar("Item")

# `\w` lacks the combining marks, which many scripts write their vowels with.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
_TOKEN = re.compile(rf"[\w{_MARKS}]+|\S")
_MAX_LINE_CHARACTERS = 1_000_000


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank."""
    return ((number, line) for number, line in read_all_lines(path) if line.strip())


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def read_all_lines(given: str, newline: str | None = None) -> Iterator[tuple[int, str]]:
    """The numbered lines of a UTF-8 file, or for - of standard input. A `.gz` file is unpacked.

    `newline` is that of `open`.
    """
    path = name_of(given)
    with reading(given, newline) as file:
        lines = iter(lambda: file.readline(_MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            line = line.rstrip("\r\n")
            if len(line) > _MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: over {_MAX_LINE_CHARACTERS:,} characters long."
                )
            if "\0" in line:
                raise InputError(f"{path}, line {number}: a NUL byte. Save the file as UTF-8.")
            yield number, line


@contextlib.contextmanager
def reading(given: str, newline: str | None = None) -> Iterator[TextIO]:
    """The open file. A fault in reading it becomes an `InputError`."""
    path = name_of(given)
    try:
        with _open(given, newline) as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8; if it is gzipped, end "
            "its name in .gz."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def _open(path: str, newline: str | None) -> TextIO:
    if path == "-":
        return open(sys.stdin.fileno(), encoding="utf-8-sig", newline=newline, closefd=False)
    if path.lower().endswith(".gz"):
        return gzip.open(path, "rt", encoding="utf-8-sig", newline=newline)
    return open(path, encoding="utf-8-sig", newline=newline)


def check_writable(directory: str | pathlib.Path, flag: str) -> None:
    """Makes the folder that `flag` names, to fail now rather than after the training."""
    try:
        (folder := pathlib.Path(directory).expanduser()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {flag}: {error}") from None


def tokenize(text: str, tokenized: bool = False) -> Words:
    """Words and single punctuation marks; or, if `tokenized`, whatever stands between blanks."""
    text = unicodedata.normalize("NFC", text)
    return text.split() if tokenized else _TOKEN.findall(text)


def hold_out(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """Training and validation parts. Every 50th item validates, up to about 3,000 of them."""
    if len(items) < 2:
        raise InputError("--train has one line, too few to hold some out. Add more, or --valid.")
    stride = max(50, len(items) // 3000)
    return [item for i, item in enumerate(items) if i % stride], items[::stride]
