"""`resize_vocabulary` keeps the old logits and the optimiser's state, and adds usable classes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.models.next_item_models import make_histories, make_recommender
from tests.small_models import H, V
from tests.support import assert_all_close

X, Y = make_histories()
COUNTS, BIGGER = np.arange(V) + 1.0, V + 3


def trained(model, optimizer=None):
    model.compile(optimizer or ssl.RowAdam(0.01), metrics=[ssl.NDCG(5)], run_eagerly=True)
    model.train_on_batch(X, Y)
    return model


def logits_of(model):
    return np.asarray(model.head(model(X, logits=False)))


def positions(x):
    return x + tf.cast(tf.range(tf.shape(x)[1]), x.dtype)[:, None]


class Body(keras.Layer):
    """Not registered, and with its own name for the size."""

    def __init__(self, num_items, inner=5, **kwargs):
        super().__init__(**kwargs)
        self.embed = keras.layers.Embedding(num_items or V, H, mask_zero=True)
        self.widen, self.narrow = keras.layers.Dense(inner, "sigmoid"), keras.layers.Dense(H)

    def compute_mask(self, ids, mask):
        return self.embed.compute_mask(ids)

    def call(self, ids):
        return self.narrow(self.widen(self.embed(ids)))


def subclassed(*arguments):
    return ssl.SequenceModel(Body(*arguments), ssl.SampledSoftmax(V, 8))


def converted(last):
    add = keras.layers.Lambda(positions, output_shape=lambda shape: shape, mask=lambda x, m: m)
    layers = keras.layers.Embedding(V, H, mask_zero=True), add, last
    return ssl.from_model(keras.Sequential([keras.Input([None], dtype="int32"), *layers]), 8)


MODELS = {
    "tied": lambda: make_recommender(sampler=ssl.UnigramSampler(COUNTS), exclude=[0]),
    "tower": lambda: make_recommender(tower=True, sampler=ssl.InBatchSampler(COUNTS)),
    "learned": lambda: make_recommender(sampler=ssl.LearnedUnigramSampler(V)),
    "subclassed": lambda: subclassed(V),
    "converted": lambda: converted(keras.layers.Dense(V, "softmax")),
    "einsum": lambda: converted(keras.layers.EinsumDense("abc,cd->abd", (None, V), bias_axes="d")),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_old_logits_stay_and_new_classes_start_at_their_mean_and_learn(make):
    model = trained(make())
    before, bigger = logits_of(model), ssl.resize_vocabulary(model, BIGGER)
    after, usual = logits_of(bigger), before[0, 0] > -1e29
    np.testing.assert_allclose(after[..., :V], before, atol=1e-5)
    np.testing.assert_allclose(after[..., -1], before[..., usual].mean(-1), atol=1e-5)
    assert bigger.to_model()(X).shape[-1] == BIGGER and bigger.optimizer.iterations == 1

    x, y = np.array([[V + 1], [1]]), np.array([V + 2, 2])  # Two, for in-batch negatives.
    first = bigger.evaluate(x, y, verbose=0, return_dict=True)
    for _ in range(4):
        bigger.train_on_batch(x, y)
    assert bigger.evaluate(x, y, verbose=0)[0] < first["loss"] and "ndcg_at_5" in first
    np.testing.assert_array_equal(logits_of(model), before)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: ssl.RowAdam(keras.optimizers.schedules.CosineDecay(0.1, 4), weight_decay=0.1),
        lambda: keras.optimizers.Adam(0.1, use_ema=True),
        lambda: ssl.RowLossScaleOptimizer(keras.optimizers.Adagrad(0.1)),
    ],
)
def test_the_next_step_is_that_of_the_old_model(optimizer):
    def sampler(request):
        return tf.constant([[1, 2, 3]]), tf.ones_like(request.labels, tf.float32), tf.ones([1, 3])

    model = trained(make_recommender(sampler=sampler, num_sampled=3), optimizer())
    bigger = ssl.resize_vocabulary(model, BIGGER)
    new_rows = bigger.head.embeddings.numpy()[V:]
    for one in (model, bigger):
        one.train_on_batch(X, Y)
        one.optimizer.finalize_variable_values(one.trainable_variables)
    old = model.get_weights()
    pairs = zip(bigger.get_weights(), old, strict=True)
    assert_all_close([x[tuple(map(slice, like.shape))] for x, like in pairs], old, 1e-6)
    np.testing.assert_allclose(bigger.head.embeddings.numpy()[V:], new_rows, atol=1e-6)


@pytest.mark.parametrize("among_several", {False, hasattr(keras.optimizers, "OptimizerMap")})
def test_new_rows_owe_no_weight_decay_for_earlier_steps(among_several):
    optimizer = ssl.RowAdam(0.1, weight_decay=1.0)
    if among_several:
        by_path = keras.optimizers.OptimizerMap(keras.optimizers.SGD(), {".*embeddings": optimizer})
        optimizer = keras.optimizers.MultiOptimizer(by_path)
    bigger = ssl.resize_vocabulary(trained(make_recommender(), optimizer), BIGGER)
    table, row = bigger.head.embeddings, bigger.head.embeddings.numpy()[V]
    optimizer = bigger.optimizer.optimizers[0] if among_several else bigger.optimizer
    optimizer.apply([tf.IndexedSlices(tf.zeros([1, H]), tf.constant([V]))], [table])
    np.testing.assert_allclose(table.numpy()[V], 0.9 * row, 1e-5)


@pytest.mark.parametrize("name", ["tied", "learned"])
def test_the_sampler_draws_the_new_classes_as_it_does_a_typical_one(name):
    model = trained(MODELS[name]())
    sampler = ssl.resize_vocabulary(model, BIGGER).head.sampler
    old, counts = np.array(model.head.sampler.counts), np.array(sampler.counts)
    assert counts.tolist() == [*old, *[np.median(old[old > 0])] * 3]
    request = ssl.SampleRequest(num_sampled=1, vocab_size=BIGGER, labels=[V + 2], seed=[1, 2])
    masses = np.maximum(counts, 0.5) ** 0.75
    assert float(sampler(request)[1][0]) == pytest.approx(masses[-1] / masses.sum())


def test_under_a_cosine_new_classes_are_not_favoured():
    model = make_recommender(similarity="cosine", use_bias=False)
    model.head.embeddings.assign_add(np.ones([V, H]))
    rows = model.head.embeddings.numpy()
    query = np.mean(rows / np.linalg.norm(rows, axis=1, keepdims=True), 0, keepdims=True)
    logits = ssl.resize_vocabulary(model, BIGGER).head(query).numpy()[0]
    np.testing.assert_allclose(logits[V:], logits[:V].mean(), 1e-5)


def with_features(features):
    known = keras.layers.Embedding(*features.shape, weights=[features], trainable=False)
    tower = keras.Sequential([keras.Input([], dtype="int32"), known, keras.layers.Dense(H)])
    body = keras.Sequential([keras.Input([None], dtype="int32"), known, keras.layers.Dense(H)])
    return ssl.SequenceModel(
        body, ssl.SampledSoftmax(len(features), 8, tower=tower, use_bias=False)
    )


def test_a_new_item_is_ranked_by_its_features(tmp_path):
    features = np.random.default_rng(0).normal(size=(V, 3))
    model = with_features(features)
    model.compile(ssl.RowAdam(0.1), run_eagerly=True)
    model.train_on_batch(X, X)
    into = with_features(np.concatenate([features, features[[7, 8, 9]]]))
    ssl.resize_vocabulary(model, BIGGER, into=into).save(tmp_path / "bigger.keras")
    logits = keras.saving.load_model(tmp_path / "bigger.keras")(X)
    np.testing.assert_allclose(logits, model(X).numpy()[..., [*range(V), 7, 8, 9]], atol=1e-5)


def test_into_keeps_the_new_rows_of_a_frozen_tied_table():
    rows = np.random.default_rng(0).normal(size=(BIGGER, H)).astype(np.float32)
    models = [make_recommender(size=size) for size in (V, BIGGER)]
    for model in models:
        model.head.embeddings.assign(rows[: model.head.vocab_size])
        model.head.tie_to.trainable = False
    bigger = ssl.resize_vocabulary(models[0], BIGGER, into=models[1])
    np.testing.assert_array_equal(bigger.head.embeddings, rows)


def test_any_embedding_of_into_may_have_more_rows():
    model, into = trained(subclassed(7 + V)), ssl.SampledSoftmax(BIGGER, 8)
    bigger = ssl.resize_vocabulary(model, BIGGER, into=ssl.SequenceModel(Body(9 + V), into))
    old, new = (one.body.embed.embeddings.numpy() for one in (model, bigger))
    np.testing.assert_allclose(new, [*old, *[old.mean(0)] * 2], atol=1e-6)
    x, y = np.array([[V + 8]]), np.array([V + 2])
    first = bigger.evaluate(x, y, verbose=0)[0]
    bigger.train_on_batch(x, y)
    assert bigger.evaluate(x, y, verbose=0)[0] < first


def test_into_must_give_the_same_logits():
    model, other = make_recommender(), make_recommender(size=BIGGER)
    other.body.layers[-1].activation = keras.activations.sigmoid
    warmer = make_recommender(size=BIGGER, temperature=2.0)
    for into, message in [(other, "other states"), (warmer, "`temperature` is 2.0, and not 1")]:
        with pytest.raises(ValueError, match=message):
            ssl.resize_vocabulary(model, BIGGER, into=into)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [((None,), "still has 30 rows"), ((V + 1,), "still has 31 rows"), ((V, V), "other states")],
)
def test_a_size_that_the_config_hides_or_has_twice_is_refused(arguments, reason):
    with pytest.raises(ValueError, match=f"{reason}.* pass it as `into`"):
        ssl.resize_vocabulary(trained(subclassed(*arguments)), BIGGER)


def test_a_tower_over_attributes_needs_those_of_the_new_items():
    model = with_features(np.arange(V * 3.0).reshape(V, 3) % 4)
    with pytest.raises(ValueError, match=r"whole numbers, such as attributes.* pass it as `into`"):
        ssl.resize_vocabulary(model, BIGGER)


@pytest.mark.parametrize("position", [0, -1], ids=["embedding", "last layer"])
def test_a_table_with_lora_is_refused(position):
    trainer = converted(keras.layers.Dense(V))
    trainer.to_model().layers[position].enable_lora(2)
    with pytest.raises(ValueError, match="Resize the model before `enable_lora`"):
        ssl.resize_vocabulary(trainer, BIGGER)


def test_bad_arguments_are_refused():
    model = make_recommender()
    for size in (V - 1, 10**12):
        with pytest.raises(ValueError, match=f"`new_size` must be an int from {V} to"):
            ssl.resize_vocabulary(model, size)
    for size, into, message in [
        (BIGGER, make_recommender(), f"Received: one with {V}"),
        (V, model, "shares its weights"),
        (BIGGER, make_recommender(tower=True, size=BIGGER), "it has 8 weights, and not 6"),
    ]:
        with pytest.raises(ValueError, match=message):
            ssl.resize_vocabulary(model, size, into=into)
    with pytest.raises(TypeError, match="`model` must be a SequenceModel"):
        ssl.resize_vocabulary(model.body, BIGGER)
