"""Files with one sequence a line, whose items stand between blanks, commas or semicolons."""

import collections
import csv
import itertools
import re

import numpy as np
import pandas as pd

from recommending.tables import note
from text_data import files
from text_data.errors import InputError
from text_data.files import Words

_MOST_TITLE_LINES = 4
_LEAST_TELLING_LINES = 5  # Fewer say nothing about what the file's lines are usually like.
_TIME = re.compile(r"\d{9,}(\.\d+)?|\d{1,4}([-/.])\d\d?\2\d{1,4}(T.*)?")

Lines = list[tuple[int, Words]]


def read(path: str, user_first: bool | None = None, skip_lines: int | None = None) -> pd.DataFrame:
    """The columns `user` and `item`. None leaves a choice to the look of the file."""
    lines = [
        (number, items)
        for number, line in files.read_lines(path)
        if number > (skip_lines or 0) and (items := split_line(line, f"{path}, line {number}"))
    ]
    if skip_lines is None:
        lines = _without_title(path, lines)
    if not lines:
        raise InputError(f"{path} has no items.")
    rows = [items for _, items in lines]
    if user_first is None:
        _refuse_events(path, lines)
        user_first = _counts_lines(rows)
        if user_first:
            note(f"{path}: the first field counts the lines, so it is the user. See --user_first.")
    users = [row[0] if user_first else str(number) for number, row in lines]
    rows = [row[user_first:] for row in rows]
    names = np.repeat(np.array(users, object), np.array([len(row) for row in rows], int))
    return pd.DataFrame({"user": names, "item": [*itertools.chain(*rows)]}, dtype="string")


def split_line(line: str, place: str) -> Words:
    """A line's items, which may be quoted."""
    if re.fullmatch(r'"?sep=."?[,;\t]*', line, re.IGNORECASE):  # A spreadsheet's hint.
        return []
    spaced = " ".join(files.tokenize(re.sub("[,;]", " ", line), tokenized=True))
    try:
        items = next(csv.reader([spaced], delimiter=" ", strict=True), [])
    except csv.Error as error:
        raise InputError(f"{place}: {error}.") from None
    return [word for item in items for word in item.split()]


def _without_title(path: str, lines: Lines) -> Lines:
    """A title or a header has words that the other lines do not, and often of another look."""
    rest = [items for _, items in lines[_MOST_TITLE_LINES:]]
    if len(rest) < _LEAST_TELLING_LINES:
        return lines
    counts = collections.Counter(item for items in rest for item in set(items))
    looks = {_look_of(item) for item in counts}
    lines_share_items = np.mean([any(counts[x] > 1 for x in items) for items in rest]) > 0.98

    def is_title(items: Words) -> bool:
        new = [item for item in items if item not in counts]
        if len(new) == len(items) and lines_share_items:
            return True
        return len(looks) <= 3 and sum(_look_of(item) not in looks for item in new) * 2 >= len(
            items
        )

    titles = list(itertools.takewhile(lambda line: is_title(line[1]), lines[:_MOST_TITLE_LINES]))
    for number, items in titles:
        start = " ".join(items)[:60]
        note(f"{path}, line {number}: skipped {start!r} as a title or header. See --skip_lines.")
    return lines[len(titles) :]


def _look_of(item: str) -> str:
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", item))


def _counts_lines(rows: list[Words]) -> bool:
    firsts = [row[0] for row in rows]
    counts = ([str(first + i) for i in range(len(rows))] for first in (0, 1))
    return len(rows) >= _LEAST_TELLING_LINES and firsts in counts


def _refuse_events(path: str, lines: Lines) -> None:
    """Rows of one length, with a time in one place and not in all, are events without a header."""
    rows = [
        " ".join(items).replace("::", " ").replace("|", " ").split() for _, items in lines[:1000]
    ]
    if len({len(row) for row in rows}) > 1 or len(rows[0]) < 3:
        return
    timed = [all(map(_TIME.fullmatch, column)) for column in zip(*rows, strict=True)]
    if any(timed) and not all(timed):
        raise InputError(
            f"{path}, line {lines[0][0]}: this looks like an event with a time, and not like a "
            "sequence. Name or number the columns, as in --user_column=1 --item_column=2 "
            "--time_column=3. If it is a sequence, pass --user_first or --nouser_first."
        )
