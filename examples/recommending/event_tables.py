"""Files with a row for each event, and columns for its user, its item and its time."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from recommending import tables, times
from text_data.errors import InputError

_THINGS = ("item", "movie", "product", "track", "song", "article")
USUAL_NAMES = {
    "user": [x + end for x in ("user", "customer", "visitor", "session") for end in ("id", "")],
    "item": [*(x + end for x in _THINGS for end in ("id", "")), "asin", "sku"],
    "time": ["timestamp", "time", "datetime", "date", "eventtime", "ts"],
}


class Columns(NamedTuple):
    """Names or numbers from 1. None stands for a usual name, and an empty `time` for no column."""

    user: str | None = None
    item: str | None = None
    time: str | None = None


def read(path: str, columns: Columns, time_format: str | None = None) -> pd.DataFrame | None:
    """The events in time order, with equal times in the file's. None for a file of sequences."""
    if tables.is_parquet(path):
        table = tables.read_parquet(path)
        places = _find_columns(path, list(table.columns), columns)
    elif (found := _read_csv(path, columns)) is not None:
        table, places = found
    else:
        return None
    if table.empty:
        raise InputError(f"{path} has no events below its header.")
    events = pd.DataFrame({role: table.iloc[:, place] for role, place in places.items()})
    if "date" in events and not times.are_times_of_day(events["time"]):
        del events["date"]
    for role in events:
        if role in ("user", "item"):
            events[role] = tables.as_text(events[role])
        if (missing := events[role].isna() | events[role].isin([""])).any():
            raise InputError(f"{tables.place_of(path, events[role], missing)[0]}: no {role}.")
    if "date" in events:
        events["time"] = times.join(path, events.pop("date"), events["time"], time_format)
    elif "time" in events:
        events["time"] = times.read_times(path, events["time"], time_format)
    if "time" in events:
        events = events.sort_values("time", kind="stable")
    return events.reset_index(drop=True)


def find_column(names: Sequence[str], role: str, given: str | None) -> int | None:
    """The place of the column that is `given`, or else of the one with the most usual name."""
    if given in names:
        return names.index(given)
    plain = [tables.plain(name) for name in names]
    wanted = USUAL_NAMES[role] if given is None else [tables.plain(given)]
    return next((plain.index(name) for name in wanted if name in plain), None)


def _read_csv(path: str, columns: Columns) -> tuple[pd.DataFrame, dict[str, int]] | None:
    given = {role: name for role, name in columns._asdict().items() if name}
    if given and all(name.isdecimal() for name in given.values()):
        return _read_by_number(path, {role: int(name) - 1 for role, name in given.items()})

    def fits(fields: list[str]) -> bool:
        places = [find_column(fields, *pair) for pair in columns._asdict().items()]
        return len(set(places) - {None}) >= 2 or any(name in fields for name in given.values())

    header = tables.find_header(path, fits) if path != "-" else None
    if header is None:
        if given:
            raise InputError(f"{path} has no header with {' or '.join(map(repr, given.values()))}.")
        return None
    places = _find_columns(path, header.fields, columns)
    table = tables.read_csv(path, header)
    # Files that were joined repeat the header.
    return table[(table != table.iloc[0]).any(axis=1)], places


def _read_by_number(path: str, places: dict[str, int]) -> tuple[pd.DataFrame, dict[str, int]]:
    numbers = list(places.values())
    if not {"user", "item"} <= set(places) or min(numbers) < 0 or len(set(numbers)) < len(numbers):
        raise InputError(
            "Give --user_column, --item_column and --time_column different numbers from 1."
        )

    def fits(fields: list[str]) -> bool:
        """A header has no digit where the time should be."""
        if len(fields) <= max(numbers):
            return False
        return "time" not in places or any(map(str.isdigit, fields[places["time"]]))

    if (first := tables.find_header(path, fits)) is None:
        raise InputError(f"{path} has no row with {max(numbers) + 1} columns and a time.")
    return tables.read_csv(path, first), places


def _find_columns(path: str, names: list[str], columns: Columns) -> dict[str, int]:
    places: dict[str, int] = {}
    for role, given in columns._asdict().items():
        if role == "time" and given == "":
            continue
        place = find_column(names, role, given)
        if place is None or place in places.values():
            advice = " If the rows are in time order, pass --time_column=''." * (role == "time")
            raise InputError(
                f"--{role}_column must name its own column of {path}, among {names}. Received: "
                f"{'nothing' if given is None else repr(given)}.{advice}"
            )
        places[role] = place
    date = find_column(names, "date", "date")
    if "time" in places and date is not None and date not in places.values():
        places["date"] = date  # The time may be only that of the day.
    return places
