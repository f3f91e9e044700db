import gzip

import numpy as np
import pytest
import sacrebleu

from common import text
from common.program import InputError
from common.vocabulary import BOUNDARY, UNKNOWN, Vocabulary
from translating import corpus
from translating.pairs import Pairs, Sentence
from translating.splitting import Subwords, WholeWords
from translating.translator import tokenizer_for

CLEAN = "Hi there.\tGrüß dich!\nGo\tGeh\n"
PAIRS = [(["Hi", "there", "."], ["Grüß", "dich", "!"]), (["Go"], ["Geh"])]


def read(tmp_path, content, name="pairs.tsv", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    data = corpus.encode(Pairs(str(path), **options), WholeWords(), 5, holds_out=False)
    source, target = data.vocabularies
    return [(source.decode(one[1:]), target.decode(other[1:])) for one, other in data]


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
        CLEAN.replace("i t", "i\rt"),
        CLEAN.replace("\t", " \t "),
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
        ("a\t1 2 3 4 5 6\n", "a.tsv", "line 1: 6 tokens are over --max_length=5"),
        pytest.param("a" * 2_000_000, "a.tsv", "line 1: over 1,000,000 characters", id="long"),
        (CLEAN.replace("\n", "\r"), "a.tsv", "ends its lines in carriage returns"),
        ("17\tHi\t4\tHallo\n", "a.tsv", "line 1: .* --columns=2,4"),
        ("1.06\tHi\tHallo\n", "a.tsv", "'1.06' may be an id"),
        ("eng\tdeu\tHi\tHallo\n" * 5, "a.tsv", "'eng' may be an id or a label"),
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
    vocabulary = Vocabulary.of([["b", "<pad>", "a"], ["a", "</s>", "a", "<pad>"]])
    ids = vocabulary.encode(["a", "<pad>", "</s>", "new"])
    assert ids == [BOUNDARY, 3, 4, 6, UNKNOWN, BOUNDARY]
    assert vocabulary.decode(ids[1:]) == ["a", "<pad>", "</s>", "<unk>"]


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
        ("a\nb\n", "sources, line 3: the parallel file has ended"),
        ("a\nb\nc\n\nd\n", "targets, line 5: the parallel file has ended"),
        ("a\n\nb\n", "targets, line 2: the target is empty beside 'two'"),
        ("a\nb\n1 2 3 4 5 6", "targets, line 3: 6 tokens"),
    ],
)
def test_parallel_files_that_do_not_match(tmp_path, targets, message):
    with pytest.raises(InputError, match=message):
        read_parallel(tmp_path, "one\ntwo\nthree\n", targets)


def test_columns_choose_the_sentences(tmp_path):
    numbered = "1\tHi there.\t77\tGrüß dich!\n2\tGo\t78\tGeh\n"
    assert read(tmp_path, numbered, columns=[2, 4]) == PAIRS
    assert read(tmp_path, "17\tsiebzehn\n") == [(["17"], ["siebzehn"])]


def test_subwords_lose_nothing():
    learnt = [
        "5 m² und ½ l …",
        "\uff08京都\uff09の寺",
        "a <pad> (or </s>, <unk>, <0x41>).",
        "u\u0308 ü",
    ]
    subwords = Subwords.learn(learnt, 100)
    vocabulary = Vocabulary(Vocabulary.of([subwords.split(learnt[0])], subwords.pieces).words)
    signs = [
        *" \t\ra1²京😀\u2581\uf8ff\u3000\u00a0\u200d\u0301\ufffd\ufeff\u2047\u2585\x01ก",
        "<unk>",
    ]
    rng = np.random.default_rng(0)
    unseen = ["".join(rng.choice(signs, rng.integers(1, 9))) for _ in range(2000)]
    for line in learnt + unseen:
        assert subwords.join(vocabulary.decode(vocabulary.encode(subwords.split(line))[1:])) == line


def test_a_long_line_teaches_subwords():
    assert len(Subwords.learn(["a b", "京都" * 40_000], 20).split("京都京都")) <= 2


def test_whole_words_come_back_as_text_and_bad_subwords_are_named():
    assert WholeWords().join(WholeWords().split("Wie geht's, Tom?")) == "Wie geht's, Tom?"
    with pytest.raises(InputError, match="Cannot learn --vocab_size=8"):
        Subwords.learn(["abcdefghijklmnop"], 8)
    for content in (b"", b"not a model"):
        with pytest.raises(InputError, match=r"must be a \.model file"):
            Subwords(content)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("京都の寺はとても古いです。", "ja-mecab"),
        ("京都的寺庙非常古老。", "zh"),
        ("วัดในเกียวโตเก่าแก่มาก", "char"),
        ("The temple Kinkakuji (金閣寺) in Kyoto is very old.", "13a"),
    ],
)
def test_a_perfect_translation_scores_100_in_any_script(line, name):
    bleu = sacrebleu.BLEU(tokenize=tokenizer_for([line]))
    assert bleu.corpus_score([line], [[line]]).score == pytest.approx(100)
    assert f"tok:{name}" in str(bleu.get_signature())


@pytest.mark.parametrize(
    ("pairs", "long", "slack"), [(9, 14, 10), (9, 99, 95), (2000, 14, 10), (2000, 99, 50)]
)
def test_the_length_limit_follows_the_corpus_but_not_a_rare_far_outlier(pairs, long, slack):
    texts = [("a", "b")] * pairs + [("a", "b " * long)]
    data = corpus.encode([[Sentence(x, "", 1) for x in y] for y in texts], WholeWords(), 99, False)
    assert data.slack() == slack


def test_a_corpus_is_compact_and_is_encoded_again_only_if_it_changes(tmp_path, monkeypatch):
    def encode(splitter):
        data = corpus.encode_once(tmp_path, Pairs(str(path)), splitter, 99, holds_out=True)
        return data, [splitter.join(data.vocabularies[1].decode(y[1:])) for _, y in data]

    lines = [f"Zahl {i}, ja" for i in range(60)]
    (path := tmp_path / "pairs.tsv").write_text("".join(f"n\t{x}\n" for x in lines))
    subwords = Subwords.learn(lines, 30)
    data, targets = encode(subwords)
    assert targets == lines[1:50] + lines[51:] and data.ids[1].itemsize == 2
    assert data.held_out[1][1] == Sentence(lines[50], str(path), 51)
    with monkeypatch.context() as patch:
        patch.delattr(corpus, "encode")
        again, same = encode(subwords)
    assert (same, again.held_out, again.digest()) == (targets, data.held_out, data.digest())
    np.testing.assert_array_equal(again.vocabularies[1].counts, data.vocabularies[1].counts)
    path.write_text(path.read_text().replace("59", "95"))
    assert encode(subwords)[1][-1] == "Zahl 95, ja"
    assert "," in encode(WholeWords())[0].vocabularies[1].words
    assert "," not in encode(WholeWords(tokenized=True))[0].vocabularies[1].words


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
    assert text.tokenize("नमस्ते दुनिया!") == ["नमस्ते", "दुनिया", "!"]
