"""Events and sequences as people save them, and what is held out of them."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from recommending import event_tables, sequence_lines, splitting
from recommending.catalogue import Catalogue, read_attributes
from recommending.event_tables import Columns
from recommending.splitting import Splits
from text_data.errors import InputError

# Out of time order, with a tie, and with ids that pandas would take for a number and for nothing.
ROWS = [("u1", "007", 15), ("NA", "7", 3), ("u1", "NA", 2), ("u1", "b", 15), ("NA", "null", 14)]
ORDERED = [["u1", "NA"], ["NA", "7"], ["NA", "null"], ["u1", "007"], ["u1", "b"]]
SEQUENCES = [[str(i % 4), str(i % 3 + 4), "007"] for i in range(12)]


def lines(pattern, header="", rows=ROWS):
    return header + "".join(pattern.format(*row) + "\n" for row in rows)


def write(folder, text, name="events.csv"):
    data = text.encode()
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return str(folder / name)


def read(folder, text, columns=(), name="events.csv", time_format=None):
    events = event_tables.read(write(folder, text, name), Columns(*columns), time_format)
    return events[["user", "item"]].to_numpy().tolist()


FILES = {
    "MovieLens": (lines("{},{},4.5,96498{:04}", "userId,movieId,rating,timestamp\n"), ()),
    "named": (lines("{2};{1};{0}", "when;What;who\n"), ("who", "what", "WHEN")),
    "numbered": (lines("{}::{}::5::{}"), ("1", "2", "4")),
    "numbered below a header": (lines("{}\t{}\t{}", "a\tb\tc\n"), ("1", "2", "3")),
    "from a spreadsheet": (
        lines(
            '"{}"; "{}" ;{};\r\n;;;\r',
            "\ufeffsep=;\r\nSales, 2024\r\n\r\nUSER ID;Item_ID;Time;\r\n",
        ),
        (),
    ),
    "joined": (lines("{},{},{}\nuser,item,time", "user,item,time\n"), ()),
    "ISO dates": (lines("{},{},2024-01-{:02}T10:00:00+01:00", "user,item,date\n"), ()),
    "day first": (lines("{},{},{:02}.01.2024 09:30", "user,item,date\n"), ()),
    "month first": (lines("{},{},1/{}/2024", "user,item,date\n"), ()),
    "a date beside a whole time": (lines("{},{},{},1/1/2024", "user,item,time,date\n"), ()),
    "month names": (lines("{},{},{} Jan 2024", "user,item,date\n"), ()),
}


@pytest.mark.parametrize(("text", "columns"), FILES.values(), ids=FILES)
def test_each_layout_gives_the_same_events(text, columns, tmp_path):
    assert read(tmp_path, text, columns) == ORDERED


@pytest.mark.parametrize("clock", [("9:05", "14:18"), ("11:05 AM", "2:18 PM"), (90500, 141800)])
def test_a_time_of_day_counts_within_its_date(clock, tmp_path):
    rows = [
        ("c", "2024-01-02", clock[1]),
        ("b", "2024-01-02", clock[0]),
        ("a", "2024-01-01", clock[1]),
    ]
    found = read(tmp_path, lines("u,{},{},{}", "user,item,Date,Time\n", rows))
    assert [item for _, item in found] == ["a", "b", "c"]


def test_equal_times_cannot_be_split_by_time():
    with pytest.raises(InputError, match="too many events share the time 7"):
        splitting.by_time(pd.DataFrame({"time": [7] * 20}), 0.1)


def test_gzip_and_the_files_own_order(tmp_path):
    found = read(tmp_path, lines("{},{}", "user,item\n"), (None, None, ""), "events.csv.gz")
    assert found == [list(row[:2]) for row in ROWS]


@pytest.mark.parametrize(
    "times",
    [[5, 1, 5], pd.to_datetime([5, 1, 5]), ["10", "9", "10"]],
    ids=["numbers", "dates", "text"],
)
def test_parquet_ids_become_text(times, tmp_path):
    table = pd.DataFrame({"user": [1, 2, 1], "item": [7.0, 2.0**53, 3.0], "time": times})
    table.to_parquet(tmp_path / "events.parquet")
    events = event_tables.read(str(tmp_path / "events.parquet"), Columns())
    assert events[["user", "item"]].to_numpy().tolist() == [
        ["2", str(2**53)],
        ["1", "7"],
        ["1", "3"],
    ]


AMBIGUOUS = "user,item,date\nu,a,01/02/2024\nu,b,02/01/2024\n"


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (AMBIGUOUS, (), "line 2: '01/02/2024' may start with the day or the month"),
        ("user,item,time\nu,a,1\n\nu,,2\n", (), "line 4: no item"),
        ("user,item,time\nu,a,1\nu,b,soon\n", (), "line 3: cannot read 'soon' as a time"),
        ("user,item,time\nu,a,1.7E+09\n", (), "line 2: the time 1.7E.09 is rounded"),
        ("user,item,time\nu,a,1\nu,a,b,2\n", (), "Expected 3 fields in line 3, saw 4"),
        ("user,item,rating\nu,a,1\n", (), "--time_column must name.* pass --time_column=''"),
        ("user,item,time\nu,a,1\n", (None, "film"), "--item_column must name.* Received: 'film'"),
        ("user,item,time\n", (), "no events below its header"),
        ("a,b,1\n", ("1", "1", "3"), "different numbers"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(text, columns, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, columns)


def test_a_format_settles_ambiguous_dates(tmp_path):
    assert read(tmp_path, AMBIGUOUS, time_format="%d/%m/%Y") == [["u", "b"], ["u", "a"]]


def read_sequences(folder, text, **options):
    path = write(folder, text)
    assert event_tables.read(path, Columns()) is None
    events = sequence_lines.read(path, **options)
    return [list(items) for _, items in events.groupby("user", sort=False)["item"]]


@pytest.mark.parametrize(
    "above", ["", "sep=,\n", "My playlists 2\n\nfirst,second,third\n", "item1,item2,item3\n"]
)
def test_a_title_or_a_header_is_not_a_sequence(above, tmp_path, capsys):
    assert read_sequences(tmp_path, lines("{},{},{}", above, SEQUENCES)) == SEQUENCES
    assert ("line 1: skipped" in capsys.readouterr().err) == (above[:1] in ("M", "i"))


def test_flags_overrule_the_look_of_a_file(tmp_path):
    numbered = lines("{} {} {} {}", rows=[(i, *row) for i, row in enumerate(SEQUENCES, 1)])
    assert read_sequences(tmp_path, numbered) == SEQUENCES
    assert read_sequences(tmp_path, numbered, user_first=False)[0] == ["1", *SEQUENCES[0]]
    titled = lines("{} {} {}", "rare songs\n", SEQUENCES)
    assert read_sequences(tmp_path, titled, skip_lines=0) == [["rare", "songs"], *SEQUENCES]


@pytest.mark.parametrize(
    "pattern", ["{},{},96498{:04}", "{}::{}::5::96498{:04}", "{};{};2024-01-{:02} 10:00"]
)
def test_events_without_a_header_are_not_taken_for_sequences(pattern, tmp_path):
    with pytest.raises(InputError, match=r"line 1: this looks like an event.* --user_column=1"):
        read_sequences(tmp_path, lines(pattern))


def events_of(**items):
    """An item's place in its user's list is its time."""
    rows = [(user, x, time) for user, row in items.items() for time, x in enumerate(row)]
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sort_values("time", kind="stable")


def split(events, parts):
    catalogue = Catalogue.of(events["item"][parts == splitting.TRAIN])
    splits = Splits.of(events, parts, catalogue)

    def text(ids):
        return "".join(catalogue.names_of(ids))

    cases = [
        ([f"{text(x)}>{text([y])}" for x, y in zip(*part[:2], strict=True)], part.unknown)
        for part in (splits.valid, splits.test)
    ]
    return catalogue.names, [*map(text, splits.train)], *cases


def test_the_last_items_are_held_out_and_shape_nothing():
    events = events_of(u="cbaac", v="bczb", w="ab")
    found = split(events, splitting.by_last_items(events))
    assert found == (["b", "a", "c"], ["cba", "bc", "ab"], (["cba>a"], 1), (["cbaa>c", "bc>b"], 0))
    other = events_of(u="cbacc", v="bccy", w="ab")
    assert split(other, splitting.by_last_items(other))[:2] == found[:2]


def test_a_split_by_time_keeps_equal_times_together():
    events = events_of(u="abcabc", v="bacbcz", w="cb")
    found = split(events, splitting.by_time(events, 0.2))
    assert found[1:] == (["abc", "bac", "cb"], (["abc>a", "bac>b"], 0), (["abca>b", "bacb>c"], 0))
    with pytest.raises(InputError, match="needs three periods"):
        splitting.by_time(events, 0.01)


def test_a_split_that_leaves_no_case_is_refused():
    events = events_of(u="ab", v="ba")
    with pytest.raises(InputError, match="leaves too little"):
        split(events, splitting.by_last_items(events))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"007": ["x", "y"], "b": ["y", "alone"], "new": ["x", "y"]})),
        ("a.csv", 'movieId,title,genres\n007,"Dr. No, 1962",x|y\nb,B,y\nnew,N,y|x\n'),
    ],
)
def test_attributes_that_items_share_are_numbered(name, text, tmp_path):
    attributes = read_attributes(write(tmp_path, text, name), None)
    catalogue = Catalogue.of(pd.Series(["b", "bare", "007", "b"]), attributes)
    assert catalogue.names == ["b", "007", "bare", "new"]
    expected = [[0, 0], [1, 0], [1, 2], [0, 0], [1, 2]]
    np.testing.assert_array_equal(catalogue.number_attributes(attributes), expected)
