"""Text files as lines and words, with errors that name the faulty line."""

import gzip
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from typing import TextIO

from common.program import InputError

Words = list[str]

# `\w` lacks the combining marks, which many scripts write their vowels with.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
_TOKEN = re.compile(rf"[\w{_MARKS}]+|\S")
_LONGEST_LINE = 1_000_000


def open_text(path: str, newline: str | None = None) -> TextIO:
    """A UTF-8 file, which may be gzipped; or for -, standard input."""
    if path.lower().endswith(".gz"):
        return gzip.open(path, "rt", encoding="utf-8-sig", newline=newline)
    file = sys.stdin.fileno() if path == "-" else path
    return open(file, encoding="utf-8-sig", newline=newline, closefd=path != "-")


def all_lines(path: str, newline: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number. `newline` is that of `open`."""
    try:
        with open_text(path, newline) as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 2), ""), 1):
                if len(line := line.rstrip("\r\n")) > _LONGEST_LINE:
                    raise InputError(f"{path}, line {number}: over {_LONGEST_LINE:,} characters.")
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: a NUL byte. Save the file as UTF-8.")
                yield number, line
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. If it is gzipped, end its name in .gz.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank."""
    return ((number, line) for number, line in all_lines(path) if line.strip())


def tokenize(text: str, tokenized: bool = False) -> Words:
    """Words and single punctuation marks; or, if `tokenized`, whatever stands between blanks."""
    text = unicodedata.normalize("NFC", text)
    return text.split() if tokenized else _TOKEN.findall(text)


def held_out(lines: int) -> range:
    """The lines that validate when there is no file for that: every 50th, up to about 3,000."""
    if lines < 2:
        raise InputError("--train has one line, too few to hold some out. Add more, or --valid.")
    return range(0, lines, max(50, lines // 3000))
