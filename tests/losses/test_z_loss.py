import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.small_models import make_data, make_model
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch, make_draw

BATCH = make_batch()
OPTIONS = {"z_loss": 0.1, "label_smoothing": 0.2, "soft_cap": 3.0, "weights": BATCH.weights}
DRAW = make_draw(BATCH)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("loss", "in_numpy", "sample"),
    [
        (ssl.full_softmax_loss, reference.full, {}),
        (ssl.sampled_softmax_loss, reference.sampled, {"sampled_values": DRAW}),
    ],
    ids=["exact", "sampled"],
)
def test_value_and_gradients_match_numpy(mode, loss, in_numpy, sample):
    def expected(*arrays):
        return in_numpy(BATCH.labels, *arrays, **OPTIONS, **sample).sum()

    arrays, size = BATCH.inputs[1:], {"num_sampled": 6} if sample else {}
    assert_all_close(
        loss_and_gradients(mode, loss, BATCH, reduction="sum", **OPTIONS, **sample, **size),
        [expected(*arrays), *reference.gradients(expected, *arrays)],
        1e-7,
    )


def test_a_sample_estimates_z_without_bias():
    labels, hidden = tf.ragged.constant([[2, 9, 2]] * 4000), np.tile(BATCH.hidden[0, 0], [4000, 1])
    options = {"num_sampled": 4, "negatives": "token", "seed": [1, 2], "reduction": "none"}
    plain, with_z = (
        ssl.sampled_softmax_loss(labels, hidden, BATCH.table, BATCH.bias + 5, z_loss=z, **options)
        for z in (0, 1)
    )
    exact = np.exp(BATCH.table @ hidden[0] + BATCH.bias + 5).sum()
    assert np.exp(np.sqrt(with_z - plain)).mean() == pytest.approx(exact, 0.03)


def test_the_layer_applies_it_in_training_only_and_saves_it(tmp_path):
    make_model(num_sampled=10**6, z_loss=0.5).save(tmp_path / "model.keras")
    (x, y), model = make_data(), keras.saving.load_model(tmp_path / "model.keras")
    head, hidden, logits = model.head, model(x, logits=False), model(x).numpy()[x > 0]
    added = head.loss(y, hidden) - head.loss(y, hidden, training=False)
    assert float(added) == pytest.approx(0.5 * np.mean(np.logaddexp.reduce(logits, 1) ** 2), 1e-5)
    with pytest.raises(ValueError, match=r"With `z_loss`.* must be a bool"):
        tf.function(lambda flag: head.loss(y, hidden, training=flag))(tf.constant(True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_loss": -1}, "`z_loss` must be a finite number of 0 or more. Received: -1"),
        ({"z_loss": np.nan}, "`z_loss` must be a finite number"),
        ({"objective": "nce"}, "With objective='nce', `z_loss` must be 0"),
        ({"remove_accidental_hits": False}, "hits=False, `z_loss` must be 0"),
        ({"implementation": "tf.nn"}, "Received: .*z_loss=0.1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ssl.sampled_softmax_loss(*BATCH.inputs, num_sampled=5, **{"z_loss": 0.1} | options)
