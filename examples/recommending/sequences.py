"""Files with one sequence a line, whose items stand between blanks, commas or semicolons."""

import collections
import itertools
import re

import numpy as np
import pandas as pd

from common import program, text
from common.program import InputError
from common.text import Words
from recommending import tables
from recommending.tables import Layout

_TELLING_LINES = 5  # Fewer say nothing about what a file's lines are like.
_TIME = r"\d{9,}(\.\d+)?|\d{1,4}([-/.])\d\d?\2\d{1,4}(T.*)?"
_HINT = r'(?i)"?sep=."?[,;\t]*'  # For a spreadsheet.


def read(path: str, layout: Layout) -> pd.DataFrame:
    """The columns `user` and `item`."""
    lines = (x for x in text.read_lines(path) if x[0] > (layout.skip_lines or 0))
    found = {
        n: _split(x, layout, f"{path}, line {n}") for n, x in lines if not re.fullmatch(_HINT, x)
    }
    numbers, rows = [n for n in found if found[n]], [row for row in found.values() if row]
    if not rows:
        raise InputError(f"{path} has no items.")
    place, firsts = f"{path}, line {numbers[0]}", [row[0] for row in rows]
    if layout.user_first is None and _is_table(rows[:1000]):
        raise InputError(
            f"{place}: this may be a table of events. Name or number its columns, as in "
            "--user_column=1 --item_column=2 --time_column=3. If each line is a sequence, pass "
            "--user_first or --nouser_first."
        )
    counts = collections.Counter(itertools.chain(*rows))
    if layout.skip_lines is None and _starts_with_title(rows, counts):
        raise InputError(
            f"{place}: {' '.join(rows[0])[:60]!r} may be a title or a header. Say how many lines "
            "are above the first sequence, as in --skip_lines=1 or --skip_lines=0."
        )
    user_first = bool(layout.user_first)
    if layout.user_first is None and len(rows) >= _TELLING_LINES:
        if user_first := firsts in ([*map(str, range(i, i + len(rows)))] for i in (0, 1)):
            program.note(f"{path}: the first field counts the lines, so it is the user.")
        elif (
            len(rows) > 20
            and 2 * len(counts) < counts.total() + len(rows)
            and _are_new(firsts, counts)
        ):
            raise InputError(
                f"{place}: is {firsts[0]!r} a user? Pass --user_first or --nouser_first."
            )
    sizes = [len(row) - user_first for row in rows]
    index = pd.Index(np.repeat(numbers, sizes), name="line")
    items = pd.Series([item for row in rows for item in row[user_first:]], index, "string")
    users = np.repeat(np.array(firsts if user_first else numbers, object), sizes)
    events = pd.DataFrame({"user": users, "item": tables.as_ids(path, items).array})
    return events.astype("string")


def _split(line: str, layout: Layout, place: str) -> Words:
    """Brackets around a list are no part of its items, and nor are their quotes."""
    cut, quotes = re.escape(layout.separators or "") or r"\s,;", '"' * (layout.quoted is not False)
    quotes *= '"' not in cut
    if listed := re.fullmatch(r'([^[]*?[\s,;])?"?\[(.*)\]"?[\s,;]*', line):
        line, quotes = "".join(listed.groups("")), "\"'"
    quoted = "".join(rf"{x}(?:[^{x}]|{x}{x})*{x}(?= *(?:[{cut}]|$))|" for x in quotes)
    cell = rf"(?=\S)(?:{quoted}[^{cut}]+)"
    cells = [x.strip() for x in re.findall(cell, line)]
    rest = re.sub(cell, lambda x: "0" if x[0][0] in quotes else x[0], line)
    is_mixed = re.search(r"[,;\t]", rest) and re.search(r"[^\W\d] +\w|\w +[^\W\d]", rest)
    is_open = any(
        (x[0] in "[({") != (x[-1] in "])}") and len({*x} & {*"[({})]"}) == 1 for x in cells
    )
    if layout.separators is None and (is_mixed or is_open or (len(cells) == 1 and " " in cells[0])):
        raise InputError(
            f"{place}: it is unclear where the items of {line[:60]!r} end. Name the characters "
            "between them, as in --separators=',' or --separators=', \"'."
        )
    bare = (
        x[1:-1].replace(x[0] * 2, x[0]) if x[0] in quotes and x[0] == x[-1] else x for x in cells
    )
    return [item for item in bare if item]


def _look_of(item: str) -> str:
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", item))


def _are_new(items: Words, counts: collections.Counter[str]) -> bool:
    return all(counts[item] == 1 for item in items)


def _is_table(rows: list[Words]) -> bool:
    """Nearly all rows have one length, and are either short or have a time in some places only."""
    rows = [" ".join(row).replace("::", " ").replace("|", " ").split() for row in rows]
    ((width, count),) = collections.Counter(map(len, rows)).most_common(1)
    columns = zip(*[row for row in rows if len(row) == width][-_TELLING_LINES:], strict=True)
    timed = [all(re.fullmatch(_TIME, cell) for cell in column) for column in columns]
    is_short = count > 20 and 1 < width <= 8 and count > 0.9 * len(rows)
    return is_short or (any(timed) and not all(timed) and 2 * count > len(rows))


def _starts_with_title(rows: list[Words], counts: collections.Counter[str]) -> bool:
    """It has words that the other lines lack, where those share theirs or have another look."""
    if len(rest := rows[_TELLING_LINES:][:1000]) < _TELLING_LINES:
        return False
    looks = {_look_of(item) for row in rest for item in row}
    is_odd = len(looks) <= 3 and 2 * sum(_look_of(x) not in looks for x in rows[0]) >= len(rows[0])
    return is_odd or (
        _are_new(rows[0], counts) and 50 * sum(_are_new(x, counts) for x in rest) < len(rest)
    )
