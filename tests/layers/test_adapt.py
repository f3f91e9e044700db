import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import H, V, make_data

X, Y = make_data()
COUNTS = np.bincount(Y[Y > 0], minlength=V)
SHARES = np.maximum(COUNTS, 0.5) / np.maximum(COUNTS, 0.5).sum()


def tied_model(**options):
    keras.utils.set_random_seed(0)
    embed = keras.layers.Embedding(V, H)
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed])
    head = ssl.SampledSoftmax(V, 8, tie_to=embed, ignore_class=0, seed=1, **options)
    return ssl.SequenceModel(body, head)


def assert_draws_by(head, counts):
    hidden = tf.random.stateless_normal([*Y.shape, H], [0, 0])
    by_name = head.loss(Y, hidden, seed=[1, 2], sampler=ssl.UnigramSampler(counts))
    assert head.loss(Y, hidden, seed=[1, 2]) == by_name


FORMS = {
    "array": lambda: Y,
    "list": Y.tolist,
    "flat": Y.ravel,
    "ragged": lambda: tf.RaggedTensor.from_tensor(Y, padding=0),
    "dataset": lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(3),
    "weighted": lambda: tf.data.Dataset.from_tensor_slices((X, np.where(Y, Y, 9), Y > 0)),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_counts_and_starts_the_bias(form):
    head = tied_model().head
    head.adapt(FORMS[form]())
    np.testing.assert_allclose(np.exp(head.bias.numpy()), SHARES, 1e-5)
    assert_draws_by(head, COUNTS)


@pytest.mark.parametrize("built", [False, True])
def test_the_last_call_counts_and_the_temperature_is_allowed_for(built):
    head = ssl.SampledSoftmax(V, temperature=0.25, ignore_class=0)
    if built:
        head.build([None, H])
    head.adapt([5, 5, 6])
    head.adapt(Y)
    np.testing.assert_allclose(tf.nn.softmax(head(tf.zeros([1, H])))[0], SHARES, 1e-5)


@pytest.mark.parametrize("kind", ["trained", "frozen", "initialised"])
def test_a_bias_that_is_the_users_stays(kind):
    head = tied_model(bias_initializer="zeros" if kind == "initialised" else None).head
    if kind == "trained":
        head.bias.assign(np.arange(V) / V)
    head.bias.trainable = kind != "frozen"
    before = head.bias.numpy()
    head.adapt(Y)
    np.testing.assert_array_equal(head.bias.numpy(), before)
    assert_draws_by(head, COUNTS)


def test_a_named_sampler_stays():
    head = tied_model(sampler=ssl.UnigramSampler(np.arange(V))).head
    head.adapt(Y)
    assert_draws_by(head, np.arange(V))


@pytest.mark.parametrize("kind", ["unigram", "in batch"])
def test_a_new_tied_head_changes_no_logit(kind):
    samplers = {"unigram": ssl.UnigramSampler(COUNTS), "in batch": ssl.InBatchSampler(COUNTS)}
    model = tied_model(sampler=samplers[kind])
    table = model.head.embeddings.numpy()
    np.testing.assert_allclose(model(X), table[X] @ table.T, atol=1e-7)


def test_a_tied_nce_head_starts_normalised():
    np.testing.assert_allclose(np.exp(tied_model(objective="nce").head.bias.numpy()), 1 / V, 1e-6)


def test_a_model_that_has_trained_takes_the_counts_up():
    late, named = tied_model(use_bias=False), tied_model(use_bias=False)
    named.head.sampler = ssl.UnigramSampler(COUNTS)
    for model in (late, named):
        model.compile(keras.optimizers.SGD(0.0))
        model.train_on_batch(X, Y)
        model.head.adapt(Y)
        model.optimizer.learning_rate = 1.0
        model.train_on_batch(X, Y)
    np.testing.assert_allclose(late.head.embeddings, named.head.embeddings, 1e-6)


def test_the_counts_are_saved_and_resized(tmp_path):
    model = tied_model()
    model.head.adapt(Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(X), model(X))
    assert_draws_by(loaded.head, COUNTS)
    typical = np.median(COUNTS[COUNTS > 0])
    assert_draws_by(ssl.resize_vocabulary(loaded, V + 2).head, [*COUNTS, typical, typical])


def test_bad_labels_change_nothing():
    head = tied_model().head
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"labels in `labels` must .* 30"):
        head.adapt([1, V])
    with pytest.raises(ValueError, match="nothing but padding"):
        head.adapt([[0, 0]])
    with pytest.raises(ValueError, match="`labels` must be finite"):
        head.adapt(tf.data.Dataset.from_tensors(Y).repeat())
    for labels in ((X, Y), iter(Y)):
        with pytest.raises(TypeError, match=r"`labels` must be .* or a tf.data.Dataset"):
            head.adapt(labels)
    with pytest.raises(RuntimeError, match="eagerly"):
        tf.function(lambda: head.adapt(Y), autograph=False)()
    assert not head.bias.numpy().any() and "adapted" not in head.get_config()
