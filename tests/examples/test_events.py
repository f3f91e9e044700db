"""Events and sequences as people save them, and what is held out of them."""

import gzip
import json
import os

import numpy as np
import pandas as pd
import pytest

from common.program import InputError
from recommending import events as event_tables
from recommending import sequences, splitting
from recommending.catalogue import Catalogue, read_attributes
from recommending.splitting import Splits
from recommending.tables import Layout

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


def read(folder, text, columns=(), name="events.csv", **options):
    events = event_tables.read(write(folder, text, name), Layout(*columns, **options))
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
    "RecBole": (lines("{}\t{}\t{}", "user_id:token\titem_id:token\ttimestamp:float\n"), ()),
    "a title that names columns": (lines("{},{},{}", "By user and item\nuser,item,ts\n"), ()),
    "pm": (lines("{},{},1/{}/2024 12:05 am", "user,item,date\n"), ()),
    "quotes inside a cell": (lines('{},{},{},12" or "a"', "user,item,time,title\n"), ()),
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
    events = event_tables.read(str(tmp_path / "events.parquet"), Layout())
    assert events[["user", "item"]].to_numpy().tolist() == [
        ["2", str(2**53)],
        ["1", "7"],
        ["1", "3"],
    ]


AMBIGUOUS = "user,item,date\nu,a,01/02/2024\nu,b,02/01/2024\n"


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (AMBIGUOUS, (), "line 2: '01/02/2024' has two readings"),
        ("user,item,time\nu,a,1\n\nu,,2\n", (), "line 4: no item"),
        ("user,item,time\nu,a,1\nu,b,soon\n", (), "line 3: cannot read 'soon' as a time"),
        ("user,item,time\nu,a,1.7E+09\n", (), "line 2: '1.7E.09' is rounded"),
        ("user,item,time\nu,a,1\nu,a,b,2\n", (), "Expected 3 fields in line 3, saw 4"),
        ("user,item,rating\nu,a,1\n", (), "--time_column must name.* pass --time_column=''"),
        ("user,item,time\nu,a,1\n", (None, "film"), "--item_column must name.* Received: 'film'"),
        ("user,item,time\n", (), "no events below its header"),
        ('user,item,time\nu,"12 inch,1\nu,7 inch",2\n', (), "line 2: a quote .* --noquoted"),
        ('user,item,time\nu,"Heroes" live,1\n', (), "line 2: a quote .* --noquoted"),
        (
            "sessionId;userId;itemId;ts\n1;NA;a;1\n",
            (),
            r"--user_column .* \['sessionId', 'userId'\]",
        ),
        ("user,item,time\n" + "NA,a,1\n" * 30, (), "line 2: 'NA' is the user of many"),
        ("user,item,time\nu,9.78032E+12,1\n", (), "line 2: '9.78032E.12' is rounded"),
        ("user,item,time\nu,318,1\nu,318.0,2\n", (), "line 3: '318.0' also comes without"),
        ("user,item,date\nu,a,25012023\nu,b,3022023\n", (), "two readings.* --time_format"),
        ("user,item,date\nu,a,01022023\nu,b,25012023\nu,c,0\n", (), "two readings"),
        ("1,a,\n1,b,2\n", ("1", "2", "3"), "line 1: no time"),
        ("user,item,time\n1,a,1\n", ("",), "--user_column must name"),
        ("a,b,1\n", ("1", "1", "3"), "different numbers"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(text, columns, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, columns)


def test_a_format_settles_ambiguous_dates(tmp_path):
    assert read(tmp_path, AMBIGUOUS, time_format="%d/%m/%Y") == [["u", "b"], ["u", "a"]]


def test_dates_in_digits_and_hours_after_noon_are_in_order(tmp_path):
    def items(*times, **options):
        rows = [("u", i, time) for i, time in enumerate(times)]
        found = read(tmp_path, lines("{},{},{}", "user,item,date\n", rows), **options)
        return "".join(item for _, item in found)

    assert items(3022023, 25012023, 1012023, time_format="%d%m%Y") == "210"
    assert items(230125, 230201, 221130, time_format="numbers") == "201"
    assert items(20230203, 20230125, 20121201) == "210"
    for day in ("1/25/2023", "2023-01-25", "25 Jan 2023"):
        assert (
            items(*(f"{day} {x}" for x in ("1:05 pm", "12:30 pm", "9:00 am", "12:10 AM"))) == "3210"
        )


def test_a_flag_settles_stray_quotes(tmp_path):
    text = 'user,item,time\nu,"12 inch,1\nu,7 inch",2\n'
    assert read(tmp_path, text, quoted=False) == [["u", '"12 inch'], ["u", '7 inch"']]
    assert read(tmp_path, text, quoted=True) == [["u", "12 inch,1\nu,7 inch"]]


def test_a_broken_parquet_file_is_named(tmp_path):
    pd.DataFrame({"user": ["u"] * 99, "item": "a", "time": 1}).to_parquet(path := tmp_path / "a.pq")
    whole = path.read_bytes()
    for broken in (b"", whole[:-9], whole[:4] + b"\xff" * 99 + whole[103:]):
        path.write_bytes(broken)
        with pytest.raises(InputError, match=r"Cannot read .* as Parquet"):
            event_tables.read(str(path), Layout())


def read_sequences(folder, text, **options):
    path = write(folder, text)
    assert event_tables.read(path, Layout()) is None
    events = sequences.read(path, Layout(**options))
    return [list(items) for _, items in events.groupby("user", sort=False)["item"]]


@pytest.mark.parametrize("above", ["My playlists 2\n\nfirst,second,third\n", "item1,item2,item3\n"])
def test_a_title_or_a_header_is_not_a_sequence(above, tmp_path):
    text = lines("{},{},{}", above, SEQUENCES)
    with pytest.raises(InputError, match=r"line 1: .* may be a title .* --skip_lines=1"):
        read_sequences(tmp_path, text)
    assert read_sequences(tmp_path, text, skip_lines=above.count("\n")) == SEQUENCES


def test_flags_overrule_the_look_of_a_file(tmp_path):
    numbered = lines("{} {} {} {}", rows=[(i, *row) for i, row in enumerate(SEQUENCES, 1)])
    assert read_sequences(tmp_path, numbered) == SEQUENCES
    assert read_sequences(tmp_path, numbered, user_first=False)[0] == ["1", *SEQUENCES[0]]
    titled = lines("{} {} {}", "rare songs\n", SEQUENCES)
    assert read_sequences(tmp_path, titled, skip_lines=0) == [["rare", "songs"], *SEQUENCES]


@pytest.mark.parametrize(
    "pattern",
    ["[{}, {}, {}],", "['{}', '{}', '{}']", '"{}","{}","{}"', '"[{},{},{}]"', "{}; {};{};"],
)
def test_lists_and_quotes_are_no_part_of_an_item(pattern, tmp_path):
    assert read_sequences(tmp_path, lines(pattern, "sep=,\n", SEQUENCES)) == SEQUENCES


def test_a_pipe_is_read_whole():
    reading, writing = os.pipe()
    os.write(writing, b"a b c\nb c\n")
    os.close(writing)
    assert event_tables.read(path := f"/dev/fd/{reading}", Layout()) is None
    assert "".join(sequences.read(path, Layout())["item"]) == "abcbc"
    os.close(reading)


def test_items_with_blanks_need_quotes_or_a_flag(tmp_path):
    songs = [["Blue Monday", "Hey Jude"]]
    assert read_sequences(tmp_path, '"Blue Monday", "Hey Jude"\n') == songs
    assert read_sequences(tmp_path, "Blue Monday, Hey Jude\n", separators=",") == songs
    assert read_sequences(tmp_path, '"1 2 3"\n', separators=', "') == [["1", "2", "3"]]
    for text in ("Blue Monday,Hey Jude\n", '"1 2 3"\n', 'Blue Monday,"Hey, Jude"\n'):
        with pytest.raises(InputError, match=r"line 1: .* --separators"):
            read_sequences(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("who,what,stars\n" + "".join(f"{i // 4},{i},{i % 5}\n" for i in range(40)), "table of"),
        ("".join(f"{i % 7} {i}\n" for i in range(40)), "table of events"),
        ("".join(f"u{i} {'a b c d'[: i % 4 * 2 + 1]}\n" for i in range(40)), "is 'u0' a user"),
        ("".join(f"{i % 7},{i % 11},{i % 5}\n" for i in range(40)), "table of events"),
        ("1,a,964980001\n1,b,964980002,x\n2,a,964980003\n", "table of events"),
        ("(1, 2, 3)\n", "--separators"),
        ('{"user": 1, "items": [1, 2]}\n', "--separators"),
    ],
    ids=["unusual names", "two columns", "users", "unsorted", "ragged", "tuples", "JSON lines"],
)
def test_what_may_not_be_items_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_sequences(tmp_path, text)


@pytest.mark.parametrize(
    "pattern", ["{},{},96498{:04}", "{}::{}::5::96498{:04}", "{};{};2024-01-{:02} 10:00"]
)
def test_events_without_a_header_are_not_taken_for_sequences(pattern, tmp_path):
    with pytest.raises(
        InputError, match=r"line 1: this may be a table of events.* --user_column=1"
    ):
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
    found = split(events, splitting.by_last(events))
    assert found == (["b", "a", "c"], ["cba", "bc", "ab"], (["cba>a"], 1), (["cbaa>c", "bc>b"], 0))
    other = events_of(u="cbacc", v="bccy", w="ab")
    assert split(other, splitting.by_last(other))[:2] == found[:2]


def test_a_split_by_time_keeps_equal_times_together():
    events = events_of(u="abcabc", v="bacbcz", w="cb")
    found = split(events, splitting.by_time(events, 0.2))
    assert found[1:] == (["abc", "bac", "cb"], (["abc>a", "bac>b"], 0), (["abca>b", "bacb>c"], 0))
    with pytest.raises(InputError, match="needs three periods"):
        splitting.by_time(events, 0.01)


def test_a_split_that_leaves_no_case_is_refused():
    events = events_of(u="ab", v="ba")
    with pytest.raises(InputError, match="leaves too little"):
        split(events, splitting.by_last(events))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"007": ["x", "y"], "b": ["y", "alone"], "new": ["x", "y"]})),
        ("a.csv", 'Movie genres\nmovieId,title,genres\n007,"Dr. No, 1962",x|y\nb,B,y\nnew,N,y|x\n'),
    ],
)
def test_attributes_that_items_share_are_numbered(name, text, tmp_path):
    attributes = read_attributes(write(tmp_path, text, name), Layout())
    catalogue = Catalogue.of(pd.Series(["b", "bare", "007", "b"]), attributes)
    assert catalogue.names == ["b", "007", "bare", "new"]
    expected = [[0, 0], [1, 0], [1, 2], [0, 0], [1, 2]]
    np.testing.assert_array_equal(catalogue.number_attributes(attributes), expected)
