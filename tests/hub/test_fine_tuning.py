"""The fine-tuning example, on a tiny GPT-2 in a folder."""

import pathlib
import re
import subprocess
import sys

import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss
from tests.small_models import numpy_losses
from text_data.errors import InputError
from tuning import corpus, training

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


def windows(preset, size=6):
    tokenize = corpus.load_tokenizer(str(preset / "tiny"))
    return corpus.read_windows(str(preset / "text.txt"), None, tokenize, size)


def test_it_trains_reports_and_saves(preset):
    flags = ["--model=tiny", "--train=text.txt", "--window=6", "--steps=30", "--num_sampled=8"]
    flags += ["--learning_rate=0.01", "--losses=guided", "--save=tuned"]
    result = subprocess.run([sys.executable, PROGRAM, *flags], cwd=preset, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    rows = dict(re.findall(r"^(untrained|guided) +([\d.]+)", result.stdout.decode(), re.M))
    assert float(rows["untrained"]) > 20 and float(rows["guided"]) < 5

    _, valid = windows(preset)
    model = keras_hub.models.CausalLM.from_preset(str(preset / "tuned"))
    logits = model({"token_ids": valid[:, :-1], "padding_mask": np.ones_like(valid[:, 1:])})
    perplexity = np.exp(numpy_losses(logits.numpy(), valid[:, 1:]).mean())
    assert perplexity == pytest.approx(float(rows["guided"]), abs=0.006)


def test_the_exact_loss_trains_as_the_dense_one_and_the_static_one_learns(preset):
    job = training.Job(str(preset / "tiny"), *windows(preset), 10, 4, 8, 0.01, 0)
    dense, exact, static = (
        training.fine_tune(job, x, True, None) for x in ("dense", "exact", "static")
    )
    assert exact[:2] == pytest.approx(dense[:2], 1e-3) and static.before == pytest.approx(
        dense.before, 1e-5
    )
    assert static.after < 0.8 * static.before


def test_a_frozen_table_is_not_trained(preset):
    job = training.Job(str(preset / "tiny"), *windows(preset), 1, 1, 8, 0.01, 0, freezes_table=True)
    trainer = training.make_trainer(training.load(job), "guided", job)
    shapes = [x.shape for x in trainer.trainable_variables]
    assert shapes and (len(TOKENS), 16) not in shapes


def test_the_windows_hold_every_token_as_a_label(preset):
    train, valid = windows(preset, 5)
    line = [TOKENS.index(x) for x in ("ab", "c", "Ġ", "d", "e", "Ċ")]
    assert np.concatenate([train, valid])[:, 1:].ravel().tolist() == (line * 80)[1:476]
    assert len(valid) == 2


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
    with pytest.raises(InputError, match=r"at most the model's 16\. Received: 17"):
        training.load(training.Job(str(preset / "tiny"), *windows(preset, 17), 1, 1, 1, 0.0, 0))
    with pytest.raises(InputError, match="Cannot load --model"):
        corpus.load_tokenizer(str(preset / "absent"))
