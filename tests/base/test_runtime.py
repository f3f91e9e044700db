import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.base.runtime import current_runtime
from tests.support import MODES, run


def count_below(ascending, values):
    return current_runtime().count_below(ascending, values)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 2, 7, 8, 9])
def test_count_below_matches_numpy(mode, size):
    ascending, values = (
        np.sort(np.random.default_rng(size).integers(6, size=size)),
        np.arange(-1, 8),
    )
    expected = np.searchsorted(ascending, values)
    np.testing.assert_array_equal(run(mode, count_below, ascending, values), expected)
    known_size = run(mode, lambda x: count_below(tf.constant(ascending), x), values)
    np.testing.assert_array_equal(known_size, expected)


@pytest.mark.parametrize("mode", MODES)
def test_merged_rows_have_the_norm_of_the_dense_gradient(mode):
    def merge(values, rows):
        merged = ssl.merge_rows({"a": tf.IndexedSlices(values, rows, [5, 1]), "b": [None, values]})
        assert merged["b"][0] is None and merged["b"][1] is values
        return tf.convert_to_tensor(merged["a"]), tf.linalg.global_norm([merged["a"]])

    dense, norm = run(mode, merge, [[1.0], [4.0], [2.0]], [3, 1, 3])
    assert dense.numpy()[:, 0].tolist() == [0, 4, 0, 3, 0]
    assert float(norm) == pytest.approx(5)
