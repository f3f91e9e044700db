"""Who had which item, in order, from either kind of file. `playlist.py` reads through this too."""

import collections

import pandas as pd
from absl import flags

from recommending import event_tables, sequence_lines
from recommending.event_tables import Columns
from text_data.files import Words

USER = flags.DEFINE_string(
    "user_column",
    None,
    "Its name in any letter case. Without a header, number all three columns from 1.",
)
ITEM = flags.DEFINE_string("item_column", None, "Likewise. Usual names need no flag.")
TIME = flags.DEFINE_string("time_column", None, "Likewise. If empty, the file's order counts.")
TIME_FORMAT = flags.DEFINE_string(
    "time_format",
    None,
    "Such as %d/%m/%Y. Numbers, ISO dates and dates with only one reading need none.",
)
USER_FIRST = flags.DEFINE_bool(
    "user_first", None, "A sequence's line starts with its user. By default, if that counts lines."
)
SKIP_LINES = flags.DEFINE_integer(
    "skip_lines", None, "The lines above the first sequence. By default, a title or a header.", 0
)


def read_events(path: str) -> pd.DataFrame:
    """The columns `user` and `item`, as text and in time order, and `time` if the file has it."""
    columns = Columns(USER.value, ITEM.value, TIME.value)
    events = event_tables.read(path, columns, TIME_FORMAT.value)
    if events is None:
        return sequence_lines.read(path, USER_FIRST.value, SKIP_LINES.value)
    return events


def items_by_user(path: str) -> dict[str, Words]:
    """Each user's items, in time order."""
    events, found = read_events(path), collections.defaultdict[str, Words](list)
    for user, item in zip(events["user"].tolist(), events["item"].tolist(), strict=True):
        found[user].append(item)
    return dict(found)
