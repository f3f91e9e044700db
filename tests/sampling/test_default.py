"""The sampler and the sample size that a call gets if it names neither."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.projection.inputs import OutputLayer, pack_inputs
from sampled_seq_loss.sampling import pool
from sampled_seq_loss.sampling.drawing import Sampling, draw
from tests.support import NEGATIVES, SEED, assert_all_close, loss_and_gradients, make_batch, run


def zipfian(vocab_size, shuffled, num_tokens=256):
    """A model that has learned Zipf's law in its rows, with no bias to tell of it."""
    rng = np.random.default_rng(0)
    masses = 1 / np.arange(1, vocab_size + 1)
    table = np.c_[rng.normal(size=[vocab_size, 7]) * 0.3, np.log(masses) - np.log(masses).mean()]
    hidden = np.c_[rng.normal(size=[num_tokens, 7]), np.ones(num_tokens)]
    labels = rng.choice(vocab_size, num_tokens, p=masses / masses.sum())
    order = rng.permutation(vocab_size) if shuffled else np.arange(vocab_size)
    return np.argsort(order)[labels], np.float32(hidden), np.float32(table[order])


def gradient_error(labels, hidden, table, embeddings=None, **options):
    """That of the states' gradient, against NumPy's exact one, as the mean of a few draws."""
    logits = hidden @ table.T
    shares = np.exp(logits - logits.max(1, keepdims=True))
    exact = shares @ table / shares.sum(1, keepdims=True) - table[labels]
    errors, states = [], tf.constant(hidden)
    for seed in range(4):
        with tf.GradientTape() as tape:
            tape.watch(states)
            loss = ssl.sampled_softmax_loss(
                labels, states, embeddings or table, reduction="sum", seed=[seed, 0], **options
            )
        errors.append(np.linalg.norm(tape.gradient(loss, states) - exact) / np.linalg.norm(exact))
    return np.mean(errors)


@pytest.fixture
def small_pool(monkeypatch):
    monkeypatch.setattr(pool, "_MOST_IN_ORDER", 0)
    monkeypatch.setattr(pool, "_SCATTERED", 0)


def test_the_order_of_the_ids_does_not_matter():
    ordered, shuffled = (zipfian(30_000, x) for x in (False, True))
    one, other = (gradient_error(*x, num_sampled=1024) for x in (ordered, shuffled))
    assert other == pytest.approx(one, 0.2)
    by_rank = {"num_sampled": 1024, "sampler": ssl.LogUniformSampler()}
    assert other < 1.3 * gradient_error(*ordered, **by_rank)
    assert other < 0.2 * gradient_error(*shuffled, **by_rank)


@pytest.mark.parametrize("kind", ["large", "computed"])
def test_a_pool_finds_the_frequent_classes_too(kind):
    inputs = zipfian(300_000 if kind == "large" else 30_000, shuffled=True, num_tokens=128)
    computed = ssl.ComputedTable(lambda ids: tf.gather(inputs[2], ids), len(inputs[2]))
    error = gradient_error(*inputs, computed if kind == "computed" else None, num_sampled=1024)
    assert error < 0.7 * gradient_error(*inputs, num_sampled=1024, sampler=ssl.UniformSampler())


def test_two_labels_at_the_ends_of_the_ids_learn_a_half_each():
    bias, optimizer = keras.Variable(np.zeros(2000, "float32")), keras.optimizers.SGD(1.0)

    @tf.function(autograph=False)
    def step(seed):
        with tf.GradientTape() as tape:
            loss = ssl.sampled_softmax_loss(
                [0, 1999], tf.zeros([2, 1]), tf.zeros([2000, 1]), bias, num_sampled=64, seed=seed
            )
        optimizer.apply(tape.gradient(loss, [bias]), [bias])

    optimizer.build([bias])
    for number in range(400):
        step(tf.constant([number, 0]))
    np.testing.assert_allclose(tf.nn.softmax(bias).numpy()[[0, 1999]], 0.5, atol=0.01)


def candidates_of(batch, num_sampled, seed, exclude=None, negatives="batch"):
    layer = OutputLayer(batch.table, batch.bias, "dot", 1.0, None)
    inputs = pack_inputs(batch.labels, batch.hidden, layer, Padding(batch.weights), exclude)
    return draw(*inputs, Sampling(num_sampled, None, negatives, seed), training=True)


@pytest.mark.parametrize("pooled", [False, True])
def test_every_class_has_a_mean_weight_of_one(pooled, request):
    """That is what makes the estimate of Z unbiased. The last run of 23 ids is a short one."""
    if pooled:
        request.getfixturevalue("small_pool")
    batch, trials = make_batch(lengths=(2, 1), vocab_size=23), 4000
    batch = batch.replace(table=batch.table / 2)

    @tf.function(autograph=False)
    def weights(seed):
        found = candidates_of(batch, 3, seed)
        return tf.math.unsorted_segment_sum(found.weights, found.ids, 23)

    drawn = np.array([weights(tf.constant([trial, 0])) for trial in range(trials)])
    errors = drawn.std(0) / np.sqrt(trials)
    assert np.all(np.abs(drawn.mean(0) - 1) < 4 * errors + 1e-9) and errors.max() < 0.15


@pytest.mark.parametrize("pooled", [False, True])
def test_a_drawn_label_has_the_same_count_in_both_roles(pooled, request):
    if pooled:
        request.getfixturevalue("small_pool")
    batch = make_batch(lengths=(9, 9, 9), vocab_size=100)
    found = candidates_of(batch, 20, SEED)
    counts = dict(zip(found.ids[0].numpy(), (found.copies / found.weights)[0].numpy(), strict=True))
    labels = zip(batch.labels.ravel(), found.label_counts.numpy(), strict=True)
    pairs = [(counts[label], count) for label, count in labels if label in counts]
    assert len({count for count, _ in pairs}) > 2
    np.testing.assert_allclose(*zip(*pairs, strict=True))


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("exclude", [[7], [[7], [7], [7]]], ids=["shared", "by row"])
def test_an_excluded_class_does_not_draw_the_scouts(exclude, pooled, request):
    if pooled:
        request.getfixturevalue("small_pool")
    batch = make_batch(vocab_size=40)
    batch.labels[:] = 5
    batch.bias[[5, 7]] = 20, 100
    for seed in range(8):
        assert np.all(candidates_of(batch, 4, [seed, 0], exclude).label_counts == 1)


def test_each_group_has_its_own_draw():
    ids = candidates_of(make_batch(vocab_size=500), 16, SEED, negatives="token").ids.numpy()
    assert len({tuple(row) for row in ids}) == 8


@pytest.mark.parametrize("negatives", ["batch", "sequence"])
def test_a_pool_is_the_same_under_xla(negatives, small_pool):
    batch = make_batch(vocab_size=45)
    options = {"num_sampled": 5, "negatives": negatives, "seed": SEED, "weights": batch.weights}
    eager, compiled = (
        loss_and_gradients(mode, ssl.sampled_softmax_loss, batch, **options)
        for mode in ("eager", "xla")
    )
    assert_all_close(compiled, eager)


@pytest.mark.parametrize("negatives", NEGATIVES)
def test_a_pool_takes_a_batch_of_nothing_but_padding(negatives, small_pool):
    batch = make_batch(vocab_size=45)
    options = {"num_sampled": 5, "negatives": negatives, "weights": batch.weights * 0}
    results = loss_and_gradients("eager", ssl.sampled_softmax_loss, batch, **options)
    assert not any(np.any(x) for x in results)


def test_a_nan_in_a_scout_stays_in_its_own_token():
    batch = make_batch()
    batch.hidden[0, 1] = np.nan
    losses = ssl.sampled_softmax_loss(*batch.inputs, num_sampled=5, reduction="none")
    assert np.argwhere(~np.isfinite(losses)).tolist() == [[0, 1]]


def test_the_scouts_leave_a_towers_state_alone():
    embed, norm = keras.layers.Embedding(100, 3), keras.layers.BatchNormalization(momentum=0.5)
    seen = []

    def rows(ids):
        seen.append(embed(ids))
        return norm(seen[-1], training=True)

    ssl.sampled_softmax_loss([1, 2], tf.ones([2, 3]), ssl.ComputedTable(rows, 100), num_sampled=8)
    assert len(seen) == 2
    np.testing.assert_allclose(norm.moving_mean, np.mean(seen[1], 0) / 2, atol=1e-7)


def rows_in_gradient(mode, vocab_size, num_tokens, **options):
    table = tf.Variable(tf.zeros([vocab_size, 1]))

    def count(labels, hidden):
        with tf.GradientTape() as tape:
            loss = ssl.sampled_softmax_loss(labels, hidden, table, seed=SEED, **options)
        gradient = tape.gradient(loss, table)
        return tf.size(gradient.indices if isinstance(gradient, tf.IndexedSlices) else gradient)

    return int(run(mode, count, np.zeros([1, num_tokens], int), np.ones([1, num_tokens, 1], "f")))


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(("vocab_size", "size"), [(16_384, 16_384), (65_536, 6553)])
def test_the_default_size(mode, vocab_size, size):
    # A class on the border of two strata may come twice, and the label may be a further row.
    assert 0.98 * size < rows_in_gradient(mode, vocab_size, 2) <= size + 1


@pytest.mark.parametrize(
    ("mode", "num_tokens", "size"),
    [("eager", 3, 4096), ("graph", 2200, 4400), ("xla", 2200, 4400), ("eager", 3000, 5500)],
)
def test_the_guided_size_follows_the_tokens(mode, num_tokens, size):
    rows = rows_in_gradient(mode, 16_500, num_tokens, sampler=ssl.GuidedSampler())
    assert rows == size + (num_tokens if mode == "xla" else 1)  # XLA keeps a place for each label.


def test_a_small_vocabulary_gets_the_exact_loss():
    inputs = make_batch().inputs
    assert ssl.sampled_softmax_loss(*inputs) == ssl.full_softmax_loss(*inputs)


def test_nce_stays_nce_in_a_small_vocabulary():
    inputs, options = make_batch(vocab_size=2000).inputs, {"objective": "nce", "seed": SEED}
    by_name = ssl.sampled_softmax_loss(*inputs, num_sampled=1024, **options)
    assert ssl.sampled_softmax_loss(*inputs, **options) == by_name


def test_sampled_values_need_their_size():
    with pytest.raises(ValueError, match=r"With `sampled_values`, `num_sampled` must .* None"):
        ssl.sampled_softmax_loss(*make_batch().inputs, sampled_values=([1], [[1.0]], [1.0]))
