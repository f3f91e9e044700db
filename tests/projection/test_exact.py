import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch, run

EVERY_OPTION = {"similarity": "cosine", "temperature": 0.3, "label_smoothing": 0.2}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_value_and_gradients_match_numpy(mode, options):
    batch = make_batch()

    def expected(*arrays):
        losses = reference.full(batch.labels, *arrays, batch.weights, **options)
        return losses.sum() / batch.weights.sum()

    arrays = batch.inputs[1:]
    assert_all_close(
        loss_and_gradients(mode, ssl.full_softmax_loss, batch, weights=batch.weights, **options),
        [expected(*arrays), *reference.gradients(expected, *arrays)],
        1e-7,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("vocab_size", [8192, 20_003])
def test_many_blocks_match_the_dense_op(mode, vocab_size):
    batch = make_batch(vocab_size=vocab_size)
    batch.labels[0] = [0, vocab_size - 1, vocab_size // 3, vocab_size // 3 + 1]
    exclude = [7, vocab_size // 2, vocab_size - 2]

    def dense(labels, hidden, table, bias, weights):
        allowed = tf.constant(~np.isin(np.arange(vocab_size), exclude), tf.float64)
        logits = tf.einsum("bth,vh->btv", hidden, table) + bias - 1e4 * (1 - allowed)
        targets = 0.9 * tf.one_hot(labels, vocab_size, dtype=tf.float64)
        targets += 0.1 * allowed / tf.reduce_sum(allowed)
        return tf.reduce_sum(tf.nn.softmax_cross_entropy_with_logits(targets, logits) * weights)

    options = {"reduction": "sum", "label_smoothing": 0.1, "exclude": exclude}
    assert_all_close(
        loss_and_gradients(mode, ssl.full_softmax_loss, batch, weights=batch.weights, **options),
        loss_and_gradients("eager", dense, batch, weights=batch.weights),
    )


def test_zero_embeddings_give_the_log_of_the_vocabulary():
    loss = ssl.full_softmax_loss([[1, 2]], tf.ones([1, 2, 4]), tf.zeros([50_000, 4]))
    assert float(loss) == pytest.approx(10.820, abs=1e-3)


def test_huge_logits_and_blocks_without_mass_stay_finite():
    batch = make_batch(vocab_size=20_000)
    batch.hidden *= 1e4
    batch.bias[:9000] = -np.inf
    batch.labels = 9000 + batch.labels // 2
    loss, *gradients = loss_and_gradients("eager", ssl.full_softmax_loss, batch, reduction="sum")
    assert loss == pytest.approx(reference.full(*batch.inputs, np.ones(batch.labels.shape)).sum())
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("mode", MODES)
def test_token_log_probs_are_unweighted_and_zero_at_padding(mode):
    batch = make_batch()
    scores = run(
        mode,
        lambda labels, hidden, weights: ssl.token_log_probs(
            labels, hidden, batch.table, batch.bias, weights=weights, temperature=2.0
        ),
        batch.labels,
        batch.hidden,
        -batch.weights,
    )
    assert_all_close([scores], [-reference.full(*batch.inputs, batch.real, temperature=2.0)])


def test_token_log_probs_of_all_classes_sum_to_one_and_never_exceed_it():
    batch = make_batch(vocab_size=300, dtype=np.float32)
    hidden = np.tile(batch.hidden[0, :1] * 100, [300, 1])
    scores = ssl.token_log_probs(np.arange(300), hidden, batch.table, batch.bias).numpy()
    assert scores.max() <= 0
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-4)


def test_a_second_derivative_is_refused_rather_than_wrong():
    batch = make_batch()
    hidden = tf.Variable(batch.hidden)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = ssl.full_softmax_loss(batch.labels, hidden, batch.table)
        penalty = tf.reduce_sum(inner.gradient(loss, hidden) ** 2)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        outer.gradient(penalty, hidden)


MEMORY_PROBE = """
import resource, tensorflow as tf, sampled_seq_loss as ssl

table = tf.Variable(tf.zeros([100_000, 4]))

def loss(labels):
    return ssl.full_softmax_loss(labels, tf.ones([tf.size(labels), 4]), table)

def step(labels, loss=loss):
    with tf.GradientTape(persistent=True) as tape:
        value = loss(labels)
    return tape.gradient(value, table)

traced_loss = tf.function(loss)
for tokens in (2, 3000):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    labels = tf.range(tokens)
    step(labels), step(labels, traced_loss), tf.function(step)(labels)
    tf.function(step, jit_compile=True)(labels)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_no_mode_holds_the_logits():
    optimised = os.environ | {"XLA_FLAGS": ""}  # This program is large enough to repay it.
    command = [sys.executable, "-c", MEMORY_PROBE]
    probe = subprocess.run(command, env=optimised, capture_output=True, text=True)
    assert probe.returncode == 0, probe.stderr
    assert int(probe.stdout) < 250  # MiB. The logits would take 1,144.
