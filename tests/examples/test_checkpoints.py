import os

import numpy as np
import pytest
import tensorflow as tf

from text_data.errors import InputError
from text_training.checkpoints import Checkpoint


@pytest.fixture
def saved(tmp_path):
    variable = tf.Variable([1.0, 2.0])
    checkpoint = Checkpoint(
        str(tmp_path / "run[1] é"), lambda: [variable], {"vocabulary": ["ß", "\n"]}
    )
    assert not checkpoint.restore()
    checkpoint.check_writable()
    checkpoint.save()
    return checkpoint, variable


def test_weights_that_are_not_finite_do_not_replace_good_ones(saved):
    checkpoint, variable = saved
    variable.assign([np.nan, 0])
    with pytest.raises(InputError, match="not finite"):
        checkpoint.save()
    assert checkpoint.restore() and variable.numpy().tolist() == [1, 2]


def test_a_failed_save_leaves_the_last_checkpoint(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left")

    checkpoint, variable = saved
    variable.assign([3, 4])
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        checkpoint.save()
    assert checkpoint.restore() and variable.numpy().tolist() == [1, 2]
    assert os.listdir(checkpoint.path.parent) == ["checkpoint.npz"]


@pytest.mark.parametrize("size", [0, 100])
def test_a_damaged_checkpoint_stops_the_run(saved, size):
    checkpoint, _ = saved
    os.truncate(checkpoint.path, size)
    with pytest.raises(InputError, match="Cannot read the checkpoint"):
        checkpoint.restore()
