"""The walk over blocks, with a last block that overlaps the one before."""

import numpy as np
import pytest

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks
from tests import reference
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch, run

# The blocks are 0-3, 4-7 and 6-9, so 6 and 7 come twice.
BATCH = make_batch(vocab_size=10).replace(
    labels=np.array([[6, 7, 8, 3], [0, 0, 0, 0], [9, 4, 5, 0]])
)
EXCLUSIONS = {
    "none": None,
    "shared": np.array([1, 2, 2]),
    "by row": np.array([[1, 9, 9], [6, 7, 3], [7, 8, 2]]),
}


@pytest.fixture(autouse=True)
def blocks_of_four(monkeypatch):
    for name in ("_IN_CACHE", "_LARGE"):
        monkeypatch.setattr(blocks, name, blocks.BlockSize(logits=1, least=4, most=4, multiple=1))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("exclude", EXCLUSIONS.values(), ids=EXCLUSIONS)
def test_each_class_counts_once_in_the_loss_and_its_gradients(mode, exclude):
    options = {"weights": BATCH.weights, "label_smoothing": 0.3, "exclude": exclude}

    def expected(*arrays):
        return reference.full(BATCH.labels, *arrays, **options).sum()

    arrays = BATCH.inputs[1:]
    assert_all_close(
        loss_and_gradients(mode, ssl.full_softmax_loss, BATCH, reduction="sum", **options),
        [expected(*arrays), *reference.gradients(expected, *arrays)],
        1e-7,
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_label_without_probability_ranks_after_each_other_class_once(mode):
    bias = np.where(np.arange(10) == 9, -np.inf, BATCH.bias)

    def ranks(hidden):
        return ssl.label_ranks([9, 9], hidden, BATCH.table, bias, exclude=[[-1, -1], [0, 7]])

    assert run(mode, ranks, BATCH.hidden[0, :2]).numpy().tolist() == [10, 8]
