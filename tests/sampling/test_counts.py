"""Counting labels, and what uses the counts: the bias, and the learning and in-batch samplers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import small_models
from tests.support import MODES, SEED, assert_all_close, make_batch, run

ROWS = [[3, 1, 3], [4], [], [3, 2]]
RAGGED = tf.ragged.constant(ROWS)
PADDED = RAGGED.to_tensor(-100)
slices = tf.data.Dataset.from_tensor_slices


@pytest.mark.parametrize(
    "make",
    [
        lambda: slices(PADDED),
        lambda: slices(PADDED).batch(3),
        lambda: slices(RAGGED),
        lambda: slices(RAGGED).batch(3),
        lambda: slices(RAGGED.values),
        lambda: slices(({"text": list("abcd")}, PADDED)).batch(2),
        lambda: slices((PADDED, RAGGED.to_tensor(1), tf.cast(PADDED > 0, tf.float32) * 3)),
        lambda: slices((np.zeros(5), tf.pad(PADDED, [[0, 1], [0, 0]]), [1, 1, 1, 1, 0])).batch(2),
        lambda: slices(tf.reshape(PADDED, [2, 2, 3])).batch(2),
    ],
)
def test_counting_each_form_of_dataset(make):
    assert ssl.count_labels(make(), 6, ignore_class=-100).tolist() == [0, 1, 1, 3, 1, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: slices(PADDED), r"in `dataset` must be whole numbers.*Received: -100\."),
        (lambda: slices([[1]]).repeat(), "must be finite"),
        (lambda: slices({"y": [[1]]}), "must be y, "),
        (lambda: slices(np.eye(6)), "not one-hot"),
        (lambda: ROWS, "must be a tf.data.Dataset"),
    ],
)
def test_errors_of_counting(make, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        ssl.count_labels(make(), 6)


@pytest.mark.parametrize("kind", [ssl.UnigramSampler, ssl.InBatchSampler])
def test_a_layer_that_knows_the_counts_starts_as_a_unigram_model(kind):
    def start(**options):
        head = ssl.SampledSoftmax(4, 2, sampler=kind([6, 0, 3, 0.5]), temperature=0.1, **options)
        return tf.nn.softmax(head.from_config(head.get_config())(tf.zeros([1, 2])))[0]

    assert_all_close([start()], [np.array([6, 0.25, 3, 0.5]) / 9.75], 1e-6)
    assert_all_close([start(bias_initializer="zeros")], [np.full(4, 0.25)])
    assert_all_close(
        [start(bias_initializer=ssl.UnigramBias([1, 2, 3, 4], 0.1))], [np.arange(1, 5) / 10], 1e-6
    )


def test_counts_must_fit_the_layer():
    with pytest.raises(ValueError, match=r"each of the V=4 classes\. Received: 2"):
        ssl.SampledSoftmax(4, sampler=ssl.UnigramSampler([1, 2]))
    with pytest.raises(ValueError, match=r"like the 2 `counts`. Received: shape \(4,\)"):
        ssl.UnigramBias([1, 2])([4])


@pytest.mark.parametrize("mode", MODES)
def test_the_learned_sampler_becomes_the_unigram_sampler_of_its_real_labels(mode):
    batch, sampler = make_batch(), ssl.LearnedUnigramSampler(12)

    def loss(sampler, training=True):
        def compute(labels, lengths, training):
            options = {"lengths": lengths, "training": training, "sampler": sampler, "seed": SEED}
            return ssl.sampled_softmax_loss(labels, *batch.inputs[1:], num_sampled=4, **options)

        return run(mode, compute, batch.labels, batch.lengths, training)

    loss(sampler), loss(sampler, training=False)
    counts = np.bincount(batch.labels[batch.real], minlength=12)
    np.testing.assert_array_equal(sampler.counts, counts)
    assert_all_close([loss(sampler)], [loss(ssl.UnigramSampler(counts))])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ssl.LearnedUnigramSampler(small_models.V),
        lambda: ssl.InBatchSampler(
            np.arange(small_models.V), share=0.5, base=ssl.LogUniformSampler()
        ),
    ],
)
def test_a_loaded_model_goes_on_with_the_same_draws(make, tmp_path):
    data, model = small_models.make_data(), small_models.make_model(sampler=make(), objective="nce")
    model.compile("sgd")
    model.train_on_batch(*data)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for one in (model, loaded):
        one.fit(*data, epochs=2, shuffle=False, verbose=0)
    assert_all_close(loaded.get_weights(), model.get_weights(), 1e-6)


@pytest.mark.parametrize(("share", "num_labels"), [(1.0, 4), (1.0, 9), (0.5, 9)])
def test_the_in_batch_counts_are_true(share, num_labels):
    frequencies = np.array([1, 8, 2, 0.5, 4, 1, 3, 0.5]) / 20
    base = ssl.LogUniformSampler() if share < 1 else None
    sampler, trials = ssl.InBatchSampler(frequencies, share=share, base=base), 3000
    labels = np.random.default_rng(0).choice(8, [trials, num_labels], p=frequencies)

    @tf.function
    def draw(labels, seed):
        return sampler(ssl.SampleRequest(num_sampled=6, vocab_size=8, labels=labels, seed=seed))

    seen, claimed = np.zeros(8), np.zeros(8)
    for trial, row in enumerate(labels):
        ids, label_counts, counts = (x.numpy().ravel() for x in draw(row, np.array([trial, 1])))
        np.add.at(seen, ids[ids >= 0], 1 / trials)
        claimed[ids[ids >= 0]] = counts[ids >= 0]
        assert share < 1 or set(ids) - {-1} <= set(row)
    np.testing.assert_allclose(seen, claimed, atol=0.03)
    np.testing.assert_allclose(label_counts, claimed[row])


def test_in_batch_negatives_do_not_fall_into_step_with_the_time_axis():
    labels, sampler = np.tile(np.arange(8), 256), ssl.InBatchSampler(np.ones(600))
    ids = sampler(ssl.SampleRequest(num_sampled=256, vocab_size=600, labels=labels, seed=SEED))[0]
    assert set(ids.numpy().ravel()) == {-1, *range(8)}


def test_a_base_that_would_draw_nothing_is_refused():
    with pytest.raises(ValueError, match="`share` must be below 1"):
        ssl.InBatchSampler([1, 2], base=ssl.UniformSampler())


def test_without_counts_nce_starts_from_normalised_logits():
    head = ssl.SampledSoftmax(4, 2, objective="nce", temperature=0.1)
    assert_all_close([tf.exp(head(tf.zeros([1, 2])))[0]], [np.full(4, 0.25)], 1e-6)


def test_in_batch_negatives_are_a_corrected_softmax_over_the_labels():
    batch, counts = make_batch(), np.arange(1.0, 13)
    options = {"lengths": batch.lengths, "sampler": ssl.InBatchSampler(counts)}
    loss = ssl.sampled_softmax_loss(*batch.inputs, num_sampled=10, **options)
    classes, labels = np.unique(batch.labels[batch.real], return_inverse=True)
    logits = batch.hidden[batch.real] @ batch.table.T + batch.bias
    logits -= np.log(1 - (1 - counts / counts.sum()) ** len(labels))
    assert loss.numpy() == pytest.approx(
        small_models.numpy_losses(logits[:, classes], labels).mean()
    )
