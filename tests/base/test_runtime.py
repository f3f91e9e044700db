import numpy as np
import pytest
import tensorflow as tf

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
