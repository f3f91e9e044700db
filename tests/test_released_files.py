"""Files from each release must open whole. `tests/released/write.py` adds a release's."""

import json
import re
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

from common.checkpoints import Checkpoint
from tests.released import FOLDER, RELEASES, models, name_of, odd_models, programs
from tests.released.models import X, Y, contents
from tests.support import assert_all_close


def each(pattern):
    """A test for each released file that matches. With none, it fails instead of being skipped."""
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    assert paths, f"No release has {pattern}."
    return pytest.mark.parametrize("path", paths, ids=name_of)


def model_name(path):
    return path.name.partition(".")[0]


def assert_arrays(actual, path):
    with np.load(path) as saved:
        expected = list(saved.values())
    if name_of(path) == "0.2.0-converted.npz":  # It listed the kernel's copy and fingerprints.
        np.testing.assert_array_equal(expected[4], expected[2].T)
        del expected[4:6]
    assert_all_close(actual, expected, 1e-5)


def assert_figures(actual, path):
    for name, expected in json.loads(path.read_text()).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-4, err_msg=name)


def assert_restored(model, path):
    model.run_eagerly = True
    assert_arrays(contents(model), path.with_name(f"{model_name(path)}.npz"))
    assert_figures(models.go_on(model), path.with_name(f"{model_name(path)}.json"))


def scramble(variables):
    """So that a variable that is not restored cannot be right by chance, as a seed would be."""
    for variable in variables:
        variable.assign(variable.numpy() + 3)


def scrambled_model(path):
    model = models.MODELS[model_name(path)]()
    model.optimizer.build(model.trainable_variables)
    scramble(models.variables_of(model))
    return model


@pytest.mark.parametrize("release", RELEASES, ids=name_of)
def test_every_class_that_a_release_could_save_has_a_file(release):
    classes = set(json.loads((release / "interface.json").read_text())["saved classes"])
    configs = [models.config_in(path) for path in release.rglob("*.keras")]
    assert classes - {value for _, value in models.settings(configs)} == set()
    assert classes - set(models.registered_classes()) == set()


@each("*.keras")
def test_a_released_model_opens_whole_and_trains_on(path):
    model = keras.saving.load_model(path)
    model.run_eagerly = True
    assert_arrays(contents(model), path.with_suffix(".npz"))
    model.train_on_batch(X, Y)
    assert model.optimizer.iterations == 3


@each("*.keras")
def test_a_released_model_keeps_its_settings_and_goes_on_as_it_would_have(path):
    model = keras.saving.load_model(path)
    saved = dict(models.settings(models.config_in(path)))
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
    assert {key: value for key, value in models.settings(config) if key in saved} == saved
    assert_restored(model, path)


@each("*.weights.h5")
def test_released_weights_load_into_a_new_model(path):
    model = scrambled_model(path)
    model.load_weights(path)
    assert_restored(model, path)


@each("*.ckpt.index")
def test_a_released_checkpoint_restores_a_new_model(path):
    model = scrambled_model(path)
    models.checkpoint_of(model).read(str(path.with_suffix(""))).assert_consumed()
    assert_restored(model, path)


ODD = FOLDER / "0.2.0" / "odd"


@pytest.mark.parametrize("form", ["keras", "weights.h5", "ckpt"])
@pytest.mark.parametrize("name", ["stale", "changed"])
def test_a_trainer_that_was_saved_between_single_steps_has_its_newer_kernel(name, form):
    path, (model, trainer) = ODD / f"{name}.{form}", odd_models.converted()
    if form == "keras":
        trainer = keras.saving.load_model(path)
        model = trainer.body.model
    elif form == "ckpt":
        tf.train.Checkpoint(model=trainer).read(str(path)).assert_consumed()
        model = trainer.to_model()
    else:
        trainer.load_weights(path)
    with np.load(ODD / "logits.npz") as expected:
        assert_all_close([model(odd_models.X)], [expected[name]], 1e-5)
        trainer.train_on_batch(odd_models.X, odd_models.Y)
        assert_all_close([model(odd_models.X)], [expected[f"{name}, a step later"]], 1e-3)


@pytest.mark.parametrize("name", ["lora", "wide", "tied"])
def test_a_model_that_would_now_be_saved_otherwise_or_refused_opens_and_trains_on(name):
    model = keras.saving.load_model(ODD / f"{name}.keras")
    with np.load(ODD / "logits.npz") as expected:
        assert_all_close([model(odd_models.X)], [expected[name]], 1e-5)
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    before = [x.numpy() for x in model.trainable_weights]
    model.fit(odd_models.X, odd_models.Y, epochs=3, verbose=0)
    assert all((x.numpy() != y).any() for x, y in zip(model.trainable_weights, before, strict=True))


@each("loop")
def test_a_released_checkpoint_restores_a_loop_of_your_own(path):
    loop = models.Loop()
    scramble(loop.variables)
    loop.checkpoint.read(str(path / "checkpoint")).assert_consumed()
    assert_arrays(loop.contents(), path / "contents.npz")
    assert_figures(loop.go_on(), path / "figures.json")


@each("recommender")
def test_a_released_recommender_serves_the_same(path):
    loaded = keras.saving.load_model(path / "recommender.keras")
    assert_figures(models.served(loaded), path / "figures.json")


@each("trained/*")
def test_an_example_uses_the_model_that_a_release_trained(path, tmp_path):
    expected = json.loads((path / "output.json").read_text())
    assert programs.use(path.name, tmp_path, path / "model") == expected


@each("trained/translate")
def test_a_released_transformer_trains_on_with_its_subwords(path, tmp_path):
    folder = shutil.copytree(path / "model", tmp_path / "run")
    output = programs.train_for_use("translate", tmp_path, folder, "--epochs=41", "--beam_width=1")
    assert "Resumed from" in output and not Checkpoint(folder).is_older
    assert programs.perplexity_in(output) < 5  # The words' frequencies alone give over 7.
    assert Checkpoint(folder).saved["vocabulary"] == Checkpoint(path / "model").saved["vocabulary"]


@each("examples/translate")
def test_a_released_translation_model_keeps_its_batches_and_translates_alone(path, tmp_path):
    name, text = programs.TEXTS["translate"]
    (tmp_path / name).write_text(text, "utf-8")
    resumed = programs.run(
        "translate",
        f"--train={name}",
        f"--checkpoint_dir={shutil.copytree(path, tmp_path / 'run')}",
        "--steps=0",
        "--hidden_size=4",
        folder=tmp_path,
    )
    assert "different --batch_size (4, not 128)" in resumed.stderr
    result = programs.run(
        "translate", f"--input={name}", f"--checkpoint_dir={path}", folder=tmp_path
    )
    assert result.stdout.count("\n") == text.count("\n"), result.stderr
    known = set(re.findall(r"\w+", " ".join(target for _, target in programs.PAIRS)))
    assert set() < set(re.findall(r"\w+", result.stdout)) <= known


@each("examples/*")
def test_an_example_resumes_from_its_released_checkpoint(path, tmp_path):
    """The checkpoint holds the vocabularies too, and the program refuses it if they differ."""
    steps = programs.RESUMED_STEP
    resumed, output = programs.train(path.name, tmp_path, steps, *path.glob("checkpoint.*"))
    assert f"Resumed from runs/{path.name}-sampled at step {programs.SAVED_STEP}" in output
    perplexity = json.loads((path / "figures.json").read_text())["perplexity"]
    assert programs.perplexity_in(output) == pytest.approx(perplexity, abs=0.011)
    files = resumed / "checkpoint.weights.h5", path / "resumed.npz"
    assert_all_close(*map(programs.state_in, files), 1e-4)
    assert Checkpoint(resumed).saved["vocabulary"] == Checkpoint(path).saved["vocabulary"]
