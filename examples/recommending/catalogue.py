"""The items' names, ids, counts and attributes."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping

import keras
import numpy as np
import pandas as pd

from common import text
from common.batches import Ids
from common.program import InputError
from common.text import Words
from recommending import events, tables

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
        rows = ({numbers[x] for x in attributes.get(y, []) if x in numbers} for y in self.names)
        kept = [[], *(sorted(row)[:_MOST_ATTRIBUTES] for row in rows)]
        return keras.utils.pad_sequences(kept, padding="post")


def read_attributes(path: str, layout: tables.Layout) -> dict[str, Words]:
    """From a JSON object of lists, or from a table whose cells may hold several between `|`."""
    if path.lower().removesuffix(".gz").endswith(".json"):
        try:
            with text.open_text(path) as file:
                found = json.load(file)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path} is not JSON: {error}.") from None
        if not isinstance(found, dict) or not all(isinstance(x, list) for x in found.values()):
            raise InputError(f'{path} must give each item a list, as in {{"17": ["red", "new"]}}.')
        return {
            x: [*map(str, y)] for x, y in zip(tables.as_text([*found]), found.values(), strict=True)
        }

    def places(names: Words) -> list[int]:
        return events.matches(names, "item", layout.item_column) or events.matches(
            names, "item", None
        )

    table = tables.read(
        path,
        lambda cells: any(cells[1:]) and bool(places(cells)),
        tables.Layout(quoted=layout.quoted),
    )
    if table is None or len(named := places([*table])) != 1:
        raise InputError(f"{path} must have a header with one column of items. See --item_column.")
    table, found = tables.without_headers(table), collections.defaultdict[str, Words](list)
    items = tables.as_ids(path, table.iloc[:, named[0]])
    for column in set(range(table.shape[1])) - set(named):
        cells = tables.as_text(table.iloc[:, column].explode())
        for item, cell in zip(items[cells.index], cells, strict=True):
            found[item] += [f"{column}:{x.strip()}" for x in cell.split("|") if x.strip()]
    return {item: values for item, values in found.items() if item}
