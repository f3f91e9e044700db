import gzip

import pytest

from text_data import batching, files, pairs
from text_data.bitext import Bitext
from text_data.errors import InputError
from text_data.splitting import Subwords, WholeWords
from text_data.vocabulary import BOUNDARY, PAD, UNKNOWN, Vocabulary

CLEAN = "Hi there.\tGrüß dich!\nGo\tGeh\n"
PAIRS = [(["Hi", "there", "."], ["Grüß", "dich", "!"]), (["Go"], ["Geh"])]


def read(tmp_path, content, name="pairs.tsv", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    data = Bitext(pairs.read_pairs(str(path), **options), [], WholeWords(), max_length=5)
    source, target = data.languages.source, data.languages.target
    return [(source.tokens(one[1:]), target.tokens(other[1:])) for one, other in data.train]


def read_parallel(tmp_path, sources, targets):
    (tmp_path / "targets").write_bytes(targets.encode())
    return read(tmp_path, sources, "sources", target_path=str(tmp_path / "targets"))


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


@pytest.mark.parametrize(
    ("sources", "targets"),
    [
        ("Hi there.\nGo\n", "Grüß dich!\nGeh"),
        ("\ufeffHi\tthere.\r\n\r\nGo\r\n", "Grüß\u2028dich!\n \nGeh\n\n\n"),
        ("Hi\rthere.\nGo\n", "Grüß dich!\nGeh"),
    ],
)
def test_parallel_files_give_the_same_pairs(tmp_path, sources, targets):
    assert read_parallel(tmp_path, sources, targets) == PAIRS


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ("a\nb\n", "sources has 3 and .*targets has 2"),
        ("a\n\nb\nc\n", "sources has 3 and .*targets has 4"),
        ("a\n\nb\n", "targets, line 2: the target is empty beside 'two'"),
        ("a\nb\n1 2 3 4 5 6", "targets, line 3: a sentence of 6 tokens"),
    ],
)
def test_parallel_files_that_do_not_match(tmp_path, targets, message):
    with pytest.raises(InputError, match=message):
        read_parallel(tmp_path, "one\ntwo\nthree\n", targets)


def test_subwords_and_words_come_back_as_text(tmp_path):
    texts = ["Wie geht's, Tom?", "Das ist ein <pad> (oder </s>).", "Grüß dich!"]
    subwords = Subwords.learn(texts, 60)
    vocabulary = Vocabulary([subwords.split(texts[0])], subwords.pieces)
    assert (
        len(vocabulary) == 60 + 3
        and list(vocabulary.counts[3:]) == sorted(vocabulary.counts[3:])[::-1]
    )
    loaded = Vocabulary.from_words(vocabulary.words)
    for text in texts:
        assert subwords.join(loaded.tokens(vocabulary.encode(subwords.split(text))[1:])) == text
    assert WholeWords().join(WholeWords().split(texts[0])) == texts[0]

    with pytest.raises(InputError, match="Cannot learn --vocab_size=8"):
        Subwords.learn(texts, 8)
    for content in (b"", b"not a model"):
        (tmp_path / "bad.model").write_bytes(content)
        with pytest.raises(InputError, match=r"as a SentencePiece \.model"):
            Subwords.read(str(tmp_path / "bad.model"))


@pytest.mark.parametrize(
    ("make", "size", "count"), [(batching.batches, 3, 68), (batching.batches_by_tokens, 5, 174)]
)
def test_an_epoch_has_each_example_once(make, size, count):
    examples = [([i + 1] * (i % 7 + 1),) for i in range(203)]
    epoch, again, other = (
        [x.tolist() for (x,) in make(examples, size, seed)] for seed in (1, 1, 2)
    )
    rows = [[i for i in row if i != PAD] for ids in epoch for row in ids]
    assert sorted(rows) == [ids for (ids,) in examples]
    assert epoch == again != other and len(epoch) == len(other) >= count


@pytest.mark.parametrize("line", ['"Say ""hi"""\tSag', '"Say ""hi"""\t"Sag"'])
def test_a_spreadsheets_quotes_need_a_decision(tmp_path, line):
    with pytest.raises(InputError, match=r"line 1.*--quoted"):
        read(tmp_path, line)
    assert read(tmp_path, line, quoted=True) == [(["Say", '"', "hi", '"'], ["Sag"])]


def test_a_tab_in_a_quoted_column_is_not_taken_for_its_end(tmp_path):
    with pytest.raises(InputError, match=r"line 1.*--quoted"):
        read(tmp_path, '"Go\ton"\tWeiter')
    assert read(tmp_path, '"Go\ton"\tWeiter', quoted=True) == [(["Go", "on"], ["Weiter"])]


def test_combining_marks_stay_in_their_word():
    assert files.tokenize("नमस्ते दुनिया!") == ["नमस्ते", "दुनिया", "!"]
