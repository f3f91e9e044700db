"""A save that fails leaves what there was."""

import errno
import os

import keras
import pytest
import tensorflow as tf

from tests.small_models import make_data, make_model
from tests.support import assert_all_close

X, _ = make_data()


def files_in(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "save",
    [
        lambda model, folder: model.save(folder / "model.keras"),
        lambda model, folder: model.save(folder / "model", zipped=False),
        lambda model, folder: model.save_weights(folder / "model.weights.h5"),
        lambda model, folder: model.save_weights(folder / "a.weights.json", max_shard_size=1e-6),
        lambda model, folder: model.recommender(3).save(str(folder / "model.keras")),
    ],
    ids=["file", "folder", "weights", "shards", "recommender"],
)
def test_a_save_on_a_full_disk(save, tmp_path, monkeypatch):
    model = make_model()
    save(model, tmp_path)
    before = files_in(tmp_path)
    model.body.layers[0].embeddings.assign_add(tf.ones_like(model.head.embeddings))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(keras.layers.Dense, "save_own_variables", full_disk)
        save(model, tmp_path)
    assert files_in(tmp_path) == before and not list(tmp_path.rglob(".*"))
    save(model, tmp_path)
    assert files_in(tmp_path).keys() == before.keys() and files_in(tmp_path) != before


def test_an_export_that_fails_half_way(tmp_path, monkeypatch, capsys):
    model, notes = make_model(), tmp_path / "notes.txt"
    notes.write_text("mine")
    model.export(tmp_path)
    assert f"'{tmp_path}'" in capsys.readouterr().out and notes.read_text() == "mine"
    before, write = files_in(tmp_path), tf.saved_model.save
    model.head.bias.assign_add(tf.ones_like(model.head.bias))
    monkeypatch.setattr(tf.saved_model, "save", lambda *x, **y: full_disk(write(*x, **y)))
    with pytest.raises(OSError, match="No space"):
        model.export(tmp_path)
    assert files_in(tmp_path) == before


def test_a_link_still_leads_to_the_file_which_stays_private(tmp_path):
    model, link, file = make_model(), tmp_path / "latest.keras", tmp_path / "runs" / "7.keras"
    file.parent.mkdir()
    file.touch(0o600)
    link.symlink_to(file)
    model.save(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert_all_close([keras.saving.load_model(file)(X)], [model(X)], 1e-6)


@pytest.mark.parametrize("answer", ["n", "y"])
def test_keras_asks_before_it_overwrites(answer, tmp_path, monkeypatch):
    path = tmp_path / "model.keras"
    path.write_text("older")
    monkeypatch.setattr("builtins.input", lambda _: answer)
    make_model().save(path, overwrite=False)
    assert (path.read_bytes() == b"older") == (answer == "n")
