"""The translation example with its Transformer: from raw text to a served model."""

import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import sentencepiece
import tensorflow as tf
from absl import flags
from absl.testing import flagsaver

from tests.examples.test_programs import EXAMPLES, assert_same_weights, perplexity, run, write_data
from text_data import batching
from text_data.errors import InputError
from text_data.pairs import Sentence
from text_data.splitting import Subwords, WholeWords
from text_data.vocabulary import Vocabulary
from text_models.recurrent import RecurrentTranslator
from text_models.transformer import Transformer
from translating import choices

TRAINING = ["--train=text.en", "--train_target=text.de", "--valid=pairs.tsv", "--epochs=20"]
TRAINING += ["--max_tokens=100", "--layers=1", "--warmup_steps=60", "--num_sampled=40"]
TRAINING += ["--dropout=0.02"]
WITHOUT_KERAS = 'import sys; sys.modules["sampled_seq_loss"] = sys.modules["keras"] = None\n'


def write_parallel(folder):
    lines = (write_data(folder) / "pairs.tsv").read_text("utf-8").splitlines()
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
    before = (saved / "checkpoint.npz").stat().st_mtime_ns
    text = "\ufefffive two\r\n\r\n  \r\nthree\r\n\r\n"
    output = run("translate", tmp_path, *TRAINING, "--epochs=99", "--input=-", stdin=text)
    assert output == "fünf zwei\n\n\ndrei\n\n"
    assert [path.stat().st_mtime_ns for path in saved.iterdir()] == [before]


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
        lambda: RecurrentTranslator(9, Vocabulary([list("abcdef")]), 8),
        lambda: Transformer(9, 9, 8, 2, 0.5),
    ],
    ids=["gru", "transformer"],
)
def test_a_translation_does_not_depend_on_padding(make):
    model = make()
    short, long = ([2, 4, 2], [2, 5]), ([2, 3, 4, 5, 6, 2], [2, 7, 8, 3])
    alone, together = (
        model(tuple(map(tf.constant, batching.pad(x)))) for x in ([short], [short, long])
    )
    np.testing.assert_allclose(alone[0], together[0, :2], atol=1e-5)


def test_steps_with_a_cache_give_the_logits_of_the_whole_prefix():
    keras.utils.set_random_seed(0)
    model, source = Transformer(9, 9, 8, 2, 0.5), tf.constant([[2, 4, 2, 0], [2, 3, 5, 2]])
    prefixes = tf.constant(np.random.default_rng(0).integers(1, 9, [6, 4], np.int32))  # 3 a source
    expected = model((tf.repeat(source, 3, 0), prefixes))
    cache, memory = model.empty_cache(6), model.encode(source)
    for step in range(4):
        states, cache = model.step(prefixes[:, step], cache, memory)
        np.testing.assert_allclose(model.to_logits(states), expected[:, step], atol=1e-5)


def chosen(saved, *given):
    """The model and the splitter that a command line gives, after the `saved` settings."""
    pair = Sentence("one two", "", 1), Sentence("eins zwei", "", 1)
    with flagsaver.flagsaver():
        flags.FLAGS(["translate.py", *given])
        choices.check_files()
        model = choices.choose_model(saved)
        return model, choices.choose_splitter(model, saved, [pair])


@pytest.mark.parametrize(
    ("saved", "given", "model", "splitter"),
    [
        ({}, [], "transformer", Subwords),
        ({}, ["--vocabulary=words"], "transformer", WholeWords),
        ({}, ["--tokenized"], "transformer", WholeWords),
        ({}, ["--batch_size=128"], "gru", WholeWords),
        ({}, ["--batch_size=8", "--model=transformer"], "transformer", Subwords),
        ({}, ["--model=gru", "--vocab_size=30"], "gru", Subwords),
        ({"--model": "gru", "--vocabulary": "words"}, [], "gru", WholeWords),
    ],
)
def test_the_choice_of_model_and_vocabulary(saved, given, model, splitter):
    found = chosen(saved, "--train=a", *given)
    assert (found[0], type(found[1])) == (model, splitter)


def test_a_given_sentencepiece_model_is_used(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ab ba"]), model_prefix=tmp_path / "own", model_type="char"
    )
    _, splitter = chosen({}, "--train=a", f"--sentencepiece={tmp_path / 'own.model'}")
    assert splitter.split("ab") == ["▁", "a", "b"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "Pass --train"),
        (["--train=a", "--valid_target=b"], "--valid_target needs --valid"),
        (["--input=a", "--export_dir=b"], "--export_dir does not go with --input"),
        (["--train=a", "--batch_size=8", "--layers=3"], "--layers does not go with the GRU"),
        (["--train=a", "--hidden_size=30"], "multiple of that. Received: 30"),
        (["--train=a", "--vocabulary=words", "--vocab_size=99"], "--vocab_size does not go"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        chosen({}, *given)
