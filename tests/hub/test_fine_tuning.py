"""The fine-tuning example, on a tiny GPT-2 in a folder."""

import pathlib
import re
import subprocess
import sys

import keras_hub
import numpy as np
import pytest
import tensorflow as tf
from absl import flags
from absl.testing import flagsaver

import fine_tune
import sampled_seq_loss
from common.program import InputError
from tests.small_models import numpy_losses

PROGRAM = pathlib.Path(__file__).parents[2] / "examples" / "fine_tune.py"
TOKENS = ["<|endoftext|>", "Ġ", "Ċ", "ab", *"abcdefghijklmnopqrstuvwxyz"]


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer({x: i for i, x in enumerate(TOKENS)}, ["a b"])
    backbone = keras_hub.models.GPT2Backbone(len(TOKENS), 1, 2, 16, 16, 0.0, 16)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, 16)
    keras_hub.models.GPT2CausalLM(backbone, preprocessor).save_to_preset(str(folder / "tiny"))
    (folder / "text.txt").write_text("\ufeff" + "abc de\r\n\r\n" * 80, "utf-8")
    return folder


@pytest.fixture(autouse=True)
def small_flags(preset):
    flags.FLAGS.mark_as_parsed()
    sizes = {"window": 6, "steps": 10, "batch_size": 4, "num_sampled": 8, "learning_rate": 0.01}
    with flagsaver.flagsaver(model=str(preset / "tiny"), **sizes):
        yield


def windows(preset, size=6):
    flags.FLAGS.window = size
    return np.split(fine_tune.read_windows(str(preset / "text.txt")), [-2])


def test_it_trains_reports_and_saves(preset):
    given = ["--model=tiny", "--train=text.txt", "--window=6", "--steps=30", "--num_sampled=8"]
    given += ["--learning_rate=0.01", "--losses=guided", "--save=tuned"]
    result = subprocess.run([sys.executable, PROGRAM, *given], cwd=preset, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    rows = dict(re.findall(r"^(untrained|guided) +([\d.]+)", result.stdout.decode(), re.M))
    assert float(rows["untrained"]) > 20 and float(rows["guided"]) < 5

    _, valid = windows(preset)
    model = keras_hub.models.CausalLM.from_preset(str(preset / "tuned"))
    logits = model({"token_ids": valid[:, :-1], "padding_mask": np.ones_like(valid[:, 1:])})
    perplexity = np.exp(numpy_losses(logits.numpy(), valid[:, 1:]).mean())
    assert perplexity == pytest.approx(float(rows["guided"]), abs=0.006)


def test_the_exact_loss_trains_as_the_dense_one_and_the_static_one_learns(preset):
    train, valid = windows(preset)

    def before_and_after(loss):
        trainer = fine_tune.make_trainer(fine_tune.load(), loss, train)
        before = trainer.evaluate(fine_tune.as_dataset(valid), verbose=0)
        trainer.fit(fine_tune.as_dataset(train[:40]), shuffle=False, verbose=0)
        return np.exp([before, trainer.evaluate(fine_tune.as_dataset(valid), verbose=0)])

    dense, exact, static = map(before_and_after, ("dense", "exact", "static"))
    assert exact == pytest.approx(dense, 1e-3) and static[0] == pytest.approx(dense[0], 1e-5)
    assert static[1] < 0.8 * static[0]


def test_a_frozen_table_is_not_trained(preset):
    flags.FLAGS.freeze_table = True
    trainer = fine_tune.make_trainer(fine_tune.load(), "guided", windows(preset)[0])
    shapes = [x.shape for x in trainer.trainable_variables]
    assert shapes and (len(TOKENS), 16) not in shapes


def test_the_windows_hold_every_token_as_a_label(preset):
    train, valid = windows(preset, 5)
    line = [TOKENS.index(x) for x in ("ab", "c", "Ġ", "d", "e", "Ċ")]
    assert np.concatenate([train, valid])[:, 1:].ravel().tolist() == (line * 80)[1:476]


def test_the_guides_snippet_trains_the_model(preset):
    guide = (PROGRAM.parents[1] / "docs/guides/train-your-own-model.md").read_text("utf-8")
    (snippet,) = re.findall(r"^```py\n(.*?)^```", guide, re.M | re.S)
    snippet = snippet.replace("hf://distilbert/distilgpt2", str(preset / "tiny"))
    names = {"tf": tf, "seq": sampled_seq_loss}
    exec(snippet.replace("= 128", "= 16"), names)
    untrained = keras_hub.models.CausalLM.from_preset(str(preset / "tiny"))
    before, after = (
        x.backbone.token_embedding.embeddings.numpy() for x in (untrained, names["model"])
    )
    assert np.abs(after - before).max() == pytest.approx(5e-5, 0.01)


def test_faults_are_named(preset):
    with pytest.raises(InputError, match="must have over --window=480 tokens, but has 480"):
        windows(preset, 480)
    with pytest.raises(InputError, match=r"at most 16\. Received: 17"):
        fine_tune.make_trainer(fine_tune.load(), "exact", windows(preset, 17)[0])
    flags.FLAGS.model = str(preset / "absent")
    with pytest.raises(InputError, match="Cannot load --model"):
        fine_tune.load()
