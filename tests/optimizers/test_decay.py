"""Weight decay survives saving, and stays finite under any schedule."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import make_data, make_model, weights_of
from tests.support import assert_all_close

X, Y = make_data()


def plain_model():
    layers = keras.layers.Embedding(30, 4), keras.layers.Dense(30, bias_initializer="ones")
    return keras.Sequential([keras.Input([None], dtype="int32"), *layers])


@pytest.mark.parametrize(
    ("make", "kind", "by", "steps"),
    [
        (make_model, ssl.RowAdam, "var_names", 1),
        (make_model, ssl.RowAdam, "var_list", 0),
        (make_model, keras.optimizers.AdamW, "var_list", 1),
        (plain_model, ssl.RowAdam, "var_list", 1),
        (plain_model, ssl.RowAdam, "var_names", 0),
    ],
)
def test_exclusions_survive_saving(make, kind, by, steps, tmp_path):
    model, optimizer = make(), kind(0.1, weight_decay=2.0)
    biases = [variable for variable in model.trainable_variables if variable.name == "bias"]
    optimizer.exclude_from_weight_decay(**{by: biases if by == "var_list" else ["bias"]})
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss if make is plain_model else None, run_eagerly=True)
    for _ in range(steps):
        model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for one in (model, loaded):
        one.train_on_batch(X, Y)
    assert_all_close(weights_of(loaded), weights_of(model), 1e-6)


def test_a_schedule_that_decays_all_of_the_weights_leaves_them_finite():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([1], [3.0, 0.25])
    table, optimizer = tf.Variable([[8.0], [8.0]]), ssl.RowAdam(schedule, weight_decay=0.5)
    for row in (0, 0, 1, 1):
        optimizer.apply([tf.IndexedSlices(tf.zeros([1, 1]), tf.constant([row]))], [table])
    np.testing.assert_allclose(table.numpy(), 0, atol=1e-6)
