import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch, make_draw, run

PER_ROW = [[8, 9, 9, 11], [], [10]]
FORMS = {
    "shared": (np.array([11, 8, 8]), [8, 11]),
    "ragged": (tf.ragged.constant(PER_ROW), PER_ROW),
    "padded": (np.array([[8, 9, 9, 11], [-1] * 4, [-1, 10, -1, -1]]), PER_ROW),
    "empty": (np.zeros([0], int), []),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_numpy(mode, form):
    batch, (exclude, sets) = make_batch(), FORMS[form]
    batch.labels %= 8
    draw = make_draw(batch, num_sampled=10, repeats=False)
    options = {"weights": batch.weights, "label_smoothing": 0.1}

    def losses(exclude):
        shared = {"exclude": exclude, "ignore_class": -1, "reduction": "none", **options}
        return (
            ssl.full_softmax_loss(*batch.inputs, **shared),
            ssl.sampled_softmax_loss(*batch.inputs, num_sampled=10, sampled_values=draw, **shared),
        )

    expected = (
        reference.full(*batch.inputs, exclude=sets, **options),
        reference.sampled(*batch.inputs, sampled_values=draw, exclude=sets, **options),
    )
    assert_all_close(run(mode, losses, exclude), expected)


@pytest.mark.parametrize("training", [True, False])
def test_the_padding_id_can_be_excluded_and_gets_no_gradient(training):
    batch = make_batch()
    options = {"num_sampled": 11, "ignore_class": 0, "training": training}
    for exclude, moves in (([0], False), (None, True)):
        results = loss_and_gradients(
            "eager", ssl.sampled_softmax_loss, batch, exclude=exclude, **options
        )
        assert results[2][0].any() == results[3][0].any() == moves
