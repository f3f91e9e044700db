import os

import filelock
import keras
import numpy as np
import pytest

from common import folders
from common.checkpoints import Checkpoint
from common.program import InputError

SETTINGS = {"vocabulary": ["ß", "\n"], "--width": 2}


@pytest.fixture
def saved(tmp_path):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    model.weights[1].assign([1, 2])
    checkpoint = Checkpoint(folders.claim(tmp_path / "run[1] é"))
    assert not checkpoint.saved
    checkpoint.save(model, SETTINGS)
    return Checkpoint(checkpoint.folder), model


def test_settings_and_the_state_of_dropout_come_back(saved):
    checkpoint, model = saved
    first = model(np.zeros([50, 1]), training=True)
    checkpoint.load(model)
    np.testing.assert_array_equal(model(np.zeros([50, 1]), training=True), first)
    checkpoint.require(SETTINGS)
    with pytest.raises(InputError, match=r"different --width \(2, not 3\)"):
        checkpoint.require({"--width": 3})


def test_weights_that_are_not_finite_do_not_replace_good_ones(saved):
    checkpoint, model = saved
    model.weights[1].assign([np.nan, 0])
    with pytest.raises(InputError, match="not finite"):
        checkpoint.save(model, SETTINGS)
    model.load_weights(checkpoint.path)
    assert model.weights[1].numpy().tolist() == [1, 2]


def test_a_failed_save_leaves_the_last_checkpoint(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left")

    checkpoint, model = saved
    model.weights[1].assign([3, 4])
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        checkpoint.save(model, SETTINGS)
    checkpoint.load(model)
    assert model.weights[1].numpy().tolist() == [1, 2]
    assert sorted(os.listdir(checkpoint.folder)) == [".lock", "checkpoint.weights.h5"]


@pytest.mark.parametrize("name", ["checkpoint.weights.h5", "checkpoint.npz"])
@pytest.mark.parametrize("size", [0, 100])
def test_a_damaged_checkpoint_stops_the_run(saved, name, size):
    path = saved[0].path.rename(saved[0].folder / name)
    os.truncate(path, size)
    with pytest.raises(InputError, match="Cannot read the checkpoint"):
        Checkpoint(path.parent)


def test_a_folder_has_one_writer(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another run"):
        folders.claim(tmp_path)
    (tmp_path / ".partial-killed").mkdir()
    folders.claim(tmp_path)
    assert os.listdir(tmp_path) == [".lock"]
    with pytest.raises(filelock.Timeout):
        filelock.FileLock(tmp_path / ".lock", timeout=0).acquire()


def test_publishing_replaces_all_namesakes_or_none_and_nothing_else(tmp_path):
    def publish(text, fails=False):
        with folders.publishing(tmp_path) as new:
            (new / "assets").mkdir()
            (new / "assets/model").write_text(text)
            if fails:
                raise OSError("No space left")

    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/logo").touch()
    place = tmp_path.stat().st_ino  # A mount point cannot be replaced.
    publish("first")
    with pytest.raises(InputError, match="Cannot save"):
        publish("second", fails=True)
    assert (tmp_path / "assets/model").read_text() == "first"
    publish("third")
    assert sorted(x.name for x in tmp_path.rglob("*")) == ["assets", "logo", "model"]
    assert (tmp_path / "assets/model").read_text() == "third" and tmp_path.stat().st_ino == place
