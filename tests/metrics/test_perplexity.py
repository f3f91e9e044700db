import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import V, make_data, numpy_losses


def logits_with_loss(loss, tokens):
    """Two classes, of which the first has this cross-entropy."""
    return np.tile(np.log([np.exp(-loss), 1 - np.exp(-loss)]), (1, tokens, 1))


def test_tokens_count_alike_whatever_their_batch():
    metric = ssl.Perplexity()
    assert np.isnan(metric.result())
    for loss, tokens in [(1, 100), (3, 10)]:
        metric.update_state(np.zeros([1, tokens]), logits_with_loss(loss, tokens))
    assert float(metric.result()) == pytest.approx(3.26, abs=0.005)
    metric.reset_state()
    assert float(metric([[0, 0]], logits_with_loss(2, 2), [[3, 0]])) == pytest.approx(np.exp(2))


def test_ignore_class_and_one_weight_a_sequence():
    logits = np.concatenate([logits_with_loss(1, 2), logits_with_loss(3, 2)])
    result = ssl.Perplexity(ignore_class=-100)([[0, 0], [0, -100]], logits, [1, 4])
    assert float(result) == pytest.approx(np.exp((2 + 12) / 6))


@pytest.mark.parametrize("from_logits", [True, False])
def test_in_an_ordinary_model_with_a_mask(from_logits):
    x, y = make_data()
    dense = keras.layers.Dense(V, None if from_logits else "softmax", kernel_initializer="normal")
    embed = keras.layers.Embedding(V, 4, embeddings_initializer="ones", mask_zero=True)
    model = keras.Sequential([embed, dense])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits)
    model.compile(loss=loss, metrics=[ssl.Perplexity(from_logits=from_logits)])
    _, perplexity = model.evaluate(x, y, batch_size=3, verbose=0)
    losses = numpy_losses(embed(x).numpy() @ dense.kernel.numpy(), y)
    assert perplexity == pytest.approx(np.exp(losses[x > 0].mean()), rel=1e-5)


def test_a_bad_label_is_located():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`y_true`.*2 at row 0, step 1"):
        ssl.Perplexity()([[0, 2]], logits_with_loss(1, 2))


def test_the_output_of_a_softmax_is_not_taken_for_logits():
    with pytest.raises(ValueError, match="unless `from_logits` is False"):
        ssl.Perplexity()([[0]], keras.layers.Dense(2, "softmax")(np.ones([1, 1, 2])))
