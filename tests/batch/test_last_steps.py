"""`[B]` labels belong to each row's last real step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch

BATCH = make_batch()
NEXT = BATCH.replace(labels=np.array([5, 0, 7]))
MASKS = {
    "right": ([[1, 1, 1, 1], [1, 0, 0, 0], [1, 1, 1, 0]], [3, 0, 2]),
    "left and holes": ([[0, 0, 1, 1], [0, 1, 1, 0], [1, 0, 1, 0]], [3, 2, 2]),
}


def at_steps(steps, weights=(1, 1, 1)):
    """The loss and gradients with `[B, T]` labels, of which only those at `steps` count."""
    grid = BATCH.replace(labels=np.repeat(NEXT.labels[:, None], 4, 1))
    weights = np.eye(4)[steps] * np.array(weights)[:, None]
    return loss_and_gradients("eager", ssl.full_softmax_loss, grid, weights=weights)


def masked_loss(labels, hidden, *table, weights):
    hidden = keras.layers.Masking(dtype="float64")(hidden * weights[..., None])
    return ssl.full_softmax_loss(labels, hidden, *table)


@pytest.mark.parametrize(("mask", "steps"), MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("mode", MODES)
def test_the_mask_finds_the_step(mode, mask, steps):
    found = loss_and_gradients(mode, masked_loss, NEXT, weights=np.array(mask, float))
    assert_all_close(found, at_steps(steps))


def test_a_row_without_a_real_step_is_padding():
    mask = np.array([[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]], float)
    found = loss_and_gradients("eager", masked_loss, NEXT, weights=mask)
    assert_all_close(found, at_steps([1, 0, 3], [1, 0, 1]))


def test_ragged_rows_end_at_their_lengths_and_unmarked_ones_at_the_last_step():
    ragged = tf.RaggedTensor.from_tensor(BATCH.hidden, [4, 1, 3])
    for hidden, steps in [(ragged, [3, 0, 2]), (BATCH.hidden, [3, 3, 3])]:
        found = ssl.token_log_probs(NEXT.labels, hidden, BATCH.table, BATCH.bias)
        assert found.shape == [3] and -np.mean(found) == pytest.approx(at_steps(steps)[0])


def test_lengths_are_refused_since_they_describe_labels():
    with pytest.raises(ValueError, match=r"With \[B\] `labels`, `lengths` must be None"):
        ssl.full_softmax_loss(*NEXT.inputs, lengths=[1, 1, 1])
