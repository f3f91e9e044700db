"""The items' names, ids, counts and attributes."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from recommending import event_tables, tables
from text_data import files
from text_data.batching import Ids
from text_data.errors import InputError
from text_data.files import Words

_MOST_ATTRIBUTES = 32  # Of one item. It keeps those that the most items have.


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """Item `names[i]` has the id `i + 1`. The id 0 is padding, and stands for any other name."""

    names: Words

    def __len__(self) -> int:
        return len(self.names) + 1

    @classmethod
    def of(cls, training_items: pd.Series, further: Iterable[str] = ()) -> "Catalogue":
        """The most frequent first, and last the `further` items that have no training event."""
        counts = training_items.value_counts(sort=False).sort_index()
        known = counts.sort_values(ascending=False, kind="stable").index.tolist()
        return cls([*known, *sorted(set(further).difference(known))])

    @functools.cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.names, dtype="string")

    def ids_of(self, names: pd.Series | Words) -> Ids:
        return (self._index.get_indexer(pd.Index(names, dtype="string")) + 1).astype(np.int32)

    def names_of(self, ids: Iterable[int]) -> Words:
        """Without the -1 that fills a short list."""
        return [self.names[i - 1] for i in ids if i > 0]

    def number_attributes(self, attributes: Mapping[str, Words]) -> Ids:
        """`[V, A]` ids from 1, filled up with 0. One that a single item has would teach nothing."""
        counts = collections.Counter(x for values in attributes.values() for x in set(values))
        shared = sorted((x for x in counts if counts[x] > 1), key=lambda x: (-counts[x], x))
        numbers = {attribute: number for number, attribute in enumerate(shared, 1)}
        rows = [
            sorted({numbers[x] for x in attributes.get(name, []) if x in numbers})[
                :_MOST_ATTRIBUTES
            ]
            for name in self.names
        ]
        table = np.zeros([len(self), max(map(len, rows))], np.int32)
        for item, row in enumerate(rows, 1):
            table[item, : len(row)] = row
        return table


def read_attributes(path: str, item_column: str | None) -> dict[str, Words]:
    """From a JSON object of lists, or from a table whose cells may hold several between `|`."""
    if path.lower().removesuffix(".gz").endswith(".json"):
        return _read_json(path)
    table = tables.read_parquet(path) if tables.is_parquet(path) else _read_csv(path, item_column)
    if (place := _item_place(list(table.columns), item_column)) is None:
        raise InputError(f"{path} has no column of items among {list(table.columns)}.")
    items, found = tables.as_text(table.iloc[:, place]), collections.defaultdict[str, Words](list)
    for column in set(range(table.shape[1])) - {place}:
        cells = tables.as_text(table.iloc[:, column].explode())
        for item, cell in zip(items[cells.index], cells, strict=True):
            found[item] += [f"{column}:{x.strip()}" for x in cell.split("|") if x.strip()]
    return {item: values for item, values in found.items() if item}


def _item_place(names: list[str], given: str | None) -> int | None:
    places = (event_tables.find_column(names, "item", name) for name in (given, None))
    return next((place for place in places if place is not None), None)


def _read_csv(path: str, item_column: str | None) -> pd.DataFrame:
    header = tables.find_header(
        path, lambda fields: any(fields[1:]) and _item_place(fields, item_column) is not None
    )
    if header is None:
        raise InputError(
            f"{path} must have a header with a column of items, as --item_column names."
        )
    table = tables.read_csv(path, header)
    return table.iloc[1:].set_axis(table.iloc[0].tolist(), axis=1)


def _read_json(path: str) -> dict[str, Words]:
    try:
        with files.reading(path) as file:
            found = json.load(file)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    if not isinstance(found, dict) or not all(isinstance(x, list) for x in found.values()):
        raise InputError(f'{path} must give each item a list, as in {{"17": ["red", "small"]}}.')
    items = tables.as_text(pd.Series(list(found), dtype="string"))
    return {item: [*map(str, values)] for item, values in zip(items, found.values(), strict=True)}
