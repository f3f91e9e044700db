import gzip

import numpy as np
import pytest

from text_data import batching, files
from text_data.errors import InputError
from text_data.vocabulary import BOUNDARY, PAD, UNKNOWN, Vocabulary

CLEAN = "Hi there.\tGrüß dich!\nGo\tGeh\n"
PAIRS = [(["Hi", "there", "."], ["Grüß", "dich", "!"]), (["Go"], ["Geh"])]


def read(tmp_path, content, name="pairs.tsv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return files.read_pairs(str(path), max_length=5)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \t\n\n"),
        CLEAN.replace("\n", "\tCC-BY 2.0\tmore\n"),
        CLEAN.replace("ü", "u\u0308"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == PAIRS
    assert read(tmp_path, gzip.compress(content.encode()), "pairs.tsv.gz") == PAIRS


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN + "\nno tab\n", "a.tsv", "line 4: no tab .* 'no tab'"),
        ("a\t \n", "a.tsv", "line 1: the target is empty"),
        ("a\t1 2 3 4 5 6\n", "a.tsv", "line 1: a sentence of 6 tokens is over --max_length=5"),
        pytest.param("a" * 2_000_000, "a.tsv", "line 1: over 1,000,000 characters", id="long"),
        ("\n\n", "a.tsv", "no sentence pairs"),
        (CLEAN.encode("latin-1"), "a.tsv", "not UTF-8"),
        ("a\tb".encode("utf-16-le"), "a.tsv", "Save the file as UTF-8"),
        pytest.param(gzip.compress(CLEAN.encode()), "a.tsv", "end its name in .gz", id="gzipped"),
        pytest.param(gzip.compress(CLEAN.encode())[:-9], "a.gz", "Cannot read", id="truncated"),
    ],
)
def test_faults_are_named(tmp_path, content, name, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


def test_a_vocabulary_is_sorted_by_frequency_and_text_stays_text():
    vocabulary = Vocabulary([["b", "<pad>", "a"], ["a", "</s>", "a", "<pad>"]])
    ids = vocabulary.encode(["a", "<pad>", "</s>", "new"])
    assert ids == [BOUNDARY, 3, 4, 6, UNKNOWN, BOUNDARY]
    assert vocabulary.decode(ids[1:]) == "a <pad> </s> <unk>"


def test_an_epoch_has_each_example_once_and_can_be_resumed():
    examples = [([i + 1] * (i % 7 + 1),) for i in range(203)]
    epoch = [ids for (ids,) in batching.batches(examples, 3, seed=1)]
    rows = [row[row != PAD].tolist() for ids in epoch for row in ids]
    assert sorted(rows) == [ids for (ids,) in examples]
    assert len(epoch) == 68
    np.testing.assert_array_equal(next(batching.batches(examples, 3, seed=1, skip=9))[0], epoch[9])


@pytest.mark.parametrize("line", ['"Say ""hi"""\tSag', '"Say ""hi"""\t"Sag"'])
def test_a_spreadsheets_quotes_need_a_decision(tmp_path, line):
    with pytest.raises(InputError, match=r"line 1.*--quoted"):
        read(tmp_path, line)
    pairs = files.read_pairs(str(tmp_path / "pairs.tsv"), 5, quoted=True)
    assert pairs == [(["Say", '"', "hi", '"'], ["Sag"])]


def test_combining_marks_stay_in_their_word():
    assert files.tokenize("नमस्ते दुनिया!") == ["नमस्ते", "दुनिया", "!"]
