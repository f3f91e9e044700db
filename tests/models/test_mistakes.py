"""What would train, and not as its author meant, gives the right result or an error."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import H, V, make_data, make_model, numpy_logits, numpy_losses

Invalid = tf.errors.InvalidArgumentError


@pytest.mark.parametrize("jit_compile", [False, True])
def test_ties_do_not_flatter_a_top_k_accuracy(jit_compile):
    model, (x, y) = make_model(), make_data()
    metrics = [keras.metrics.SparseTopKCategoricalAccuracy(7), "sparse_top_k_categorical_accuracy"]
    model.compile(
        metrics=[metrics[0], "accuracy"], weighted_metrics=metrics[1:], jit_compile=jit_compile
    )
    model.head.set_weights([np.zeros_like(x) for x in model.head.get_weights()])
    assert model.evaluate(x, y, verbose=0)[1:] == pytest.approx([7 / V, 0, 5 / V])


def test_an_activity_regulariser_on_the_head():
    head = ssl.SampledSoftmax(V, 8, activity_regularizer=keras.regularizers.L2())
    with pytest.raises(ValueError, match=r"`activity_regularizer` must be None.*`z_loss`"):
        head.loss([[1]], tf.ones([1, 1, H]))
    with pytest.raises(ValueError, match="`activity_regularizer` must be None"):
        ssl.SequenceModel(make_model().body, head)


def test_a_body_that_already_ends_in_logits():
    embed, head = keras.layers.Embedding(300, H), ssl.SampledSoftmax(300)
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed, keras.layers.Dense(300)])
    with pytest.raises(ValueError, match=r"not in logits.*head.build\(\[None, 300\]\)"):
        ssl.SequenceModel(body, head)
    head.build([None, 300])
    assert ssl.SequenceModel(body, head)(np.array([[1]])).shape == (1, 1, 300)
    with pytest.raises(ValueError, match="leave off the body's projection"):
        ssl.SequenceModel(body, ssl.SampledSoftmax(300, tie_to=embed))


@pytest.mark.parametrize("method", ["train_on_batch", "test_on_batch"])
@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"jit_compile": True}], ids=str)
def test_one_label_for_a_sequence_of_states(method, options):
    model, (x, y) = make_model(mask_zero=method == "test_on_batch"), make_data()
    model.compile("sgd", **options)
    expected = numpy_losses(numpy_logits(model, x[:, :1]), y[:, :1]).mean()
    with pytest.raises(Invalid, match=r"scored at the first state.*pass `y` as \[B\]"):
        getattr(model, method)(x, y[:, :1])
    model.reset_metrics()
    assert getattr(model, method)(x[:, :1], y[:, :1]) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("drops_mask", [False, True])
def test_the_padding_of_shifted_labels_is_left_out(drops_mask):
    ids = np.array([[1, 17, 4, 2], [3, 2, 0, 0]])
    x, y, layers = ids[:, :-1], ids[:, 1:], [keras.layers.Reshape([-1, H])] * drops_mask
    for options, real in [({}, y > 0), ({"ignore_class": -1}, (x > 0) | drops_mask)]:
        model = make_model(*layers, **options)
        model.compile(run_eagerly=True)
        expected = numpy_losses(numpy_logits(model, x), y)[real].mean()
        assert model.test_on_batch(x, y) == pytest.approx(expected, 1e-5)


def test_a_lost_mask_of_other_ids_needs_another_mark():
    embed, (x, y) = keras.layers.Embedding(V + 1, H, mask_zero=True), make_data()
    body = keras.Sequential(
        [keras.Input([None], dtype="int32"), embed, keras.layers.Reshape([-1, H])]
    )
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(V))
    model.compile(run_eagerly=True)
    for weights in (None, np.ones(4)):
        with pytest.raises(ValueError, match="Pass the label of your padding as `ignore_class`"):
            model.test_on_batch(x, y, weights)
    expected = numpy_losses(numpy_logits(model, x), y)[y > 0].mean()
    assert model.test_on_batch(x, y, np.sign(y)) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_body_without_return_sequences(steps_per_execution):
    model, (x, y) = make_model(keras.layers.GlobalAveragePooling1D()), make_data()
    model.compile(steps_per_execution=steps_per_execution)
    any_length = (tf.TensorSpec([None, None], tf.int32),) * 2
    data = tf.data.Dataset.from_generator(lambda: [(x, y)], output_signature=any_length)
    with pytest.raises((ValueError, Invalid), match="return_sequences=True"):
        model.evaluate(data, verbose=0)
    logits = numpy_logits(model, x)[:, None].repeat(5, 1)
    assert model.evaluate(x, y[:, None], verbose=0) == pytest.approx(numpy_losses(logits, y).mean())


def test_several_labels_may_be_as_long_as_an_input_by_chance():
    model, (x, y) = make_model(keras.layers.GlobalAveragePooling1D()), make_data()
    model.compile()
    for count in (2, 3, 5):
        logits, labels = numpy_logits(model, x)[:, None].repeat(count, 1), y[:, :count]
        expected = numpy_losses(logits, labels).mean()
        assert model.evaluate(x, labels, verbose=0) == pytest.approx(expected, 1e-5)


def test_each_epoch_of_a_generator_runs_to_its_end():
    model, lengths = make_model(), iter([4, 10, 2])
    batches = tf.data.Dataset.from_generator(
        lambda: [make_data()] * next(lengths),
        output_signature=(tf.TensorSpec([4, 5], tf.int32),) * 2,
    )
    model.compile("sgd")
    model.fit(batches, epochs=3, verbose=0)
    assert model.optimizer.iterations == 16


def test_an_option_that_is_set_later_reaches_a_traced_step():
    model, (x, y) = make_model(), make_data()
    model.compile()
    for ignored in (0, 17):
        model.head.ignore_class = ignored
        expected = numpy_losses(numpy_logits(model, x), y)[(y > 0) & (y != ignored)].mean()
        assert model.evaluate(x, y, verbose=0) == pytest.approx(expected, 1e-5)


def test_no_sample_and_no_likely_is_refused_before_a_step_is_traced(monkeypatch):
    model = make_model(num_sampled=0)
    model.compile("sgd")
    monkeypatch.setattr(ssl.SequenceModel, "train_step", None)
    with pytest.raises(ValueError, match="Received: 0 in the head"):
        model.fit(*make_data(), verbose=0)


def test_labels_and_weights_may_change_their_rank_between_calls():
    model, (x, y) = make_model(num_sampled=V), make_data()
    model.compile(keras.optimizers.SGD(0.0))
    logits = numpy_logits(model, x)
    losses = np.logaddexp.reduce(logits, -1) - np.take_along_axis(logits, y[..., None], -1)[..., 0]
    by_step, by_row = np.random.default_rng(0).uniform(1, 2, x.shape), np.arange(1.0, 5)
    for labels, weights in (y, by_step), (y, by_row), (y[..., None], by_step):
        shares = weights.reshape(4, -1) * (x > 0)
        loss = model.fit(x, labels, sample_weight=weights, verbose=0).history["loss"][0]
        assert loss == pytest.approx((losses * shares).sum() / shares.sum(), 1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_metric_that_returns_a_scalar_is_weighted_by_tokens(jit_compile):
    def masked_mean_logit(labels, logits):
        real = tf.cast(labels != 0, logits.dtype)
        return tf.reduce_sum(logits[..., 3] * real) / tf.reduce_sum(real)

    model, (x, y) = make_model(), make_data()
    model.compile(metrics=[masked_mean_logit], jit_compile=jit_compile)
    expected = numpy_logits(model, x)[..., 3][x > 0].mean()
    assert model.evaluate(x, y, batch_size=2, verbose=0)[1] == pytest.approx(expected, 1e-5)


def test_a_failing_metric_is_named():
    def wants_time(labels, logits):
        return logits[:, :, 0]

    model = make_model()
    model.compile(metrics=[wants_time])
    with pytest.raises(ValueError, match=r"metric 'wants_time' must take .* \[N\] ids"):
        model.evaluate(*make_data(), verbose=0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_scalar_metric_may_mask_every_token_of_a_batch(jit_compile):
    def mean_logit_of_sevens(labels, logits):
        chosen = tf.cast(labels == 7, logits.dtype)
        return tf.reduce_sum(logits[..., 3] * chosen) / tf.reduce_sum(chosen)

    model, (x, _) = make_model(), make_data()
    y = np.where(np.arange(20).reshape(4, 5) < 2, 7, 8)
    model.compile(metrics=[mean_logit_of_sevens], jit_compile=jit_compile)
    expected = numpy_logits(model, x)[0, :2, 3].mean()
    assert model.evaluate(x, y, batch_size=2, verbose=0)[1] == pytest.approx(expected, 1e-5)
