"""CSV and Parquet files as tables of text, whose index says where each row stands in the file."""

import csv
import itertools
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from text_data import files
from text_data.errors import InputError

_SEPARATORS = ("\t", "::", ",", ";", "|", " ")
_LINES_ABOVE_HEADER = 20


class Header(NamedTuple):
    """The first line of a table."""

    line: int
    separator: str
    fields: list[str]


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def plain(name: str) -> str:
    """A column's name without its case, blanks and underscores."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def first_lines(path: str) -> list[tuple[int, str]]:
    return list(itertools.islice(files.read_lines(path), _LINES_ABOVE_HEADER))


def find_header(path: str, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first line near the top that some separator cuts into fields that fit."""
    for (number, line), separator in itertools.product(first_lines(path), _SEPARATORS):
        if separator in line and len(line) <= csv.field_size_limit():
            if len(separator) > 1:
                fields = line.split(separator)
            else:
                fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if fits(fields := [field.strip() for field in fields]):
                return Header(number, separator, fields)
    return None


def read_csv(path: str, header: Header) -> pd.DataFrame:
    """The rows from the header's own line on, without the empty ones. Columns are numbered."""
    try:
        table = pd.read_csv(
            path,
            sep=header.separator,
            header=None,
            skiprows=header.line - 1,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            encoding="utf-8-sig",
            engine="python" if len(header.separator) > 1 else "c",
        )
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a table: {str(error).strip()}") from None
    table = table.apply(as_text).set_axis(table.index + header.line).rename_axis("line")
    return table[(table != "").any(axis=1)]


def read_parquet(path: str) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path, dtype_backend="numpy_nullable")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    table = table.reset_index(drop=not any(table.index.names))
    return table.set_axis(table.index + 1).rename_axis("row").rename(columns=str)


def as_text(values: pd.Series) -> pd.Series:
    """Each value as `files.tokenize` would have it, and "" for none. 7.0 is the id 7."""
    text = values.astype("string").fillna("")
    if pd.api.types.is_float_dtype(values):
        text = text.str.removesuffix(".0")
    return text.str.strip().str.normalize("NFC")


def place_of(path: str, values: pd.Series, faulty: pd.Series) -> tuple[str, object]:
    """Where the first faulty value is, in words, and that value."""
    label = faulty.idxmax()
    return f"{path}, {values.index.name} {label}", values[label]


def note(message: str) -> None:
    """Says how a file was understood, apart from the program's results."""
    print(message, file=sys.stderr)
