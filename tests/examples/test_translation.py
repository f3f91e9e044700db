"""The translation example with its Transformer: from raw text to a served model."""

import base64
import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import sentencepiece
import tensorflow as tf

from common import batches
from common.checkpoints import Checkpoint
from common.vocabulary import Vocabulary
from tests.examples.test_programs import EXAMPLES, assert_same_weights, perplexity, run, write_data
from translating.gru import RecurrentTranslator
from translating.pairs import Sentence
from translating.splitting import WholeWords
from translating.transformer import Transformer
from translating.translator import Translator

TRAINING = ["--train=text.en", "--train_target=text.de", "--valid=pairs.tsv", "--epochs=20"]
TRAINING += ["--max_tokens=100", "--layers=1", "--warmup_steps=60", "--num_sampled=40"]
TRAINING += ["--dropout=0.02"]
# Many times as long as its source, with signs that a normalisation would change.
LONG = "5 m² und ½ l … \uff08京都\uff09の寺 a b c d e f g"
WITHOUT_KERAS = 'import sys; sys.modules["sampled_seq_loss"] = sys.modules["keras"] = None\n'


def write_parallel(folder):
    lines = (write_data(folder) / "pairs.tsv").read_text("utf-8").splitlines()
    lines += [f"long\t{LONG}"] * 12
    for name, side in zip(
        ("text.en", "text.de"), zip(*(x.split("\t") for x in lines), strict=True), strict=True
    ):
        (folder / name).write_text("\n".join(side), "utf-8")
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = write_parallel(tmp_path_factory.mktemp("transformer"))
    return folder, run("translate", folder, *TRAINING, "--export_dir=served")


def test_it_learns_and_reports_scores_with_their_signatures(trained):
    _, output = trained
    assert perplexity(output) < 1.4
    assert re.search(r"Validation BLEU: [\d.]+ \(nrefs:1\|case:mixed\|eff:no\|tok:13a", output)
    assert float(re.search(r"Validation chrF2: ([\d.]+) \(nrefs:1", output)[1]) > 90


def test_translating_needs_no_corpus_and_writes_nothing(trained, tmp_path):
    saved = shutil.copytree(trained[0] / "runs", tmp_path / "runs") / "translate-sampled"
    before = {path: path.stat().st_mtime_ns for path in saved.iterdir()}
    text = "\ufefffive two\r\n\r\n  \r\nthree\r\n\r\nlong"
    output = run("translate", tmp_path, *TRAINING, "--epochs=99", "--input=-", stdin=text)
    assert output == f"fünf zwei\n\n\ndrei\n\n{LONG}\n"
    assert {path: path.stat().st_mtime_ns for path in saved.iterdir()} == before


def test_the_guides_snippet_translates_with_tensorflow_alone(trained):
    guide = (EXAMPLES.parent / "docs/guides/run-the-examples.md").read_text("utf-8")
    (snippet,) = re.findall(r"^```py\n(.*?)^```", guide, re.M | re.S)
    snippet = snippet.replace('"Where is the station?"', '"two", "", "one four three"')
    command = [sys.executable, "-c", WITHOUT_KERAS + snippet]
    result = subprocess.run(command, cwd=trained[0], capture_output=True, text=True)
    assert result.stdout.strip() == "['zwei', '', 'eins vier drei']", result.stderr


def test_a_resumed_run_equals_an_unbroken_one(trained, tmp_path):
    folder, quick = write_parallel(tmp_path), [*TRAINING, "--beam_width=1"]
    run("translate", folder, *quick, "--steps=13")
    assert "Resumed from runs/translate-sampled at step 13" in run("translate", folder, *quick)
    assert_same_weights(*(x / "runs/translate-sampled" for x in (folder, trained[0])))


@pytest.mark.parametrize(
    "make",
    [
        lambda: RecurrentTranslator(9, np.ones(9), 8),
        lambda: Transformer(9, 9, 8, 2, 0.5),
    ],
    ids=["gru", "transformer"],
)
def test_a_translation_does_not_depend_on_padding(make):
    model = make()
    short, long = ([2, 4, 2], [2, 5]), ([2, 3, 4, 5, 6, 2], [2, 7, 8, 3])
    alone, together = (
        model(tuple(map(tf.constant, batches.pad(x)))) for x in ([short], [short, long])
    )
    np.testing.assert_allclose(alone[0], together[0, :2], atol=1e-5)


def test_steps_with_a_cache_give_the_logits_of_the_whole_prefix():
    keras.utils.set_random_seed(0)
    model, source = Transformer(9, 9, 8, 2, 0.5), tf.constant([[2, 4, 2, 0], [2, 3, 5, 2]])
    prefixes = tf.constant(np.random.default_rng(0).integers(1, 9, [6, 4], np.int32))  # 3 a source
    expected = model((tf.repeat(source, 3, 0), prefixes))
    take_step, cache, *_ = model.start_search(source, 3)
    cache = tf.nest.map_structure(lambda x: tf.repeat(x, 3, 0), cache)
    for step in range(4):
        states, cache = take_step(prefixes[:, step], cache)
        np.testing.assert_allclose(model.to_logits(states), expected[:, step], atol=1e-5)


def test_a_translation_that_reaches_the_limit_is_reported(capsys):
    words, model = Vocabulary.of([["a", "b"]]), Transformer(5, 5, 8, 1, 0.0)
    model.to_logits.bias.assign([0, 0, -99, 99, 0])
    translator = Translator(model, WholeWords(), words, words, 3, beam_width=2, max_length=9)
    found = translator.translate([Sentence("", "-", 1), Sentence("b", "-", 2)])
    assert found == ["", " ".join("a" * 9)]
    assert "length limit cut 1 of the translations, in line 2" in capsys.readouterr().err


def test_a_batch_size_changes_no_model_and_given_subwords_are_used(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["one eins"]), model_prefix=tmp_path / "own", model_type="char"
    )
    flags = ["--batch_size=8", "--sentencepiece=own.model", "--layers=1", "--beam_width=1"]
    run("translate", write_data(tmp_path), "--train=pairs.tsv", "--steps=1", *flags)
    saved = Checkpoint(tmp_path / "runs/translate-sampled").saved
    assert (saved["--model"], saved["--batch_size"]) == ("transformer", 8)
    assert base64.b64decode(saved["SentencePiece model"]) == (tmp_path / "own.model").read_bytes()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "Pass --train"),
        (["--train=a", "--valid_target=b"], "--valid_target does not go without --valid"),
        (["--input=a", "--export_dir=b"], "--export_dir does not go with --input"),
        (["--train=pairs.tsv", "--model=gru", "--layers=3"], "--layers does not go with the GRU"),
        (["--train=pairs.tsv", "--hidden_size=30"], "multiple of 4 heads. Received: 30"),
        (["--train=pairs.tsv", "--vocabulary=words", "--vocab_size=99"], "--vocab_size does not"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(given, message, tmp_path):
    assert message in run("translate", write_data(tmp_path), *given, fails=True)
