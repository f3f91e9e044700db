"""Which events train, and which are held out for validation and for the test."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from common.batches import Ids
from common.program import InputError
from common.vocabulary import PAD
from recommending.catalogue import Catalogue

TRAIN, VALID, TEST = range(3)
_IF_EVENTS = " If each line is an event, see --user_column, --item_column and --time_column."


def by_last(events: pd.DataFrame) -> Ids:
    """Each event's part. A user's last is for the test, and the one before for validation."""
    by_user = events.groupby("user", sort=False)
    parts = np.maximum(TEST - by_user.cumcount(ascending=False).to_numpy(), TRAIN)
    return np.where(by_user["item"].transform("size") < 3, TRAIN, parts)


def by_time(events: pd.DataFrame, share: float) -> Ids:
    """The last `share` of all events is for the test, and as many before for validation."""
    if "time" not in events:
        raise InputError("--split=time needs an events file with a time column.")
    times = events["time"]
    starts = [times.iloc[min(int(len(times) * (1 - n * share)), len(times) - 1)] for n in (2, 1)]
    if not times.iloc[0] < starts[0] < starts[1]:
        raise InputError(
            f"--split=time needs three periods, but too many events share the time {starts[0]}. "
            "Pass --split=last."
        )
    return np.sum([(times >= start).to_numpy(bool) for start in starts], 0)


class Cases(NamedTuple):
    """Histories and the item that came next. The model cannot know those of the `unknown` ones."""

    histories: list[Ids]
    labels: list[int]
    unknown: int = 0

    @property
    def total(self) -> int:
        return len(self.labels) + self.unknown

    def sample(self, size: int) -> "Cases":
        """At most `size` of the known cases, the same in every run."""
        chosen = np.random.default_rng(0).permutation(len(self.labels))[:size]
        return Cases([self.histories[i] for i in chosen], [self.labels[i] for i in chosen])


@dataclasses.dataclass(frozen=True)
class Splits:
    """A file's events as ids."""

    train: list[Ids]
    valid: Cases
    test: Cases

    @classmethod
    def of(cls, events: pd.DataFrame, parts: Ids, catalogue: Catalogue) -> "Splits":
        users = pd.factorize(events["user"])[0]
        order = np.argsort(users, kind="stable")
        starts = np.flatnonzero(np.diff(users[order])) + 1
        ids, by_user = (
            np.split(x[order], starts) for x in (catalogue.ids_of(events["item"]), parts)
        )
        train = [row[part == TRAIN] for row, part in zip(ids, by_user, strict=True)]
        splits = cls(
            [row for row in train if len(row) > 1],
            *(_cases(ids, by_user, x) for x in (VALID, TEST)),
        )
        sizes = len(splits.train), len(splits.valid.labels), len(splits.test.labels)
        if not all(sizes):
            advice = "" if "time" in events else _IF_EVENTS
            raise InputError(
                "The split leaves too little: {:,} users with two training events, and {:,} "
                "validation and {:,} test cases of known items. Pass more events, or see "
                "--split.".format(*sizes)
                + advice
            )
        return splits

    @property
    def repeat_share(self) -> float:
        """Of the training events, how many have an item that their user has had before."""
        return 1 - sum(len(set(row.tolist())) for row in self.train) / sum(map(len, self.train))


def _cases(rows: list[Ids], parts: list[Ids], wanted: int) -> Cases:
    """One for each user: the first event of the part that has a history, with all that history."""
    histories, labels, unknown = [], [], 0
    for row, part in zip(rows, parts, strict=True):
        for place in np.flatnonzero(part[1:] == wanted)[:1] + 1:
            history = row[:place][row[:place] != PAD]
            if row[place] == PAD or not len(history):
                unknown += 1
            else:
                histories.append(history)
                labels.append(int(row[place]))
    return Cases(histories, labels, unknown)
