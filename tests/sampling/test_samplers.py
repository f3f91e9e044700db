import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import (
    LOSSES,
    MODES,
    NEGATIVES,
    assert_all_close,
    loss_and_gradients,
    make_batch,
    run,
)

COUNTS = np.random.default_rng(0).permutation(np.r_[0, 0, 3000 // np.arange(1, 39) ** 2])
SAMPLERS = {
    "log-uniform": ssl.LogUniformSampler(),
    "uniform": ssl.UniformSampler(),
    "unigram": ssl.UnigramSampler(COUNTS),
}


def draw(sampler, num_sampled, vocab_size, num_groups=1, mode="eager", labels=None):
    labels = np.arange(vocab_size) if labels is None else labels
    sizes = {"num_sampled": num_sampled, "vocab_size": vocab_size, "num_groups": num_groups}
    parts = run(
        mode, lambda seed: sampler(ssl.SampleRequest(labels=labels, seed=seed, **sizes)), [5, 6]
    )
    return [part.numpy() for part in parts]


@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("num_sampled", [1, 12, 39])
def test_expected_counts_are_the_observed_frequencies(mode, name, num_sampled):
    draws = 20_000
    ids, expected, sampled_counts = draw(SAMPLERS[name], num_sampled, 40, draws, mode)
    observed = np.bincount(ids.ravel(), minlength=40) / draws
    assert np.all(np.abs(observed - expected) < 4.5 * np.sqrt(expected / draws))
    assert expected.sum() == pytest.approx(num_sampled)
    np.testing.assert_allclose(sampled_counts, expected[ids])


@pytest.mark.parametrize(
    ("sampler", "masses"),
    [
        (ssl.LogUniformSampler(), np.log(np.arange(2, 42) / np.arange(1, 41))),
        (ssl.UniformSampler(), np.ones(40)),
        (ssl.UnigramSampler(COUNTS), np.maximum(COUNTS, 0.5) ** 0.75),
        (ssl.UnigramSampler(COUNTS, power=0), np.ones(40)),
    ],
)
def test_one_draw_follows_the_stated_distribution(sampler, masses):
    np.testing.assert_allclose(draw(sampler, 1, 40)[1], masses / masses.sum())


def test_a_frequent_class_is_drawn_exactly_once():
    ids = draw(SAMPLERS["unigram"], 12, 40, 100)[0]
    assert ((ids == COUNTS.argmax()).sum(1) == 1).all()


def test_every_id_of_a_huge_vocabulary_can_be_drawn():
    # float32 arithmetic would reach only multiples of 64 at this size.
    for sampler in (ssl.LogUniformSampler(), ssl.UniformSampler()):
        ids = draw(sampler, 1000, 2**31 - 1, 50, labels=[0])[0]
        assert len(set(ids[ids > 2**30] % 64)) == 64
        assert ids.min() >= 0


def test_unigram_compiles_without_comparing_every_pair():
    sampler, sizes = (
        ssl.UnigramSampler(np.arange(100_000)),
        {"num_sampled": 77, "vocab_size": 100_000},
    )
    compiled = tf.function(
        lambda seed: sampler(ssl.SampleRequest(labels=[0], seed=seed, **sizes)), jit_compile=True
    )
    program = compiled.experimental_get_compiler_ir(tf.constant([1, 2]))(stage="hlo")
    assert "100000]" in program and "77,100000" not in program and "100000,77" not in program


def test_a_label_with_a_count_of_zero_is_still_learned():
    bias = tf.Variable(tf.zeros([40]))
    with tf.GradientTape() as tape:
        inputs = [COUNTS.argmin()], tf.zeros([1, 1]), tf.zeros([40, 1]), bias
        loss = LOSSES["batch"](*inputs, sampler=SAMPLERS["unigram"])
    assert tf.convert_to_tensor(tape.gradient(loss, bias))[COUNTS.argmin()] < -0.01


@pytest.mark.parametrize("negatives", NEGATIVES)
def test_a_sampler_of_your_own_sees_the_groups(negatives):
    batch, seen = make_batch(lengths=(3, 0, 2)), []

    def sampler(request):
        seen.append(request)
        return ssl.UniformSampler()(request)

    LOSSES[negatives](*batch.inputs, lengths=batch.lengths, sampler=sampler)
    groups = {
        "batch": [0, 0, 0, 0, 0],
        "sequence": [0, 0, 0, 1, 1],
        "timestep": [0, 1, 2, 0, 1],
        "token": [0, 1, 2, 3, 4],
    }[negatives]
    (request,) = seen
    assert request.groups.numpy().tolist() == groups
    assert request.num_groups == max(groups) + 1
    assert request.labels.numpy().tolist() == batch.labels[batch.real].tolist()
    assert request.embeddings is batch.table


@pytest.mark.parametrize("mode", MODES)
def test_per_token_a_draw_belongs_to_the_token_of_the_same_index(mode):
    batch = make_batch()

    def hardest(request):
        ids = tf.math.top_k(tf.matmul(request.hidden, batch.table, transpose_b=True), 5).indices
        return ids, tf.ones_like(request.labels), tf.ones_like(ids)

    def loss(lengths):
        return LOSSES["token"](*batch.inputs, lengths=lengths, sampler=hardest)

    ids = np.argsort(-batch.hidden @ batch.table.T)[..., :5]
    values = ids, np.ones(batch.labels.shape), np.ones(ids.shape)
    expected = reference.sampled(*batch.inputs, batch.real, values, "token").sum() / 8
    assert float(run(mode, loss, batch.lengths)) == pytest.approx(expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_sampler_may_follow_the_hidden_states(mode):
    batch = make_batch()

    def sampler(request):
        means = tf.math.unsorted_segment_sum(request.hidden, request.groups, request.num_groups)
        log_q = tf.nn.log_softmax(0.1 * tf.matmul(means, request.embeddings, transpose_b=True))
        ids = tf.math.top_k(log_q, request.num_sampled).indices
        counts = tf.exp(log_q) * request.num_sampled
        true = tf.gather_nd(counts, tf.stack([request.groups, request.labels], 1))
        return ids, true, tf.gather(counts, ids, batch_dims=1)

    def loss(lengths):
        return LOSSES["sequence"](*batch.inputs, lengths=lengths, sampler=sampler)

    assert float(run(mode, loss, batch.lengths)) == pytest.approx(float(loss(batch.lengths)))

    # The same draw in NumPy. It is a constant, so no gradient flows through its counts.
    scores = np.exp(0.1 * (batch.hidden * batch.real[..., None]).sum(1) @ batch.table.T)
    ids, counts = np.argsort(-scores)[:, :5], 5 * scores / scores.sum(1, keepdims=True)
    values = ids, *(np.take_along_axis(counts, x, 1) for x in (batch.labels, ids))

    def expected(*arrays):
        return reference.sampled(batch.labels, *arrays, batch.real, values, "sequence").sum() / 8

    actual = loss_and_gradients(
        mode, LOSSES["sequence"], batch, lengths=batch.lengths, sampler=sampler
    )
    arrays = batch.inputs[1:]
    assert_all_close(actual, [expected(*arrays), *reference.gradients(expected, *arrays)], 1e-7)


@pytest.mark.parametrize(
    ("counts", "power", "error", "message"),
    [
        ([1, -2], 1, ValueError, "not negative. Received: -2.0 for id 1"),
        ([1, np.nan], 1, ValueError, "nan for id 1"),
        ([0, 0], 1, ValueError, "a positive entry"),
        ([[1]], 1, ValueError, r"must be \[V\]. Received: shape \(1, 1\)"),
        ({"the": 5}, 1, TypeError, "indexed by id.*dict"),
        ([1, 2], -1, ValueError, "`power`.*-1"),
        ([1, 1e9], 10, ValueError, "orders of magnitude"),
        ([1, 2, 3], 1, ValueError, "each of the V=12 classes. Received: 3"),
    ],
)
def test_bad_counts(counts, power, error, message):
    with pytest.raises(error, match=message):
        LOSSES["batch"](*make_batch().inputs, sampler=ssl.UnigramSampler(counts, power))
