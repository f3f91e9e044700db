"""The library asks nothing of a table beyond the `Table` protocol."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import inputs
from tests.support import SEED, assert_all_close, make_batch

BATCH = make_batch()
FEATURES = np.random.default_rng(1).normal(size=(12, 2))
CALLS = {
    "sampled": functools.partial(ssl.sampled_softmax_loss, BATCH.labels, num_sampled=5, seed=SEED),
    "exact": functools.partial(ssl.full_softmax_loss, BATCH.labels),
    "ranks": functools.partial(ssl.label_ranks, BATCH.labels),
    "top_k": lambda *args: ssl.top_k(*args, k=3).values,
    "shortlist": lambda *args: ssl.top_k(*args, k=3, shortlist=[4, 7, 9], num_frequent=2).values,
}


class RowsFromFeatures:
    vocab_size, hidden_size, dtype = 12, 3, tf.float64

    def __init__(self, kernel):
        self.kernel = kernel

    @property
    def shards(self):
        return [self.read(tf.range(12), self.dtype)[0]]

    def read(self, ids, dtype):
        return tf.gather(FEATURES, ids) @ self.kernel, tf.zeros_like(ids, dtype)

    def whole_bias(self, dtype):
        return tf.zeros([12], dtype)


@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_computed_table_gives_the_results_of_its_stored_rows(call, monkeypatch):
    kernel = tf.Variable(BATCH.table[:2])

    def result_and_gradient(make_table):
        with tf.GradientTape() as tape:
            result = call(BATCH.hidden, make_table())
        return result, tape.gradient(result, kernel, unconnected_gradients="zero")

    expected = result_and_gradient(lambda: tf.constant(FEATURES) @ kernel)
    monkeypatch.setattr(inputs, "read_table", lambda embeddings, *_: embeddings)
    assert_all_close(result_and_gradient(lambda: RowsFromFeatures(kernel)), expected)
