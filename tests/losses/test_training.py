"""Training with the sampled loss must end at the distribution that made the labels."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl

CONTEXTS, VOCAB_SIZE, STEPS = 4, 100, 1500
ZIPF = 1 / np.arange(1, VOCAB_SIZE + 1)
TRUTH = ZIPF * np.exp(np.random.default_rng(0).normal(size=[CONTEXTS, VOCAB_SIZE]))
TRUTH /= TRUTH.sum(1, keepdims=True)


def train(truth, rate=0.03, **options):
    """The learned distribution of each context, from batches of 8 x 16 labels."""
    rng = np.random.default_rng(1)
    contexts = rng.integers(CONTEXTS, size=[STEPS, 8, 16])
    labels = np.zeros_like(contexts)
    for context, probabilities in enumerate(truth):
        labels[contexts == context] = rng.choice(
            VOCAB_SIZE, (contexts == context).sum(), p=probabilities
        )
    table = keras.Variable(np.zeros([VOCAB_SIZE, CONTEXTS], np.float32))
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, STEPS))

    @tf.function
    def step(labels, contexts, number):
        with tf.GradientTape() as tape:
            hidden = tf.one_hot(contexts, CONTEXTS)
            loss = ssl.sampled_softmax_loss(
                labels, hidden, table, num_sampled=20, seed=[0, number], **options
            )
        optimizer.apply(tape.gradient(loss, [table]), [table])

    for number in range(STEPS):
        step(labels[number], contexts[number], tf.constant(number))
    return tf.nn.softmax(table.numpy().T).numpy()


def divergence(truth, learned):
    return np.sum(truth * np.log(truth / learned), 1).max()


@pytest.mark.parametrize(
    ("sampler", "negatives"),
    [
        (ssl.LogUniformSampler(), "batch"),
        (ssl.UniformSampler(), "batch"),
        (ssl.UnigramSampler(TRUTH.sum(0)), "batch"),
        (ssl.LogUniformSampler(), "sequence"),
        (ssl.UniformSampler(), "timestep"),
        (ssl.UnigramSampler(TRUTH.sum(0)), "token"),
    ],
)
def test_each_sampler_recovers_the_distribution(sampler, negatives):
    assert divergence(TRUTH, train(TRUTH, sampler=sampler, negatives=negatives)) < 0.01


def test_without_the_correction_training_is_visibly_biased():
    def uncorrected(request):
        ids, true, sampled = ssl.LogUniformSampler()(request)
        return ids, tf.ones_like(true), tf.ones_like(sampled)

    assert divergence(TRUTH, train(TRUTH, sampler=uncorrected)) > 0.1


def test_smoothing_gives_rare_labels_the_right_confidence():
    certain = np.eye(VOCAB_SIZE)[[0, 20, 60, 99]]
    learned = train(certain, rate=0.08, label_smoothing=0.1)
    np.testing.assert_allclose(learned[certain > 0], 0.9 + 0.1 / VOCAB_SIZE, atol=0.02)
    assert divergence(0.9 * certain + 0.1 / VOCAB_SIZE, learned) < 0.01
