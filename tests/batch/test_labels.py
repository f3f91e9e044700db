"""Several true classes a step, and the two objectives."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference, small_models
from tests.support import (
    MODES,
    NEGATIVES,
    SEED,
    assert_all_close,
    loss_and_gradients,
    make_batch,
    make_draw,
)

COUNTS = np.random.default_rng(5).uniform(0.05, 1.5, 12)


def several_batch():
    """One to three classes a step, with the padding anywhere among them."""
    rng, batch = np.random.default_rng(2), make_batch()
    labels = np.array([rng.permutation(12)[:3] for _ in range(12)]).reshape(3, 4, 3)
    labels[rng.random(labels.shape) < 0.3] = -1
    labels[0, 1], labels[0, 2] = -1, [-1, 7, -1]
    return batch.replace(labels=labels)


def expected(batch, ids=None, negatives="batch", objective="softmax"):
    def mean(hidden, table, bias):
        losses, weights = [], []
        for row, step in np.argwhere(batch.real & (batch.labels >= 0).any(-1)):
            draw = {"batch": (), "sequence": row, "timestep": step, "token": (row, step)}[negatives]
            classes = [label for label in batch.labels[row, step] if label >= 0]
            z, drawn = table @ hidden[row, step] + bias, None if ids is None else ids[draw]
            losses.append(reference.several(classes, z, drawn, COUNTS, objective))
            weights.append(batch.weights[row, step])
        return np.average(losses, weights=weights)

    return [mean(*batch.inputs[1:]), *reference.gradients(mean, *batch.inputs[1:])]


@pytest.mark.parametrize("mode", MODES)
def test_the_exact_loss_is_the_mean_over_the_real_labels(mode):
    batch = several_batch()
    options = {"weights": batch.weights, "ignore_class": -1}
    results = loss_and_gradients(mode, ssl.full_softmax_loss, batch, **options)
    assert_all_close(results, expected(batch), 1e-7)


@pytest.mark.parametrize("objective", ["softmax", "nce"])
@pytest.mark.parametrize(
    ("mode", "negatives"),
    [*(("eager", x) for x in NEGATIVES), ("graph", "batch"), ("xla", "sequence")],
)
def test_the_sampled_objectives(mode, negatives, objective):
    batch, ids = several_batch(), make_draw(make_batch(), negatives)[0]
    results = loss_and_gradients(
        mode,
        ssl.sampled_softmax_loss,
        batch,
        num_sampled=6,
        negatives=negatives,
        objective=objective,
        sampled_values=(ids, COUNTS[batch.labels], COUNTS[ids]),
        weights=batch.weights,
        ignore_class=-1,
    )
    assert_all_close(results, expected(batch, ids, negatives, objective), 1e-7)


@pytest.mark.parametrize(
    ("objective", "theirs", "width", "implementation"),
    [
        ("softmax", tf.nn.sampled_softmax_loss, 3, "fused"),
        ("nce", tf.nn.nce_loss, 3, "fused"),
        ("nce", tf.nn.nce_loss, 1, "fused"),
        ("nce", tf.nn.nce_loss, 1, "tf.nn"),
    ],
)
def test_against_tensorflow(objective, theirs, width, implementation):
    batch = make_batch(lengths=[1] * 5, dtype=np.float32)
    labels = (np.arange(5)[:, None] + np.array([0, 4, 7])[:width]) % 12
    batch, ids = batch.replace(labels=labels, hidden=batch.hidden[:, 0]), np.array([4, 0, 9, 2])
    values = ids, COUNTS[labels].astype(np.float32), COUNTS[ids].astype(np.float32)

    def baseline(labels, hidden, table, bias):
        return tf.reduce_mean(theirs(table, bias, labels, hidden, 4, 12, width, values))

    options = {"objective": objective, "implementation": implementation, "sampled_values": values}
    ours = loss_and_gradients("eager", ssl.sampled_softmax_loss, batch, num_sampled=4, **options)
    assert_all_close(ours, loss_and_gradients("eager", baseline, batch), 1e-5)


@pytest.mark.parametrize("form", ["padded", "ragged", "ragged in time too"])
def test_each_form_of_labels(form):
    batch, rows = make_batch(lengths=[1, 1]), [[1, 4, 6], [2]]
    labels, hidden = {
        "padded": ([[1, 4, 6], [2, -1, -1]], batch.hidden[:, 0]),
        "ragged": (tf.ragged.constant(rows), batch.hidden[:, 0]),
        "ragged in time too": (tf.ragged.constant([[row] for row in rows]), batch.hidden),
    }[form]
    z = batch.hidden[:, 0] @ batch.table.T + batch.bias
    arguments = labels, hidden, batch.table, batch.bias
    mean = np.mean([reference.several(*pair) for pair in zip(rows, z, strict=True)])
    assert ssl.full_softmax_loss(*arguments, ignore_class=-1).numpy() == pytest.approx(mean)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_a_padded_axis_of_one_real_label_changes_nothing(smoothing):
    batch = make_batch()
    wide = batch.replace(labels=np.stack([np.full([3, 4], -1), batch.labels], -1))
    options = {"num_sampled": 5, "seed": SEED, "ignore_class": -1, "label_smoothing": smoothing}
    results = [
        loss_and_gradients("eager", ssl.sampled_softmax_loss, x, **options) for x in (batch, wide)
    ]
    assert_all_close(*results)


@pytest.mark.parametrize("mode", MODES)
def test_a_repeated_label_is_no_rival_of_itself(mode):
    batch = several_batch()
    batch.labels[0, 0], batch.labels[2, 1] = [2, 2, 2], [5, 0, 5]
    options = {"weights": batch.weights, "ignore_class": -1, "likely": np.arange(12)}
    results = loss_and_gradients(mode, ssl.sampled_softmax_loss, batch, num_sampled=0, **options)
    assert_all_close(results, expected(batch), 1e-7)


def test_nce_learns_normalised_log_probabilities():
    labels, bias = np.repeat(np.arange(6), [20, 10, 5, 3, 1, 1]), tf.Variable(tf.zeros([6]))
    optimizer = ssl.RowAdam(keras.optimizers.schedules.CosineDecay(0.2, 600))

    @tf.function
    def step(seed):
        with tf.GradientTape() as tape:
            inputs = labels, tf.zeros([40, 1]), tf.zeros([6, 1]), bias
            loss = ssl.sampled_softmax_loss(
                *inputs, num_sampled=3, objective="nce", seed=seed, negatives="token"
            )
        optimizer.apply([tape.gradient(loss, bias)], [bias])

    for number in range(600):
        step(tf.constant([0, number]))
    np.testing.assert_allclose(np.exp(bias), np.bincount(labels) / 40, rtol=0.1)


def test_a_model_evaluates_several_labels():
    (x, y), model = (
        small_models.make_data(),
        small_models.make_model(ignore_class=0, objective="nce"),
    )
    labels = np.stack([y, np.where(y == 17, 5, 0)], -1)
    model.compile("sgd", metrics=["perplexity", "accuracy"])
    model.fit(x, labels, verbose=0)
    logits, shares = small_models.numpy_logits(model, x), (labels > 0)[y > 0]
    losses = np.stack([small_models.numpy_losses(logits, labels[..., k]) for k in range(2)], -1)
    loss, accuracy = (
        np.average(values[y > 0], 1, shares).mean()
        for values in (losses, logits.argmax(-1)[..., None] == labels)
    )
    assert model.evaluate(x, labels, verbose=0) == pytest.approx(
        [loss, np.exp(loss), accuracy], 1e-5
    )


@pytest.mark.parametrize(
    ("labels", "options", "error", "message"),
    [
        ([[1, 2], [3, 12]], {}, tf.errors.InvalidArgumentError, "Received: 12 at row 1"),
        ([[1, 2], [3, 4]], {"exclude": [4]}, tf.errors.InvalidArgumentError, "4 at row 1"),
        (np.eye(2, 12), {}, ValueError, "not one-hot or multi-hot"),
        ([1, 2], {"objective": "hinge"}, ValueError, "`objective` must be one of"),
        ([1, 2], {"objective": "nce", "label_smoothing": 0.1}, ValueError, "must be 0"),
    ],
)
def test_errors(labels, options, error, message):
    with pytest.raises(error, match=message):
        ssl.sampled_softmax_loss(
            labels, tf.ones([2, 3]), tf.ones([12, 3]), num_sampled=4, **options
        )
