"""`remove_accidental_hits`, and filling in `sampled_values`, against TensorFlow's own ops."""

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import assert_all_close, loss_and_gradients, make_batch, make_draw, run

BATCH = make_batch(lengths=(4, 4, 4), dtype=np.float32)
DRAW = make_draw(BATCH, num_sampled=8, repeats=False)


@pytest.mark.parametrize(
    ("mode", "implementation"), [("eager", "fused"), ("xla", "fused"), ("eager", "tf.nn")]
)
@pytest.mark.parametrize(("objective", "remove"), [("softmax", False), ("nce", True)])
def test_the_other_choice_has_tensorflows_values(mode, implementation, objective, remove):
    assert np.isin(BATCH.labels, DRAW[0]).any()
    function = tf.nn.nce_loss if objective == "nce" else tf.nn.sampled_softmax_loss

    def original(labels, hidden, table, bias):
        values = DRAW[0], DRAW[1].reshape(-1, 1), DRAW[2]
        flat = tf.reshape(labels, [-1, 1]), tf.reshape(hidden, [-1, 3])
        options = {"sampled_values": values, "remove_accidental_hits": remove}
        return tf.reduce_mean(function(table, bias, *flat, 8, 12, **options))

    options = {"objective": objective, "implementation": implementation, "sampled_values": DRAW}
    assert_all_close(
        loss_and_gradients(
            mode,
            ssl.sampled_softmax_loss,
            BATCH,
            num_sampled=8,
            remove_accidental_hits=remove,
            **options,
        ),
        loss_and_gradients("eager", original, BATCH),
        1e-5,
    )


def test_kept_hits_cannot_be_smoothed():
    with pytest.raises(ValueError, match="remove_accidental_hits=False, `label_smoothing` must"):
        ssl.SampledSoftmax(12, remove_accidental_hits=False, label_smoothing=0.1)


def test_minus_one_fills_up_a_draw():
    filled = np.append(DRAW[0], -1), DRAW[1], np.append(DRAW[2], np.float32(0))
    assert_all_close(
        [ssl.sampled_softmax_loss(*BATCH.inputs, num_sampled=9, sampled_values=filled)],
        [ssl.sampled_softmax_loss(*BATCH.inputs, num_sampled=8, sampled_values=DRAW)],
        1e-6,
    )


@pytest.mark.parametrize("negatives", ["batch", "sequence", "timestep", "token"])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_an_empty_batch_with_lists_for_each_row_under_xla(negatives, shape):
    def loss(labels, hidden, ids):
        options = {"num_sampled": 3, "negatives": negatives, "likely": ids, "exclude": ids}
        return ssl.sampled_softmax_loss(labels, hidden, BATCH.table, **options)

    arguments = np.zeros(shape, int), np.zeros([*shape, 3], np.float32), np.ones([shape[0], 2], int)
    assert float(run("xla", loss, *arguments)) == 0
