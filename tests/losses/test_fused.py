import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.losses import products
from tests import reference
from tests.support import (
    LOSSES,
    MODES,
    NEGATIVES,
    assert_all_close,
    loss_and_gradients,
    make_batch,
    make_draw,
)

EVERY_OPTION = {"similarity": "cosine", "temperature": 0.3, "label_smoothing": 0.2}


def check_against_numpy(mode, batch, draw, **options):
    def expected(*arrays):
        losses = reference.sampled(batch.labels, *arrays, batch.weights, draw, **options)
        return losses.sum() / batch.weights.sum()

    loss = functools.partial(
        ssl.sampled_softmax_loss, num_sampled=draw[0].shape[-1], sampled_values=draw, **options
    )
    arrays = batch.inputs[1:]
    assert_all_close(
        loss_and_gradients(mode, loss, batch, weights=batch.weights),
        [expected(*arrays), *reference.gradients(expected, *arrays)],
        1e-7,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("negatives", NEGATIVES)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_value_and_gradients_match_numpy(mode, negatives, options):
    batch = make_batch(lengths=(4, 0, 1, 3))
    if options:
        unused = [sorted(set(range(12)) - set(row)) for row in batch.labels]
        options = options | {"exclude": [row[i : i + 3] for i, row in enumerate(unused)]}
    check_against_numpy(mode, batch, make_draw(batch, negatives), negatives=negatives, **options)


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("negatives", ["sequence", "timestep"])
def test_very_unequal_groups_in_several_chunks(mode, negatives, monkeypatch):
    monkeypatch.setattr(products, "_CHUNK_NUMBERS", 60)
    monkeypatch.setattr(products, "_LARGE_CHUNK_NUMBERS", 60)
    batch = make_batch(lengths=(1, 1, 1, 11, 1, 1, 1, 1), hidden_size=2)
    check_against_numpy(mode, batch, make_draw(batch, negatives), negatives=negatives)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_draw_of_nothing_but_the_label_costs_nothing(mode, smoothing):
    batch = make_batch()
    batch.labels[:] = 7
    draw = np.full(3, 7), np.full(batch.labels.shape, 1.0), np.full(3, 1.0)
    options = {"num_sampled": 3, "sampled_values": draw, "label_smoothing": smoothing}
    for result in loss_and_gradients(mode, ssl.sampled_softmax_loss, batch, **options):
        np.testing.assert_allclose(result, 0, atol=1e-12)


def test_all_other_classes_at_count_one_give_the_smoothed_full_softmax():
    batch = make_batch()
    batch.labels[:] = 11
    draw = np.arange(11), np.ones(batch.labels.shape), np.ones(11)
    sampled = functools.partial(ssl.sampled_softmax_loss, num_sampled=11, sampled_values=draw)
    assert_all_close(
        loss_and_gradients("eager", sampled, batch, **EVERY_OPTION),
        loss_and_gradients("eager", ssl.full_softmax_loss, batch, **EVERY_OPTION),
    )


@pytest.mark.parametrize("negatives", ["batch", "sequence"])
def test_second_derivative_matches_differences_of_the_gradient(negatives):
    # The default sampler's counts follow the states, and are constants to the gradient.
    batch, sampler = make_batch(), ssl.LogUniformSampler()

    def penalty(hidden):
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            loss = LOSSES[negatives](batch.labels, hidden, batch.table, batch.bias, sampler=sampler)
        return tf.reduce_sum(tape.gradient(loss, hidden) ** 2)

    hidden = tf.constant(batch.hidden)
    with tf.GradientTape() as tape:
        tape.watch(hidden)
        value = penalty(hidden)
    direction = np.random.default_rng(0).normal(size=hidden.shape)
    slope = (penalty(hidden + 1e-6 * direction) - penalty(hidden - 1e-6 * direction)) / 2e-6
    actual = np.sum(tf.convert_to_tensor(tape.gradient(value, hidden)) * direction)
    assert actual == pytest.approx(float(slope), rel=1e-5)


def test_the_smoothed_loss_of_a_very_rare_label_is_bounded_below():
    bias = tf.one_hot(39_999, 40_000, 1e7, dtype=tf.float64)
    inputs = [39_999], np.zeros([1, 1]), np.zeros([40_000, 1]), bias
    assert LOSSES["batch"](*inputs, label_smoothing=0.1) > 0
