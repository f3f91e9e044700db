"""Candidates that the caller chooses: `likely`, and the parts of a corpus."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference, small_models
from tests.support import (
    NEGATIVES,
    SEED,
    assert_all_close,
    loss_and_gradients,
    make_batch,
    make_draw,
)

LIKELY = np.array([[7, 3, -1, 7], [-1, -1, -1, -1], [10, 0, 6, 2]])


def expected(batch, values, negatives, likely):
    """A likely class counts once, with no correction, whether it is drawn or a label or neither."""
    ids, label_counts, counts = values

    def mean(hidden, table, bias):
        total = 0
        for row, step in np.argwhere(batch.real):
            draw = {"batch": (), "sequence": row, "timestep": step, "token": (row, step)}[negatives]
            rows = [row] if negatives in ("sequence", "token") else batch.real.any(1)
            certain, label = set(likely[rows].ravel()) - {-1}, batch.labels[row, step]
            z = table @ hidden[row, step] + bias
            true = z[label] - (0 if label in certain else np.log(label_counts[row, step]))
            drawn = (z[ids[draw]] - np.log(counts[draw]))[~np.isin(ids[draw], [label, *certain])]
            others = [*z[list(certain - {label})], *drawn]
            total += (reference.log_sum_exp([true, *others]) - true) * batch.weights[row, step]
        return total / batch.weights.sum()

    return [mean(*batch.inputs[1:]), *reference.gradients(mean, *batch.inputs[1:])]


@pytest.mark.parametrize(
    ("mode", "negatives"),
    [
        *(("eager", x) for x in NEGATIVES),
        ("graph", "sequence"),
        ("xla", "batch"),
        ("xla", "sequence"),
    ],
)
def test_loss_and_gradients(mode, negatives):
    batch = make_batch(lengths=(4, 1, 3, 0))
    values, likely = make_draw(batch, negatives), np.r_[LIKELY, [[1, 4, 5, 8]]]
    options = {"sampled_values": values, "negatives": negatives, "weights": batch.weights}
    results = loss_and_gradients(
        mode, ssl.sampled_softmax_loss, batch, num_sampled=6, likely=likely, **options
    )
    assert_all_close(results, expected(batch, values, negatives, likely), 1e-7)


@pytest.mark.parametrize("negatives", ["batch", "sequence"])
def test_every_form_gives_the_same(negatives):
    def loss(likely):
        options = {"num_sampled": 3, "seed": SEED, "negatives": negatives, "likely": likely}
        return ssl.sampled_softmax_loss(*make_batch().inputs, **options)

    ragged = tf.ragged.constant([[3, 7], [], [10, 0, 6, 2]])
    others = ragged, LIKELY.reshape(3, 2, 2), LIKELY.astype(np.float32)
    assert_all_close(map(loss, others), [loss(LIKELY)] * 3)
    assert_all_close([loss([3, 7]), loss(np.zeros([3, 0], int))], [loss([[3, 7]] * 3), loss(None)])


def test_the_estimate_of_the_other_classes_mass_stays_unbiased():
    batch, size = make_batch(lengths=[1]), 20000
    inputs = np.full([size], 3), np.repeat(batch.hidden[0], size, 0), batch.table, batch.bias
    losses = ssl.sampled_softmax_loss(
        *inputs, num_sampled=3, likely=[3, 1, 9], negatives="token", seed=SEED, reduction="none"
    )
    masses = np.exp(batch.table @ batch.hidden[0, 0] + batch.bias)
    assert np.expm1(losses).mean() == pytest.approx(masses.sum() / masses[3] - 1, rel=0.02)


def test_a_part_trains_on_the_softmax_of_its_own_classes():
    batch = make_batch(lengths=[3] * 4)
    parts = ssl.partition_corpus(batch.labels, 5)
    assert len(parts) > 1
    for rows, classes in parts:
        labels, hidden, table = batch.labels[rows], batch.hidden[rows], tf.Variable(batch.table)
        with tf.GradientTape() as tape:
            loss = ssl.sampled_softmax_loss(labels, hidden, table, num_sampled=0, likely=classes)
        logits = hidden @ batch.table[classes].T
        assert loss.numpy() == pytest.approx(
            small_models.numpy_losses(logits, classes.searchsorted(labels)).mean()
        )
        assert sorted(tape.gradient(loss, table).indices.numpy()) == classes.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_parts_cover_the_corpus_and_are_as_long_as_they_can_be(seed):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(30, size=rng.integers(6)).tolist() for _ in range(60)]
    ragged = tf.ragged.constant(rows)
    parts = ssl.partition_corpus(rows, 12, ignore_class=0)
    assert [row for part, _ in parts for row in rows[part]] == rows
    for part, classes in parts:
        assert classes.tolist() == sorted(set().union(*rows[part]) - {0})
        assert len(classes) <= 12
        assert part.stop == 60 or len({*classes, *rows[part.stop]} - {0}) > 12
    for form in (ragged, ragged.to_tensor(), tf.data.Dataset.from_tensor_slices(ragged)):
        np.testing.assert_equal(ssl.partition_corpus(form, 12, ignore_class=0), parts)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[1], [1, 2, 3]], "Received: 3 at row 1"),
        ([[1, -100]], "-100 at row 0"),
        ([1.5], "integer ids"),
        ([[[1, 2], [3]]], "a nested list at row 0"),
    ],
)
def test_errors_of_the_partition(labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ssl.partition_corpus(labels, 2)


@pytest.mark.parametrize(
    ("likely", "message"),
    [
        ([[1], [12], [2]], "Received: 12 at row 1"),
        ([[1], [2]], "Received: 2 rows"),
        (None, "1 or more"),
    ],
)
def test_errors(likely, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        ssl.sampled_softmax_loss(*make_batch().inputs, num_sampled=0, likely=likely)


def test_under_xla_a_bad_id_spoils_its_row():
    def loss():
        options = {"negatives": "sequence", "reduction": "per_sequence", "likely": [[1], [12], [2]]}
        return ssl.sampled_softmax_loss(*make_batch().inputs, num_sampled=3, **options)

    assert np.isnan(tf.function(loss, jit_compile=True)()).tolist() == [False, True, False]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_model_trains_with_its_likely_classes_and_keeps_them(jit_compile, tmp_path):
    (x, y), plain = small_models.make_data(), small_models.make_model(num_sampled=0, ignore_class=0)
    # Every class is likely, so the sampled loss is the exact one.
    table = np.tile(np.arange(small_models.V), [small_models.V, 1])
    lookup = keras.layers.Embedding(*table.shape, weights=[table], trainable=False)
    ssl.SequenceModel(plain.body, plain.head, likely=lookup).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile("sgd", jit_compile=jit_compile)
    exact = small_models.numpy_losses(small_models.numpy_logits(model, x), y)[y > 0].mean()
    assert model.train_on_batch(x, y) == pytest.approx(exact, 1e-5)
    assert np.isfinite(model.test_on_batch(x, y))
    np.testing.assert_array_equal(model.likely.embeddings, table)
