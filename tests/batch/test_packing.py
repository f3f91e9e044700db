import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import LOSSES, MODES, assert_all_close, loss_and_gradients, make_batch, run

full = ssl.full_softmax_loss


def ragged(values, lengths):
    return tf.RaggedTensor.from_tensor(values, lengths)


def pad_time(array, steps, value):
    widths = [(0, 0), (0, steps - array.shape[1])] + [(0, 0)] * (array.ndim - 2)
    return np.pad(array, widths, constant_values=value)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LOSSES)
def test_rubbish_in_the_padding_changes_nothing(mode, name):
    clean = make_batch()
    expected = loss_and_gradients("eager", LOSSES[name], clean, weights=clean.weights)
    # More steps, and a whole row of padding in the middle.
    real = np.insert(pad_time(clean.real, 6, False), 1, False, 0)
    labels, hidden = np.full(real.shape, -100), np.full((*real.shape, 3), np.nan)
    weights = np.full(real.shape, np.nan)
    hidden[:, ::2] = np.inf
    for dirty, source in ((labels, clean.labels), (hidden, clean.hidden), (weights, clean.weights)):
        dirty[real] = source[clean.real]
    batch = clean.replace(labels=labels, hidden=hidden)
    actual = loss_and_gradients(mode, LOSSES[name], batch, weights=weights, ignore_class=-100)
    assert not actual[1][~real].any()
    actual[1], expected[1] = actual[1][real], expected[1][clean.real]
    assert_all_close(actual, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["full", "batch", "sequence"])
def test_nothing_but_padding_gives_zeros(mode, name):
    batch = make_batch()
    batch.labels[:], batch.hidden[:] = -100, np.nan
    for result in loss_and_gradients(mode, LOSSES[name], batch, ignore_class=-100):
        np.testing.assert_array_equal(result, 0)


@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_an_empty_batch_gives_zero(mode, name, shape):
    batch = make_batch().replace(labels=np.zeros(shape, int), hidden=np.zeros((*shape, 3)))
    assert not any(x.any() for x in loss_and_gradients(mode, LOSSES[name], batch))


def test_padding_is_not_in_the_denominator():
    loss = full(tf.ones([2, 4], tf.int32), tf.ones([2, 4, 3]), tf.zeros([10, 3]), lengths=[4, 1])
    assert float(loss) == pytest.approx(2.3026, abs=1e-4)


def test_padding_never_reaches_the_sampler_outside_xla():
    batch, seen = make_batch(), []

    def sampler(request):
        seen.append(request.hidden.numpy())
        return ssl.UniformSampler()(request)

    LOSSES["batch"](*batch.inputs, lengths=batch.lengths, sampler=sampler)
    np.testing.assert_array_equal(seen[0], batch.hidden[batch.real])


@pytest.mark.parametrize("mode", MODES)
def test_the_marks_of_padding_combine(mode):
    batch = make_batch(lengths=(4, 4, 4))
    batch.labels[0, 1], batch.weights[1, 0] = -1, 0
    options = {"weights": batch.weights, "lengths": [4, 4, 2], "ignore_class": -1}
    weights = batch.weights.copy()
    weights[0, 1] = weights[2, 2:] = 0
    loss = loss_and_gradients(mode, full, batch, **options)[0]
    assert loss == pytest.approx(reference.full(*batch.inputs, weights).sum() / weights.sum())


@pytest.mark.parametrize(
    "weights",
    [
        2.5,
        True,
        [[1.0], [0.0], [3.0]],
        [[1, 0, 2, 1]],
        np.eye(3, 4, dtype=bool),
        np.ones((3, 4, 1)),
    ],
)
def test_every_form_of_weights(weights):
    batch = make_batch()
    grid = np.ones((3, 4)) * (weights[..., 0] if np.ndim(weights) == 3 else weights)
    losses = full(*batch.inputs, weights=weights, reduction="none")
    assert_all_close([losses], [reference.full(*batch.inputs, grid)])


@pytest.mark.parametrize("mode", MODES)
def test_a_keras_mask_marks_padding(mode):
    batch = make_batch(dtype=np.float32)
    embed = keras.layers.Embedding(13, 3, mask_zero=True)
    inputs = (batch.labels + 1) * batch.real
    expected = full(batch.labels, embed(inputs).numpy(), batch.table, lengths=batch.lengths)
    actual = run(mode, lambda x, y: full(y, embed(x), batch.table), inputs, batch.labels)
    assert float(actual) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["full", "sequence", "timestep", "token"])
@pytest.mark.parametrize("longer", ["labels", "hidden"])
def test_time_axes_may_differ_by_padding(mode, name, longer):
    batch = make_batch(lengths=(29, 3))
    expected = loss_and_gradients("eager", LOSSES[name], batch, lengths=batch.lengths)
    batch = batch.replace(**{longer: pad_time(getattr(batch, longer), 150, -1)})
    actual = loss_and_gradients(mode, LOSSES[name], batch, lengths=batch.lengths)
    assert not actual[1][:, 29:].any()
    assert_all_close([actual[0], actual[1][:, :29], *actual[2:]], expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["full", "timestep"])
def test_ragged_input_equals_padded_input(mode, name):
    batch = make_batch(lengths=(4, 0, 3))
    expected = loss_and_gradients("eager", LOSSES[name], batch, weights=batch.weights)
    expected[1] = expected[1][batch.real]
    labels, hidden, weights = (
        ragged(x, batch.lengths) for x in (batch.labels, batch.hidden, batch.weights)
    )
    batch = batch.replace(labels=labels, hidden=hidden)
    assert_all_close(loss_and_gradients(mode, LOSSES[name], batch, weights=weights), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("which", ["labels", "labels with an axis of classes", "hidden"])
def test_ragged_input_gives_ragged_losses(mode, which):
    batch = make_batch()
    labels, hidden = np.where(batch.real, batch.labels, -1), batch.hidden
    if which == "hidden":
        hidden = ragged(hidden, batch.lengths)
    else:
        labels = ragged(labels, batch.lengths)

    def loss(labels, hidden):
        labels = tf.expand_dims(labels, 2) if "classes" in which else labels
        return full(labels, hidden, batch.table, batch.bias, ignore_class=-1, reduction="none")

    losses = run(mode, loss, labels, hidden)
    assert losses.row_lengths().numpy().tolist() == batch.lengths.tolist()
    assert_all_close([losses.values], [reference.full(*batch.inputs, batch.real)[batch.real]])


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint32", "uint64", "float16", "bfloat16", "float32"]
)
def test_labels_of_any_type_that_holds_the_ids(dtype):
    batch = make_batch()
    labels = tf.cast(batch.labels, dtype)
    assert full(labels, *batch.inputs[1:], ignore_class=-100) == full(*batch.inputs)


@pytest.mark.parametrize("name", LOSSES)
def test_the_rank_of_hidden_decides_what_the_axes_of_labels_mean(name):
    batch = make_batch()
    labels, hidden, table, bias = batch.inputs

    def losses(labels, hidden, **options):
        return LOSSES[name](labels, hidden, table, bias, reduction="none", **options)

    np.testing.assert_array_equal(losses(labels[..., None], hidden), losses(labels, hidden))
    one_step = losses(labels[:, :1], hidden[:, :1], weights=batch.weights[:, :1])[:, 0]
    for flat in (labels[:, 0], labels[:, :1]):
        assert_all_close([losses(flat, hidden[:, 0], weights=batch.weights[:, 0])], [one_step])


@pytest.mark.parametrize("name", LOSSES)
def test_one_trace_serves_all_lengths(name):
    table = make_batch().table
    specs = [tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None, None, 3], tf.float64)]
    traced = tf.function(lambda y, h: LOSSES[name](y, h, table, ignore_class=0), specs)
    for lengths in [(1,), (5, 2), (3, 9, 1, 1)]:
        batch = make_batch(lengths=lengths)
        labels = batch.labels * batch.real
        expected = LOSSES[name](labels, batch.hidden, table, ignore_class=0)
        assert float(traced(labels, batch.hidden)) == pytest.approx(float(expected))
    assert traced.experimental_get_tracing_count() == 1
