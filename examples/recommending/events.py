"""Files with a row for each event, and columns for its user, its item and its time."""

import re

import pandas as pd

from common.program import InputError
from common.text import Words
from recommending import tables, times
from recommending.tables import Layout

_USUAL_NAMES = {
    "user": "(user|customer|visitor|session)(id)?",
    "item": "(item|movie|product|track|song|article)(id)?|asin|sku",
    "time": "timestamp|time|datetime|eventtime|ts",
    "date": "date",
}
_NOBODY = ["NA", "N/A", "NaN", "nan", "NULL", "null", "None", r"\N"]


def read(path: str, layout: Layout) -> pd.DataFrame | None:
    """The events in time order, with equal times in the file's. None for a file of sequences."""
    given = {"user": layout.user_column, "item": layout.item_column, "time": layout.time_column}
    given = {role: name for role, name in given.items() if (role, name) != ("time", "")}
    named = [name for name in given.values() if name]
    numbers = [int(x) - 1 for x in named] if all(map(str.isdecimal, named)) else []
    if numbers and (
        len(set(numbers) - {-1}) < max(len(numbers), 2) or None in [*given.values()][:2]
    ):
        raise InputError("Give --user_column, --item_column and --time_column different numbers.")

    def starts(cells: Words) -> bool:
        if numbers:  # A header has a word where the time should be, and a title has no item.
            own = [cells[i] for i in numbers if i < len(cells)]
            is_header = re.fullmatch(r"\D+", "".join(own[2:])) or not any(own[1:])
            return len(own) == len(numbers) and not is_header
        found = {i for role in _USUAL_NAMES for i in matches(cells, role, given.get(role))[:1]}
        return len(found) >= 2 or any(name in cells for name in named)

    if (table := tables.read(path, starts, layout)) is None:
        if named:
            raise InputError(f"{path} has no line with the columns {', '.join(named)}.")
        return None
    if numbers and max(numbers) < table.shape[1]:
        places = dict(zip(given, numbers, strict=False))
    else:
        table, places = tables.without_headers(table), _find_columns(path, [*table], given)
    if table.empty:
        raise InputError(f"{path} has no events below its header.")

    events = pd.DataFrame({role: table.iloc[:, place] for role, place in places.items()})
    if "date" in events and not times.are_times_of_day(events["time"]):
        del events["date"]
    events[["user", "item"]] = events[["user", "item"]].apply(lambda x: tables.as_ids(path, x))
    for role, values in events.items():
        tables.refuse(path, values, values.isna() | values.isin([""]), f"no {role}.")
    if (nobody := events["user"].isin(_NOBODY)).sum() > max(len(events) // 10, 5):
        advice = "is the user of many events. Remove them, or pass another --user_column."
        tables.refuse(path, events["user"], nobody, "{!r} " + advice)
    if "date" in events:
        events["time"] = times.join(path, events.pop("date"), events["time"], layout.time_format)
    elif "time" in events:
        events["time"] = times.read(path, events["time"], layout.time_format)
    return events.sort_values(["time"] * ("time" in events), kind="stable").reset_index(drop=True)


def matches(names: Words, role: str, given: str | None) -> list[int]:
    """The places of the name that is `given`, or else of the usual ones."""

    def plain(name: str) -> str:
        """Without its case, its blanks and underscores, and the type that RecBole adds."""
        return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold()) or name

    pattern = _USUAL_NAMES[role] if given is None else re.escape(plain(given))
    exact = [i for i, name in enumerate(names) if name == given]
    return exact or [i for i, name in enumerate(names) if re.fullmatch(pattern, plain(name))]


def _find_columns(path: str, names: Words, given: dict[str, str | None]) -> dict[str, int]:
    places, dates = dict[str, int](), matches(names, "date", None)
    for role, name in given.items():
        found = matches(names, role, name) or (dates if role == "time" and not name else [])
        if len(found) != 1 or found[0] in places.values():
            advice = " If the rows are in time order, pass --time_column=''." * (role == "time")
            raise InputError(
                f"--{role}_column must name its own column of {path}, among "
                f"{[names[i] for i in found] if found[1:] else names}. Received: "
                f"{'nothing' if name is None else repr(name)}.{advice}"
            )
        places[role] = found[0]
    has_date = "time" in places and dates and dates[0] not in places.values()
    return places | {"date": dates[0]} if has_date else places  # The time may be that of the day.
