"""Each of the exact loss's three ways to its gradients, over several blocks and chunks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks, collectors, exact, kept_terms
from sampled_seq_loss.projection.logits import Scorer
from tests import reference
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch, run

# The blocks are 0-3, 4-7 and 6-9. The eight tokens make chunks of 3, 3 and 2.
BATCH = make_batch(vocab_size=10).replace(
    labels=np.array([[6, 7, 8, 3], [0, 0, 0, 0], [9, 4, 5, 0]])
)
BY_ROW = np.array([[1, 9, 9], [6, 7, 3], [7, 8, 2]])
SHAPING = {"similarity": "cosine", "temperature": 0.3, "z_loss": 0.05, "exclude": BY_ROW}


@pytest.fixture(autouse=True)
def small_blocks_and_chunks(monkeypatch):
    for name in ("_IN_CACHE", "_LARGE"):
        monkeypatch.setattr(blocks, name, blocks.BlockSize(logits=1, least=4, most=4, multiple=1))
    for name, value in {"_KEPT_BYTES": 3 * 80, "_LEAST_TOKENS": 1, "_LEAST_HIDDEN_SIZE": 1}.items():
        monkeypatch.setattr(kept_terms, name, value)


@pytest.fixture
def products(monkeypatch):
    """Lists the multiplications of each eager product, in units of one `[N, H]` by `[H, 12]`."""
    sizes, product = [], Scorer.product

    def counted(self, a, b, **transposes):
        result = product(self, a, b, **transposes)
        inner = a.shape[0 if transposes.get("transpose_a") else 1]
        sizes.append(inner * result.shape.num_elements() / (8 * 3 * 12))
        return result

    monkeypatch.setattr(Scorer, "product", counted)
    return sizes


def expected_results(**options):
    def mean(*arrays):
        losses = reference.full(BATCH.labels, *arrays, BATCH.weights, **options)
        return losses.sum() / BATCH.weights.sum()

    return [mean(*BATCH.inputs[1:]), *reference.gradients(mean, *BATCH.inputs[1:])]


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("options", [{}, SHAPING | {"label_smoothing": 0.2}], ids=["plain", "all"])
def test_kept_terms_match_numpy(mode, options):
    results = loss_and_gradients(
        mode, ssl.full_softmax_loss, BATCH, weights=BATCH.weights, **options
    )
    assert_all_close(results, expected_results(**options), 1e-7)


def test_a_large_tables_gradient_is_summed_in_place(monkeypatch):
    monkeypatch.setattr(collectors, "SUMMED_FROM", 1)
    monkeypatch.delattr(collectors, "_Accumulator")
    test_kept_terms_match_numpy("graph", {})


def test_a_jacobian_of_kept_terms():
    bias = tf.Variable(BATCH.bias)
    with tf.GradientTape() as tape:
        arguments = BATCH.labels, BATCH.hidden, tf.Variable(BATCH.table), bias
        loss = ssl.full_softmax_loss(*arguments, weights=BATCH.weights) * [2, -3]
    expected = np.outer([2, -3], expected_results()[3])
    assert_all_close([tape.jacobian(loss, bias)], [expected], 1e-7)


@pytest.mark.parametrize("power", [1, 2])
def test_a_model_whose_head_may_change_the_losses(power):
    class Squaring(ssl.SampledSoftmax):
        def loss(self, *args, **options):
            losses, tokens = super().loss(*args, **options)
            return losses**2, tokens

    head = (ssl.SampledSoftmax if power == 1 else Squaring)(10, 10, dtype="float64")
    body = keras.Sequential(
        [keras.Input([None, 3], dtype="float64"), keras.layers.Identity(dtype="float64")]
    )
    model = ssl.SequenceModel(body, head, dtype="float64")
    head.embeddings.assign(BATCH.table)
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    model.train_on_batch(BATCH.hidden, BATCH.labels, BATCH.weights)

    def mean(bias):
        losses = reference.full(*BATCH.inputs[:3], bias, BATCH.real) ** power
        return np.average(losses, weights=BATCH.weights)

    assert_all_close([-head.bias.numpy()], reference.gradients(mean, np.zeros(10)), 1e-6)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_kept_terms_without_a_real_token(mode):
    results = loss_and_gradients(mode, ssl.full_softmax_loss, BATCH, weights=BATCH.weights * 0)
    assert not any(np.any(result) for result in results)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, SHAPING | {"soft_cap": 2.0}], ids=["plain", "all"])
def test_a_frozen_table_in_shards_matches_numpy(mode, options):
    def step(labels, hidden, weights):
        shards = [tf.constant(x) for x in np.split(BATCH.table, [7])]
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            loss = ssl.full_softmax_loss(
                labels, hidden, shards, BATCH.bias, weights=weights, **options
            )
        return loss, tape.gradient(loss, hidden)

    results = run(mode, step, BATCH.labels, BATCH.hidden, BATCH.weights)
    assert_all_close(results, expected_results(**options)[:2], 1e-7)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_frozen_table_still_has_its_gradient_if_it_is_asked_for(mode):
    table, bias = (keras.Variable(x, dtype="float64") for x in BATCH.inputs[2:])
    table.trainable = False

    def step(labels, hidden, weights):
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            loss = ssl.full_softmax_loss(labels, hidden, table, bias, weights=weights)
        return loss, *tape.gradient(loss, [hidden, table, bias])

    results = run(mode, step, BATCH.labels, BATCH.hidden, BATCH.weights)
    assert_all_close(results, expected_results(), 1e-7)


@pytest.mark.parametrize("watched", [1, 3], ids=["frozen", "trained"])
def test_several_labels_with_a_repeat(watched):
    labels = tf.ragged.constant([[6, 7, 6], [0], [9, 4], [5], [2, 3]])
    arrays = BATCH.hidden.reshape(-1, 3)[:5].copy(), BATCH.table, BATCH.bias

    def total(hidden, table, bias):
        pairs = zip(labels.to_list(), hidden, strict=True)
        return sum(reference.several(ids, table @ state + bias) for ids, state in pairs)

    sources = [tf.constant(x) for x in arrays]
    with tf.GradientTape() as tape:
        tape.watch(sources[:watched])
        loss = ssl.full_softmax_loss(labels, *sources, reduction="sum")
    expected = [total(*arrays), *reference.gradients(total, *arrays)[:watched]]
    assert_all_close([loss, *tape.gradient(loss, sources[:watched])], expected, 1e-7)


@pytest.mark.parametrize(
    ("watched", "reduction", "count"),
    [(0, "mean", 1), (1, "none", 2), (3, "mean", 3), (3, "none", 4)],
)
def test_the_number_of_products(watched, reduction, count, products):
    sources = [tf.constant(x) for x in BATCH.inputs[1:]]
    with tf.GradientTape() as tape:
        tape.watch(sources[:watched])
        loss = ssl.full_softmax_loss(
            BATCH.labels, *sources, weights=BATCH.weights, reduction=reduction
        )
    tape.gradient(loss, sources[:watched] or sources)
    assert sum(products) == pytest.approx(count)


def test_a_graph_that_is_differentiated_from_outside_has_every_gradient():
    @tf.function
    def with_inner_tape(hidden, table, bias):
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            return ssl.full_softmax_loss(BATCH.labels, hidden, table, bias, weights=BATCH.weights)

    sources = [tf.constant(x) for x in BATCH.inputs[1:]]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        loss = with_inner_tape(*sources)
    assert_all_close([loss, *tape.gradient(loss, sources)], expected_results(), 1e-7)


def test_a_confident_token_has_a_small_gradient_in_half_precision(monkeypatch):
    monkeypatch.setattr(exact, "_plainly", None)
    table = np.float32(BATCH.table / np.linalg.norm(BATCH.table, axis=1, keepdims=True))
    hidden = tf.cast(table[:4] * 300, tf.bfloat16)

    def slope(hidden):
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            loss = ssl.full_softmax_loss(tf.range(4), hidden, table, reduction="sum")
        return tf.cast(tape.gradient(loss, hidden), tf.float32)

    confident = np.abs(run("eager", slope, hidden)).max(1) < 1e-5
    assert confident.any() and np.abs(run("xla", slope, hidden))[confident].max() < 1e-4
