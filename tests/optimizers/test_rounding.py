"""Half-precision variables keep updates that are smaller than their gaps."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.optimizers.rounding import round_stochastically
from tests.support import SEED, run

HALVES = [tf.bfloat16, tf.float16]


@pytest.mark.parametrize("dtype", HALVES, ids=lambda x: x.name)
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_it_picks_a_neighbour_and_keeps_the_mean(mode, dtype):
    values = np.float32([0, 1, -3, 1.0001, -0.9999, 1000.3, 3e-7, -1e-9])
    rounded = run(
        mode, lambda x: round_stochastically(x, dtype, SEED), np.tile(values, [20_000, 1])
    ).numpy()
    for value, column in zip(values, rounded.T, strict=True):
        low, high = column.min(), column.max()
        assert float(low) <= value <= float(high) and np.nextafter(low, high) == high
        assert abs(column.astype(np.float64).mean() - value) <= 0.015 * (float(high) - float(low))


def train(table, optimizer, steps, sparse=True, jit_compile=False):
    ones = tf.ones_like(table)
    gradient = tf.IndexedSlices(ones, tf.range(len(ones))) if sparse else ones
    step = tf.function(lambda: optimizer.apply([gradient], [table]), jit_compile=jit_compile)
    for _ in range(steps):
        step()
    return table.numpy().astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "rate", "sparse", "jit_compile"),
    [
        (tf.bfloat16, 1e-3, True, False),
        (tf.bfloat16, 1e-3, True, True),
        (tf.float16, 1e-4, False, False),
    ],
)
def test_small_updates_add_up(dtype, rate, sparse, jit_compile):
    table = tf.Variable(tf.ones([64, 16], dtype))
    result = train(table, ssl.RowAdam(rate), 300, sparse, jit_compile)
    assert 1 - result.mean() == pytest.approx(300 * rate, 0.02)


def test_a_resumed_run_rounds_as_the_unbroken_one():
    tables = [keras.Variable(np.ones([8, 8]), dtype="bfloat16") for _ in range(2)]
    first, second = ssl.RowAdam(), ssl.RowAdam()
    train(tables[0], first, 10)
    second.build(tables[1:])
    second.set_weights([x.numpy() for x in first.variables])
    tables[1].assign(tables[0])
    np.testing.assert_array_equal(train(tables[1], second, 10), train(tables[0], first, 10))


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float32], ids=lambda x: x.name)
def test_the_moving_average_follows_the_weights(dtype):
    table = keras.Variable(np.ones([64, 16]), dtype=dtype.name)
    optimizer = ssl.RowAdam(1e-3, use_ema=True, ema_momentum=0.99)
    train(table, optimizer, 150)
    optimizer.finalize_variable_values([table])
    average = 0.999
    for step in range(2, 151):
        average = 0.99 * average + 0.01 * (1 - step * 1e-3)
    assert table.numpy().astype(np.float64).mean() == pytest.approx(average, abs=0.003)
