import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import MODES, run


@pytest.mark.parametrize("mode", MODES)
def test_merged_rows_have_the_norm_of_the_dense_gradient(mode):
    def merge(values, rows):
        merged = ssl.merge_rows({"a": tf.IndexedSlices(values, rows, [5, 1]), "b": [None, values]})
        assert merged["b"][0] is None and merged["b"][1] is values
        return tf.convert_to_tensor(merged["a"]), tf.linalg.global_norm([merged["a"]])

    dense, norm = run(mode, merge, [[1.0], [4.0], [2.0]], [3, 1, 3])
    assert dense.numpy()[:, 0].tolist() == [0, 4, 0, 3, 0]
    assert float(norm) == pytest.approx(5)
