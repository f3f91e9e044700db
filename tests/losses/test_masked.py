import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import MODES, assert_all_close, run

RNG = np.random.default_rng(0)
LOGITS, UPSTREAM = np.round(RNG.normal(size=[2, 2, 3, 4]) * 8) / 4
MASK = RNG.random(LOGITS.shape) < 0.6
MASK[0, 1], MASK[1, :, 2], MASK[:, 2, 3] = False, False, False  # An empty row on each axis.
DIRTY = np.where(MASK, LOGITS, RNG.choice([np.nan, np.inf, -np.inf], LOGITS.shape))


def softmax(logits, mask, axis):
    masses = np.exp(logits) * mask
    return masses / np.maximum(masses.sum(axis, keepdims=True), 1e-300)


def with_gradient(function):
    def step(logits, *rest):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            result = function(logits, *rest)
        upstream = tf.cast(UPSTREAM, result.dtype) if result.shape.rank else None
        return result, tape.gradient(result, logits, upstream)

    return step


@pytest.mark.parametrize(
    ("mode", "axis", "dtype", "tolerance"),
    [
        *((mode, axis, tf.float64, 1e-7) for mode in MODES for axis in (1, -1)),
        ("eager", 0, tf.float32, 1e-5),
        ("eager", -1, tf.float16, 4e-3),
        ("eager", -1, tf.bfloat16, 3e-2),
    ],
)
def test_values_and_gradients_whatever_the_masked_entries_hold(mode, axis, dtype, tolerance):
    def logs(logits):
        return np.log(np.where(MASK, softmax(logits, MASK, axis), 1))

    for function, expected, fill in [
        (ssl.masked_softmax, lambda x: softmax(x, MASK, axis), 0),
        (ssl.masked_log_softmax, logs, float(dtype.min)),
    ]:
        step = with_gradient(lambda x, mask, f=function: f(x, mask, axis))
        result, gradient = (x.numpy() for x in run(mode, step, tf.cast(DIRTY, dtype), MASK))
        (slope,) = reference.gradients(lambda x, f=expected: np.sum(f(x) * UPSTREAM), LOGITS.copy())
        assert result.dtype == dtype.as_numpy_dtype
        assert (result[~MASK] == fill).all() and (gradient[~MASK] == 0).all()
        assert_all_close([result[MASK], gradient], [expected(LOGITS)[MASK], slope], tolerance)


def test_nothing_leaks_past_very_low_allowed_logits():
    logits = tf.constant([[-60000, -60000, 60000]], tf.float16)
    assert ssl.masked_softmax(logits, [1, 1, 0]).numpy().tolist() == [[0.5, 0.5, 0]]


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32])
def test_an_entropy_has_a_finite_gradient(dtype):
    def entropy(x):
        return -tf.reduce_sum(ssl.masked_softmax(x, MASK) * ssl.masked_log_softmax(x, MASK))

    assert all(np.isfinite(x).all() for x in with_gradient(entropy)(tf.cast(DIRTY, dtype)))


@pytest.mark.parametrize(
    ("axis", "given", "meant"),
    [
        (1, {"mask": MASK[:, :, 0]}, MASK[:, :, :1]),
        (1, {"mask": [1, 0, 1]}, np.array([1, 0, 1])[:, None]),
        (2, {"mask": MASK[:, :1].astype(np.float32)}, MASK[:, :1]),
        (2, {"mask": lambda: tf.sparse.from_dense(MASK)}, MASK),
        (2, {"indices": [3, 0, 3]}, [1, 0, 0, 1]),
        (2, {"indices": [[1, -1], [2, 0]]}, [[[0, 1, 0, 0]], [[1, 0, 1, 0]]]),
        (1, {"indices": lambda: tf.ragged.constant([[], [2, 0]])}, [[[0]] * 3, [[1], [0], [1]]]),
        (2, {"indices": np.where(MASK, np.arange(4), -1)}, MASK),
        (0, {"indices": np.where(MASK.transpose(1, 2, 0), np.arange(2), -1)}, MASK),
    ],
)
def test_each_form_of_the_allowed_set(axis, given, meant):
    given = {name: value() if callable(value) else value for name, value in given.items()}
    result = ssl.masked_softmax(LOGITS, axis=axis, **given)
    assert_all_close([result], [softmax(LOGITS, np.array(meant), axis)])


@pytest.mark.parametrize(("mode", "axis"), [*((mode, -1) for mode in MODES), ("eager", 1)])
def test_the_cross_entropy_skips_empty_rows(mode, axis):
    labels, real = MASK.argmax(axis), MASK.any(axis)

    def mean(logits):
        picked = np.take_along_axis(softmax(logits, MASK, axis), np.expand_dims(labels, axis), axis)
        return -np.log(picked.squeeze(axis)[real]).mean()

    step = with_gradient(lambda x, labels, mask: ssl.masked_cross_entropy(labels, x, mask, axis))
    results = run(mode, step, DIRTY, np.where(real, labels, -7), MASK)
    assert_all_close(results, [mean(LOGITS), *reference.gradients(mean, LOGITS.copy())], 1e-7)
    assert (results[1].numpy()[~MASK] == 0).all()


def test_the_cross_entropy_of_images():
    logits, labels = RNG.normal(size=[2, 5, 3, 4]), RNG.integers(4, size=[2, 3, 4])
    weights = RNG.random([2, 1, 4])
    losses = ssl.masked_cross_entropy(
        labels, logits, [1, 1, 1, 1, 0], 1, weights=weights, reduction="none"
    )
    theirs = tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels, np.moveaxis(logits[:, :4], 1, -1)
    )
    assert_all_close([losses], [theirs * weights])


def test_what_keras_attaches_to_the_logits():
    padded = keras.layers.Masking()(np.float32([[[1, 2], [0, 0]]]))
    assert ssl.masked_log_softmax(padded, [1, 1])._keras_mask.numpy().tolist() == [[True, False]]
    with pytest.raises(ValueError, match="must not be probabilities"):
        ssl.masked_cross_entropy([0], keras.activations.softmax(tf.zeros([1, 2])), [1, 1])


def test_a_label_outside_the_mask():
    def losses():
        return ssl.masked_cross_entropy(
            [[0, 0], [0, 1]], tf.zeros([2, 2, 2]), [1, 0], reduction="none"
        )

    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"`mask`\. Received: 1 at row 1, step 1"
    ):
        losses()
    assert np.isnan(tf.function(losses, jit_compile=True)()).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK[:, 0]}, "ambiguous"),
        ({"mask": [1, 0]}, r"axis 2 has size 4\. Received: 2"),
        ({"mask": [0, -1e9, 0, 0]}, "For a mask to add"),
        ({"indices": [[0], [4]]}, "Received: 4 at row 1"),
        ({"mask": MASK, "axis": 3}, "`axis` must be"),
        ({}, "Received: neither"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        ssl.masked_softmax(LOGITS, **options)
