"""The head's methods agree with its own logits, whatever its options."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.models.next_item_models import make_tower
from tests.small_models import H, V, numpy_losses
from tests.support import run

HIDDEN = np.random.default_rng(0).normal(size=(3, H)).astype(np.float32)
LABELS = np.array([4, 9, -1])
EXCLUDE = {
    "none": (None, [[], [], []]),
    "shared": ([5, 6], [[5, 6]] * 3),
    "rows": (np.array([[5, 6], [7, -1], [-1, -1]], np.int8), [[5, 6], [7], []]),
    "ragged": (tf.ragged.constant([[5, 6], [7], []]), [[5, 6], [7], []]),
}


def make_head(tower=False):
    keras.utils.set_random_seed(0)
    options = {"similarity": "cosine", "temperature": 0.3, "soft_cap": 2.0, "exclude": [0, 11, 29]}
    tower = make_tower() if tower else None
    return ssl.SampledSoftmax(V, tower=tower, bias_initializer="normal", ignore_class=-1, **options)


def logits_without(head, rows):
    logits = np.array(head(HIDDEN), np.float64)
    for row, ids in zip(logits, rows, strict=True):
        row[ids] = -1e30
    return logits


@pytest.mark.parametrize("tower", [False, True])
@pytest.mark.parametrize(("exclude", "rows"), EXCLUDE.values(), ids=EXCLUDE)
def test_each_follows_the_logits_and_adds_to_the_exclusions(exclude, rows, tower):
    head = make_head(tower)
    values, ids = head.top_k(HIDDEN, V - 5, exclude)
    logits = logits_without(head, rows)
    order = np.argsort(-logits, 1)
    np.testing.assert_array_equal(ids, order[:, : V - 5])
    np.testing.assert_allclose(values, np.take_along_axis(logits, order, 1)[:, : V - 5], atol=1e-5)

    ranks = [1 + order[row].tolist().index(LABELS[row]) for row in range(2)]
    assert head.ranks(LABELS, HIDDEN, exclude).numpy().tolist() == [*ranks, np.inf]
    log_probs = -numpy_losses(logits, LABELS) * (LABELS >= 0)
    np.testing.assert_allclose(head.log_probs(LABELS, HIDDEN, exclude), log_probs, atol=1e-5)

    def step(ids, state):
        return tf.constant(HIDDEN), state

    result = head.decode(step, [V] * 3, None, max_length=3, no_repeat=True, exclude=exclude)
    np.testing.assert_array_equal(result.ids, order[:, :3])


def test_ragged_exclusions_under_xla():
    head, (exclude, rows) = make_head(), EXCLUDE["ragged"]
    order = np.argsort(-logits_without(head, rows), 1)[:, :25]
    ids = run("xla", lambda x: head.top_k(HIDDEN, 25, x).indices, exclude)
    np.testing.assert_array_equal(ids, order)


def test_bad_input_keeps_its_message():
    with pytest.raises(ValueError, match="`decode` needs a built layer"):
        make_head().decode(None, [0], None, max_length=1)
    with pytest.raises(ValueError, match=r"`exclude` must be \[K\] or \[B, K\]"):
        make_head().top_k(HIDDEN, exclude=3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Received: 30 at row 1"):
        make_head().top_k(HIDDEN, exclude=[[1], [V], [2]])


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_the_temperature_of_decode_divides_the_heads_own_logits(temperature):
    head = make_head()
    log_probs = tf.nn.log_softmax(head(HIDDEN) / temperature).numpy()
    result = head.decode(
        lambda ids, state: (tf.constant(HIDDEN), state),
        [V] * 3,
        None,
        max_length=1,
        temperature=temperature,
    )
    np.testing.assert_allclose(result.scores, log_probs.max(1), atol=1e-5)
