"""CSV and Parquet files as tables of text, whose index says where each row stands in the file."""

import csv
import itertools
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from common import text
from common.program import InputError
from common.text import Words

_SEPARATORS = ("\t", "::", ",", ";", "|", " ")
_LINES_ABOVE_HEADER = 20


class Layout(NamedTuple):
    """The flags that say how to read a file. With None, only one reading may fit."""

    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    time_format: str | None = None
    quoted: bool | None = None
    separators: str | None = None
    user_first: bool | None = None
    skip_lines: int | None = None


def read(path: str, starts: Callable[[Words], bool], layout: Layout) -> pd.DataFrame | None:
    """The rows from the first line that `starts`, which also names the columns; else None."""
    if path.lower().endswith((".parquet", ".pq")):
        try:
            table = pd.read_parquet(path, dtype_backend="numpy_nullable")
        except Exception as error:  # A broken file raises errors of many kinds.
            raise InputError(f"Cannot read {path} as Parquet: {error}") from None
        table = table.reset_index(drop=not any(table.index.names))
        return table.set_axis(table.index + 1).rename_axis("row").rename(columns=str)
    if not os.path.isfile(path):  # A pipe can be read only once.
        return None
    lines = (x for x in text.read_lines(path) if x[0] > (layout.skip_lines or 0))
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    for (number, line), (_, below) in itertools.pairwise([*top, *top[-1:]]):
        for separator in [layout.separators] if layout.separators else _SEPARATORS:
            cells = line.split(None if separator == " " else separator)
            is_prose = separator == " " and len(below.split()) != len(cells)
            if len(cells) > 1 and not is_prose and starts([cell.strip(' "') for cell in cells]):
                return _read_csv(path, number, separator, layout.quoted)
    return None


def _read_csv(path: str, first: int, separator: str, quoted: bool | None) -> pd.DataFrame:
    # A quote that opens a cell and does not close it would swallow the lines up to the next.
    cut = re.escape(separator)
    cell = rf' *(?:"(?:[^"]|"")*" *|(?![" ])(?:(?!{cut}).)*)'
    whole = re.compile(rf"(?:(?=({cell}(?:{cut}|$)))\1)*")  # The lookahead stops backtracking.
    for number, line in text.read_lines(path):
        if quoted is None and number >= first and '"' in line and not whole.fullmatch(line):
            raise InputError(
                f"{path}, line {number}: a quote opens a cell and does not close it. Pass "
                "--noquoted if quotes are text, or --quoted if a cell spans several lines."
            )
    options = {
        "sep": cut if separator[1:] else separator,
        "header": None,
        "skiprows": first - 1,
        "dtype": str,
    }
    options |= {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    options["quoting"] = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    try:
        with text.open_text(path) as file:
            table = pd.read_csv(file, engine="python" if separator[1:] else "c", **options)
    except ValueError as error:
        raise InputError(f"Cannot read {path} as a table: {str(error).strip()}") from None
    table = table.apply(as_text).set_axis(table.index + first).rename_axis("line")
    return table[(table != "").any(axis=1)].set_axis(table.iloc[0].tolist(), axis=1)


def without_headers(table: pd.DataFrame) -> pd.DataFrame:
    """Files that were joined repeat theirs."""
    is_text = table.index.name == "line"
    return table[(table != table.columns.tolist()).any(axis=1)] if is_text else table


def as_text(values: pd.Series | Words) -> pd.Series:
    """Each value as `tokenize` would have it, and "" for none. The number 7.0 is the id 7."""
    found = pd.Series(values).astype("string").fillna("").str.strip().str.normalize("NFC")
    return found.str.removesuffix(".0") if pd.api.types.is_float_dtype(values) else found


def as_ids(path: str, values: pd.Series) -> pd.Series:
    """Text, unless a spreadsheet has taken the ids for numbers and rewritten them."""
    distinct = (ids := as_text(values)).drop_duplicates()
    refuse_rounded(path, distinct)
    twice = distinct.str.fullmatch(r"\d+\.0") & distinct.str[:-2].isin(distinct)
    refuse(path, distinct, twice, "{!r} also comes without its '.0'. Write each id in one way.")
    return ids


def refuse_rounded(path: str, values: pd.Series) -> None:
    rounded = values.str.fullmatch(r"\d([.,]\d{1,5})?E\+\d+|\d(\.\d+)?e\+\d\d")
    refuse(path, values, rounded, "{!r} is rounded. Save that column as text, with all its digits.")


def refuse(path: str, values: pd.Series, faulty: pd.Series, message: str) -> None:
    """Names the place of the first faulty value, which also fills the message's braces."""
    if faulty.any():
        place, value = next(values[faulty].items())
        raise InputError(f"{path}, {values.index.name} {place}: {message.format(value)}")
