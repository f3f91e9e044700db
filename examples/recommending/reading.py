"""Who had which item, in order, from either kind of file. `playlist.py` reads through this too."""

import pandas as pd
from absl import flags

from common.text import Words
from recommending import events, sequences
from recommending.tables import Layout

flags.DEFINE_string("user_column", None, "Its name. Without a header, number all three from 1.")
flags.DEFINE_string("item_column", None, "Likewise. Usual names need no flag.")
flags.DEFINE_string("time_column", None, "Likewise. If empty, the file's order counts.")
flags.DEFINE_string("time_format", None, "Such as %d/%m/%Y, or `numbers`.")
flags.DEFINE_bool("quoted", None, "Whether quotes enclose cells, where that is in doubt.")
flags.DEFINE_string("separators", None, "What stands between cells, or between items.")
flags.DEFINE_bool("user_first", None, "Whether a sequence's line starts with its user.")
flags.DEFINE_integer("skip_lines", None, "The lines above the header or the first sequence.", 0)


def layout() -> Layout:
    return Layout(*(flags.FLAGS[name].value for name in Layout._fields))


def read_events(path: str) -> pd.DataFrame:
    """The columns `user` and `item`, as text and in time order, and `time` if the file has it."""
    found = events.read(path, layout()) if layout().user_first is None else None
    return sequences.read(path, layout()) if found is None else found


def by_user(path: str) -> dict[str, Words]:
    return read_events(path).groupby("user", sort=False)["item"].agg(list).to_dict()
