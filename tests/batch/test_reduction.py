import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch, run


@pytest.mark.parametrize("mode", MODES)
def test_every_reduction(mode):
    batch = make_batch(lengths=(4, 0, 3))
    grid = reference.full(*batch.inputs, batch.weights)
    expected = {
        "mean": grid.sum() / batch.weights.sum(),
        "mean_nonzero": grid.sum() / 7,
        "mean_over_sequences": grid.sum() / 3,
        "sum": grid.sum(),
        "per_sequence": grid.sum(1),
        "none": grid,
    }

    def reduce_all(labels, weights):
        inputs = labels, *batch.inputs[1:]
        return [ssl.full_softmax_loss(*inputs, weights=weights, reduction=r) for r in expected]

    assert_all_close(run(mode, reduce_all, batch.labels, batch.weights), expected.values())


def test_micro_batches_with_a_normalizer_add_up_to_one_batch():
    batch = make_batch(lengths=(10, 100))
    whole = loss_and_gradients("eager", ssl.full_softmax_loss, batch, lengths=batch.lengths)
    parts = [
        loss_and_gradients(
            "eager", ssl.full_softmax_loss, batch, lengths=lengths, normalizer=tf.constant(110)
        )
        for lengths in ([10, 0], [0, 100])
    ]
    assert_all_close([a + b for a, b in zip(*parts, strict=True)], whole)


@pytest.mark.parametrize("reduction", ["mean", "mean_nonzero", "mean_over_sequences"])
def test_a_normalizer_of_zero_is_fine_without_tokens(reduction):
    inputs = make_batch().inputs
    assert ssl.full_softmax_loss(*inputs, weights=0, reduction=reduction, normalizer=0) == 0


def test_weights_may_be_negative():
    batch = make_batch()
    weights = batch.weights * np.array([[1], [-1], [-1]])
    loss = ssl.full_softmax_loss(*batch.inputs, weights=weights, reduction="mean_nonzero")
    assert float(loss) == pytest.approx(reference.full(*batch.inputs, weights).sum() / 8)
