"""A `ComputedTable` gives the results of its stored rows, and computes only those it needs."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import computed
from tests.support import SEED, assert_all_close, make_batch

BATCH = make_batch()
FEATURES = np.random.default_rng(1).normal(size=(12, 2))
sampled = functools.partial(ssl.sampled_softmax_loss, BATCH.labels, num_sampled=5, seed=SEED)


def decoded(hidden, *table):
    return ssl.decode(
        lambda ids, state: (hidden[:, 0], state), [0, 1, 2], None, *table, max_length=2
    ).scores


CALLS = {
    "sampled": sampled,
    "exact": functools.partial(ssl.full_softmax_loss, BATCH.labels),
    "ranks": functools.partial(ssl.label_ranks, BATCH.labels),
    "top_k": lambda *args: ssl.top_k(*args, k=3).values,
    "shortlist": lambda *args: ssl.top_k(*args, k=3, shortlist=[4, 7, 9], num_frequent=2).values,
    "decode": decoded,
}
CASES = [(name, "eager") for name in CALLS] + [
    (name, mode) for name in ("sampled", "exact") for mode in ("graph", "xla")
]


@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")
@pytest.mark.parametrize(("name", "mode"), CASES)
def test_it_gives_the_results_and_gradients_of_its_stored_rows(name, mode, monkeypatch):
    monkeypatch.setattr(computed, "_IDS_PER_CALL", 5)
    kernel, bias = tf.Variable(BATCH.table[:2]), tf.Variable(BATCH.bias)

    def run(make_table):
        with tf.GradientTape() as tape:
            result = CALLS[name](tf.constant(BATCH.hidden), make_table(), bias)
        gradients = tape.gradient(result, [kernel, bias], unconnected_gradients="zero")
        return result, *map(tf.convert_to_tensor, gradients)

    table = ssl.ComputedTable(lambda ids: tf.gather(FEATURES, ids) @ kernel, 12)
    traced = tf.function(run, autograph=False, jit_compile=mode == "xla")
    found = (run if mode == "eager" else traced)(lambda: table)
    assert_all_close(found, run(lambda: tf.constant(FEATURES) @ kernel))


@pytest.mark.parametrize("rows", [ssl.ComputedTable.rows, computed.constant_rows])
def test_the_rows_come_in_bounded_calls(rows, monkeypatch):
    monkeypatch.setattr(computed, "_IDS_PER_CALL", 5)
    sizes = []

    def function(ids):
        sizes.append(len(ids))
        return tf.gather(FEATURES[:11], ids)

    np.testing.assert_array_equal(rows(ssl.ComputedTable(function, 11)), FEATURES[:11])
    assert max(sizes) <= 5


def test_a_sampled_loss_calls_it_on_a_pool_and_then_on_the_distinct_labels_and_candidates():
    calls = []

    def function(ids):
        calls.append(ids.numpy().tolist())
        return tf.cast(ids[:, None] % [2, 3, 5], tf.float64)

    sampled(BATCH.hidden, ssl.ComputedTable(function, 10**9))
    pool, ids = calls
    assert len(pool) <= BATCH.labels.size + 1 + 4 * 5
    assert len(ids) == len(set(ids)) <= len(np.unique(BATCH.labels)) + 5
    assert set(ids) > set(BATCH.labels.ravel())


def test_the_report_is_that_of_the_stored_rows():
    table = ssl.ComputedTable(lambda ids: tf.gather(BATCH.table, ids), 12)
    found, expected = (
        ssl.sampling_report(BATCH.labels, BATCH.hidden, x, num_sampled=[4], seed=SEED).rows[0]
        for x in (table, BATCH.table)
    )
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda ids: tf.zeros([len(ids), 4]), {}, r"width, H=3\. Received: shape \(\d+, 4\)"),
        (lambda ids: tf.zeros([1, 3]), {}, r"\[n, H\] floats.* Received: 1 rows for \d+ ids"),
        (lambda ids: ids[:, None] * [1, 1, 1], {}, r"\[n, H\] floats.* Received: int32"),
        (tf.identity, {"sampler": ssl.GuidedSampler()}, "must not be a GuidedSampler"),
        (tf.identity, {"bias": tf.zeros([5])}, r"bias \(5,\) and embeddings \(12, 3\)"),
    ],
)
def test_bad_tables_are_refused(function, options, message):
    with pytest.raises(ValueError, match=message):
        sampled(BATCH.hidden, ssl.ComputedTable(function, 12), **options)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="`function` must be callable"):
        ssl.ComputedTable(BATCH.table, 12)
    with pytest.raises(ValueError, match="`vocab_size` must be at most"):
        ssl.ComputedTable(tf.identity, 10**12)
