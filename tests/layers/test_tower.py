"""A head whose rows a tower computes: in training, in evaluation, and in a file."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.models.next_item_models import make_histories, make_recommender, make_tower
from tests.small_models import H, V, dense_step, weights_of
from tests.support import assert_all_close

X, Y = make_histories()
STEPS = np.roll(X, 1, 0).clip(1) * (X > 0)


@keras.saving.register_keras_serializable("tests")
class CountingTower(keras.Layer):
    """Counts the ids that it gets, in training and outside."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed = keras.layers.Embedding(V, H)
        self.counts = self.add_weight(shape=[2], initializer="zeros", trainable=False)

    def build(self, _):
        self.embed.build(None)

    def call(self, ids, training=False):
        self.counts.assign_add(tf.one_hot(int(training), 2) * tf.cast(tf.size(ids), tf.float32))
        return self.embed(ids)

    def compute_output_shape(self, shape):
        return (*shape, H)


def few_rows(ids):
    assert (ids.shape[0] or 0) < 100
    return tf.zeros([tf.size(ids), H])


def counted_model():
    body = keras.Sequential(
        [keras.Input([None], dtype="int32"), keras.layers.Embedding(V, H, mask_zero=True)]
    )
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(V, 4, tower=CountingTower()))
    model.compile(ssl.RowAdam(0.1), metrics=[ssl.NDCG(), "accuracy"], jit_compile=False)
    return model, model.head.tower.counts


@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")
def test_the_exact_loss_trains_the_tower_as_dense_logits_would():
    model, other = (make_recommender(tower=True, num_sampled=V) for _ in range(2))
    model.compile(keras.optimizers.SGD(0.5), run_eagerly=True)
    loss = dense_step(other, keras.optimizers.SGD(0.5), X, STEPS)
    assert model.train_on_batch(X, STEPS) == pytest.approx(loss, 1e-5)
    assert_all_close(weights_of(model), weights_of(other), 1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_sampled_step_is_sparse_and_learns(jit_compile):
    tower_model = make_recommender(tower=True)
    model = ssl.SequenceModel(tower_model.body, tower_model.head, check_finite=not jit_compile)
    model.compile(ssl.RowAdam(0.05, sparse_only=["embeddings"]), jit_compile=jit_compile)
    history = model.fit(X, Y, validation_data=(X, Y), epochs=8, verbose=0).history
    assert history["val_loss"][-1] < 0.7 * history["val_loss"][0]
    exact = float(model.head.loss(Y, model(X, logits=False), training=False))
    assert history["val_loss"][-1] == pytest.approx(exact, 1e-5)


def test_training_computes_few_rows_and_each_pass_computes_all_once():
    model, counts = counted_model()
    model.head.adapt(Y)
    model.train_on_batch(X[:2], Y[:2])
    assert counts[0] == V and 4 <= counts[1] <= 6  # The first step's logged loss is exact.
    counts.assign([0, 0])
    model.evaluate(X, Y, batch_size=3, verbose=0)
    assert counts[0] == V
    model.predict(X, batch_size=3, verbose=0)
    model.recommender(3).predict(X, batch_size=3, verbose=0)
    assert counts[0] == 3 * V


def test_a_huge_tower_is_never_computed_whole_in_training():
    tower = keras.Sequential([keras.Input([], dtype="int32"), keras.layers.Lambda(few_rows)])
    body = keras.Sequential([keras.Input([None], dtype="int32"), keras.layers.Embedding(V, H)])
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(10**9, 8, tower=tower, use_bias=False))
    model.compile("sgd", run_eagerly=True)
    assert model.train_on_batch(X, Y) == pytest.approx(np.log(10**9), 1e-3)


def test_evaluation_sees_the_weights_that_a_callback_or_a_step_has_set():
    model, _ = counted_model()
    table = model.head.tower.embed.embeddings
    start = model.evaluate(X, Y, verbose=0)[0]
    table.assign(table * 100)
    assert model.test_on_batch(X, Y)[0] != pytest.approx(start)
    swap = keras.callbacks.LambdaCallback(on_test_begin=lambda _: table.assign(table * 0))
    assert model.evaluate(X, Y, callbacks=[swap], verbose=0)[0] == pytest.approx(np.log(V))


def sharing_all():
    tower = CountingTower()
    body = keras.Sequential([keras.Input([None], dtype="int32"), tower, keras.layers.Dense(H)])
    return ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8, tower=tower))


def sharing_a_part_of_a_functional():
    ids, embed = keras.Input([], dtype="int32"), keras.layers.Embedding(V, H)
    tower = keras.Model(ids, embed(ids) + make_tower()(ids))
    history = keras.Input([None], dtype="int32")
    body, seen = keras.Model(history, embed(history) * 2), keras.Model(history, history[:, :2])
    return ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8, tower=tower), seen=seen)


@pytest.mark.parametrize(
    "make", [lambda: make_recommender(tower=True), sharing_all, sharing_a_part_of_a_functional]
)
def test_a_file_keeps_what_the_tower_shares_with_the_body(make, tmp_path):
    model = loaded = make()
    model.compile(ssl.RowAdam(0.1), metrics=[ssl.RecallAtK(3)], run_eagerly=True)
    model.train_on_batch(X, STEPS)
    for _ in range(2):
        loaded.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    for one in (model, loaded):
        one.fit(X, STEPS, shuffle=False, verbose=0)
    assert_all_close(loaded.get_weights(), model.get_weights(), 1e-6)
    left = make_histories(left=True)
    assert loaded.evaluate(*left, verbose=0) == pytest.approx(model.evaluate(*left, verbose=0))


def test_sharing_that_a_file_would_lose_is_refused(tmp_path):
    tower = CountingTower()
    body = keras.Sequential([keras.Input([None], dtype="int32"), tower.embed])
    with pytest.raises(ValueError, match="To be saved, `tower` must be a layer of the body"):
        ssl.SequenceModel(body, ssl.SampledSoftmax(V, tower=tower)).save(tmp_path / "model.keras")


def test_the_plain_model_has_the_same_logits():
    model = make_recommender(tower=True)
    np.testing.assert_allclose(model.to_model()(X), model(X), atol=1e-5)


def test_bad_towers_are_refused():
    for options, error, message in [
        ({"tower": lambda ids: ids}, TypeError, "`tower` must be a Keras layer"),
        ({"sampler": ssl.GuidedSampler()}, ValueError, "With `tower`, `sampler` must not be"),
        ({"tie_to": keras.layers.Embedding(V, H)}, ValueError, "`tie_to` must be None"),
        ({"embeddings_regularizer": "l2"}, ValueError, "With `tower`, that layer owns the table"),
    ]:
        with pytest.raises(error, match=message):
            ssl.SampledSoftmax(V, **{"tower": make_tower()} | options)
    with pytest.raises(ValueError, match=r"H=7\. Received: outputs of shape \(None, 4\)"):
        ssl.SampledSoftmax(V, tower=make_tower()).build((None, 7))
