import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import SEED, loss_and_gradients, make_batch


def cosine(one, other):
    return np.vdot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)


@pytest.mark.parametrize("negatives", ["batch", "sequence"])
def test_the_figures(negatives):
    batch, ids = make_batch(), np.array([[2, 7, 7, 10], [0, 1, 2, 3], [9, 4, 6, 4]])
    counts = np.linspace(0.2, 0.9, 12)

    def sampler(request):
        drawn = ids[: int(request.num_groups)]
        return drawn, counts[request.labels], counts[drawn]

    options = {"weights": batch.weights, "sampler": sampler, "negatives": negatives, "seed": SEED}
    shards = [tf.Variable(batch.table[:5]), tf.Variable(batch.table[5:], trainable=False)]
    report = ssl.sampling_report(
        *batch.inputs[:2], shards, batch.bias, num_sampled=[12, 4], **options
    )
    exact = loss_and_gradients("eager", ssl.full_softmax_loss, batch, weights=batch.weights)
    sampled = loss_and_gradients("eager", ssl.sampled_softmax_loss, batch, num_sampled=4, **options)
    probabilities = tf.nn.softmax(batch.hidden @ batch.table.T + batch.bias).numpy()
    covered = [
        probabilities[row, step, list({label, *ids[row * (negatives == "sequence")]})].sum()
        for (row, step), label in np.ndenumerate(batch.labels)
    ]
    coverage = np.average(covered, weights=batch.weights.ravel())
    assert report.exact_loss == pytest.approx(exact[0])
    assert report.rows[0] == pytest.approx(
        (4, sampled[0], coverage, *map(cosine, sampled[1:3], exact[1:3]))
    )
    assert report.rows[1] == pytest.approx((12, exact[0], 1, 1, 1))
    assert f"{coverage:.1%}" in str(report)


@pytest.mark.parametrize(
    ("vocab_size", "options", "size"),
    [
        (16_384, {}, 16_384),
        (16_385, {}, 4096),
        (54_543, {}, 5454),
        (100_000, {}, 8192),
        (20_000, {"negatives": "sequence"}, 1024),
    ],
)
def test_none_measures_the_default_size(vocab_size, options, size):
    inputs = [[3, 1]], tf.ones([1, 2, 1]), tf.ones([vocab_size, 1])
    assert ssl.sampling_report(*inputs, num_sampled=None, **options).rows[0].num_sampled == size


def test_the_advice_follows_the_gradient():
    # Each state splits its probability between its label and a rival with a high id.
    table = np.zeros([1000, 8], np.float32)
    table[:4, :4] = table[-4:, :4] = np.eye(4) * 12
    table[-4:, 4:] = np.eye(4) * 12
    inputs = np.arange(4), np.eye(4, 8, dtype=np.float32), table
    options = {"num_sampled": [16, 32], "sampler": ssl.LogUniformSampler()}
    assert "Even num_sampled=32" in ssl.sampling_report(*inputs, **options).advice[0]
    report = ssl.sampling_report(*inputs, **options, likely=np.arange(996, 1000))
    assert "num_sampled=16 is enough" in report.advice[0]


def test_a_table_of_zeros_proves_no_size_enough():
    report = ssl.sampling_report([0, 1], tf.ones([2, 3]), tf.zeros([50, 3]), num_sampled=4)
    assert "is zero" in report.advice[-1]


def test_it_teaches_a_sampler_nothing():
    sampler = ssl.LearnedUnigramSampler(12)
    ssl.sampling_report(*make_batch().inputs, num_sampled=4, sampler=sampler)
    assert not sampler.counts.numpy().any()


def test_errors():
    batch = make_batch()
    with pytest.raises(ValueError, match="nothing but padding"):
        ssl.sampling_report(*batch.inputs, weights=0)
    with pytest.raises(ValueError, match=r"`num_sampled` must be an int.*\[\]"):
        ssl.sampling_report(*batch.inputs, num_sampled=[])
    with pytest.raises(ValueError, match="a loss of nan"):
        ssl.sampling_report(*batch.replace(hidden=batch.hidden * np.nan).inputs)
    with pytest.raises(RuntimeError, match="eagerly"):
        tf.function(lambda: ssl.sampling_report(*batch.inputs), autograph=False)()


@pytest.mark.parametrize(("repeats", "warned"), [(1, False), (4, True)])
def test_labels_in_bursts_are_reported_for_the_in_batch_sampler(repeats, warned):
    rng = np.random.default_rng(0)
    labels = np.repeat(rng.integers(2000, size=200 // repeats), repeats)
    inputs = labels, rng.normal(size=(200, 2)), rng.normal(size=(2000, 2))
    sampler = ssl.InBatchSampler(np.ones(2000))
    report = ssl.sampling_report(*inputs, num_sampled=200, sampler=sampler)
    assert any("come in bursts" in line for line in report.advice) == warned
