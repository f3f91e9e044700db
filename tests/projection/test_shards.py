"""A table in blocks on two devices gives the whole table's results, and no block moves."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks
from tests import reference
from tests.support import SEED, assert_all_close, make_batch, run

# No label is in the second block, and none is excluded.
BATCH = make_batch(vocab_size=30).replace(labels=np.array([[6, 7, 29, 3], [0] * 4, [20, 4, 5, 0]]))
BORDERS, DEVICES = [9, 14], ["/device:CPU:1", "/device:CPU:0", "/device:CPU:1"]
BY_ROW = np.array([[1, 9, 28], [13, 14, 3], [7, 8, 2]])
OPTIONS = {"weights": BATCH.weights, "exclude": BY_ROW, "z_loss": 0.05}
guided = functools.partial(ssl.sampled_softmax_loss, sampler=ssl.GuidedSampler(), seed=SEED)


@pytest.fixture(autouse=True)
def blocks_of_four(monkeypatch):
    monkeypatch.setattr(blocks, "_IN_CACHE", blocks.BlockSize(1, 4, 4, 1))


def sharded(values, borders=BORDERS, trainable=True):
    shards = []
    for part, device in zip(np.split(values, borders), DEVICES, strict=False):
        with tf.device(device):
            shards.append(tf.Variable(part, trainable=trainable))
    return shards


def results_of(mode, loss, table, bias, temperature=0.7):
    """The loss, and the gradients of the states, the temperature, the table and the bias."""
    temperature, devices = tf.Variable(temperature, dtype=tf.float64), []
    trained = [[x for x in shards if x.trainable] for shards in (table, bias)]

    def step(labels, hidden):
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            value = loss(labels, hidden, table, bias, temperature=temperature, **OPTIONS)
        *others, d_table, d_bias = tape.gradient(value, [hidden, temperature, *trained])
        devices.extend(x.device[-13:] for x in d_table)
        joined = [tf.concat([*map(tf.convert_to_tensor, x)], 0) for x in (d_table, d_bias) if x]
        return value, *others, *joined

    results = run(mode, step, BATCH.labels, BATCH.hidden)
    assert devices == [x.device[-13:] for x in trained[0]]
    return results


@functools.cache
def expected():
    def mean(hidden, temperature, table, bias):
        losses = reference.full(
            BATCH.labels, hidden, table, bias, temperature=temperature, **OPTIONS
        )
        return losses.sum() / BATCH.weights.sum()

    arrays = BATCH.hidden, np.array(0.7), BATCH.table, BATCH.bias
    return [mean(*arrays), *reference.gradients(mean, *arrays)]


@pytest.mark.parametrize(("mode", "bias_borders"), [("eager", [12]), ("graph", BORDERS)])
@pytest.mark.parametrize("name", ["exact", "frozen", "guided"])
def test_values_and_gradients_match_numpy(name, mode, bias_borders):
    trains = name != "frozen"
    table, bias = sharded(BATCH.table, trainable=trains), sharded(BATCH.bias, bias_borders, trains)
    loss = functools.partial(guided, num_sampled=29) if name == "guided" else ssl.full_softmax_loss
    assert_all_close(results_of(mode, loss, table, bias), expected()[: 5 if trains else 3], 1e-7)


def test_a_small_guided_sample_has_the_exact_mean():
    table, bias, count = sharded(BATCH.table), tf.Variable(BATCH.bias), 1500

    @tf.function(autograph=False)
    def draw(seed):
        with tf.GradientTape() as tape:
            options = OPTIONS | {"num_sampled": 6, "temperature": 0.7, "seed": seed}
            loss = guided(BATCH.labels, BATCH.hidden, table, bias, **options)
        return tf.concat([*map(tf.convert_to_tensor, tape.gradient(loss, table))], 0)

    found = np.array([draw(tf.constant([7, number])) for number in range(count)])
    assert set(np.count_nonzero(found[..., 0], axis=1)) == {8 + 6}
    errors, noise = found.mean(0) - expected()[3], found.std(0) / np.sqrt(count)
    assert np.all(np.abs(errors) <= 4.5 * noise + 1e-7) and noise.max() > 1e-6
    assert np.linalg.norm(errors) < 0.05 * np.linalg.norm(expected()[3])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_best_classes_and_the_ranks_are_those_of_sorting(mode):
    values = BATCH.table.copy(), BATCH.bias.copy()
    for array in values:
        array[[10, 20]] = array[5]  # Ties, of which the lower id comes first.
    table, bias = map(sharded, values)

    def search(labels, hidden):
        best = ssl.top_k(hidden, table, bias, k=12, exclude=[1, 15]).indices
        return best, ssl.label_ranks(labels, hidden, table, bias, exclude=[1, 15])

    logits = np.sum(BATCH.hidden[:, :, None] * values[0], -1) + values[1]
    logits[..., [1, 15]] = -np.inf
    order = np.argsort(-logits, kind="stable")
    ranks = np.argmax(order == BATCH.labels[..., None], -1) + 1
    assert_all_close(run(mode, search, BATCH.labels, BATCH.hidden), [order[..., :12], ranks])
