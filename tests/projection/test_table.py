"""The forms of the table, and its sparse gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import (
    LOSSES,
    MODES,
    NEGATIVES,
    assert_all_close,
    loss_and_gradients,
    make_batch,
    run,
)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    "options",
    [
        *({"negatives": negatives} for negatives in NEGATIVES),
        {"implementation": "tf.nn"},
        {"implementation": "tf.nn", "negatives": "sequence"},
        {"label_smoothing": 0.1, "similarity": "cosine"},
    ],
    ids=str,
)
def test_the_gradient_has_each_row_once(mode, options):
    batch = make_batch(lengths=(3, 3), vocab_size=100_000, dtype=np.float32)
    variables = [keras.Variable(batch.table), tf.Variable(batch.bias)]

    def gradients(labels):
        with tf.GradientTape() as tape:
            loss = ssl.sampled_softmax_loss(
                labels, batch.hidden, *variables, num_sampled=4, **options
            )
        return tape.gradient(loss, variables)

    draws = {"batch": 1, "sequence": 2, "timestep": 3, "token": 6}[
        options.get("negatives", "batch")
    ]
    for gradient in run(mode, gradients, [[0, 0, 1], [1, 99_999, 99_999]]):
        rows = gradient.indices.numpy().tolist()
        assert len(set(rows)) == len(rows) <= 3 + 4 * draws


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        keras.optimizers.Adam,
        keras.optimizers.Adagrad,
        lambda x: keras.optimizers.SGD(x, clipnorm=0.1),
    ],
    ids=["Adam", "Adagrad", "clipnorm"],
)
def test_optimisers_make_the_update_of_the_dense_gradient(mode, tied, make_optimizer):
    batch = make_batch(dtype=np.float32)

    def updated(mode, prepare):
        table, optimizer = keras.Variable(batch.table), make_optimizer(0.1)
        optimizer.build([table])

        def step(labels):
            with tf.GradientTape() as tape:
                hidden = tf.gather(table, labels + 1) if tied else batch.hidden
                loss = LOSSES["batch"](labels, hidden, table)
            optimizer.apply([prepare(tape.gradient(loss, table))], [table])

        run(mode, step, batch.labels % 3)
        return table.numpy()

    sparse = updated(mode, ssl.merge_rows if tied else lambda gradient: gradient)
    assert_all_close([sparse], [updated("eager", tf.convert_to_tensor)], 1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["full", "batch"])
def test_shards_equal_the_whole(mode, name):
    batch = make_batch()
    batch.labels %= 9
    options = {"label_smoothing": 0.1, "exclude": [9, 10, 11]}  # All of the last shard.
    shards = [tf.Variable(part) for part in np.split(batch.table, [5, 9])]
    bias_shards = [tf.Variable(part) for part in np.split(batch.bias, 2)]

    def step(labels):
        with tf.GradientTape() as tape:
            loss = LOSSES[name](labels, batch.hidden, shards, bias_shards, **options)
        gradients = tape.gradient(loss, [shards, bias_shards])
        assert all(isinstance(g, tf.IndexedSlices) == (name == "batch") for g in gradients[0])
        return loss, *(tf.concat([tf.convert_to_tensor(g) for g in part], 0) for part in gradients)

    loss, _, *gradients = loss_and_gradients("eager", LOSSES[name], batch, **options)
    assert_all_close(run(mode, step, batch.labels), [loss, *gradients])


def test_a_transposed_kernel_gets_its_gradient():
    batch = make_batch()
    kernel = tf.Variable(batch.table.T)
    with tf.GradientTape() as tape:
        loss = LOSSES["batch"](batch.labels, batch.hidden, tf.transpose(kernel), batch.bias)
    expected = loss_and_gradients("eager", LOSSES["batch"], batch)[2].T
    assert_all_close([tape.gradient(loss, kernel)], [expected])
