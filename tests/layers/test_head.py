import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss import compat
from tests import reference
from tests.support import MODES, assert_all_close, make_batch, run

BATCH = make_batch(dtype=np.float32)
UNUSED = sorted(set(range(12)) - set(BATCH.labels.ravel()))[:2]


def make_head(**options):
    head = ssl.SampledSoftmax(12, 5, **options)
    head.build([None, None, 3])
    head.embeddings.assign(BATCH.table)
    if head.bias is not None:
        head.bias.assign(BATCH.bias)
    return head


def test_logits_and_the_exact_loss_follow_the_options():
    options = {"similarity": "cosine", "temperature": 0.5, "exclude": UNUSED}
    head = make_head(label_smoothing=0.2, **options)
    expected = reference.full(*BATCH.inputs, BATCH.weights, **options)
    logits = head(BATCH.hidden)
    assert not tf.nn.softmax(logits).numpy()[..., UNUSED].any()
    from_logits = tf.nn.sparse_softmax_cross_entropy_with_logits(BATCH.labels, logits)
    exact = head.loss(
        BATCH.labels, BATCH.hidden, weights=BATCH.weights, reduction="none", training=None
    )
    assert_all_close([from_logits * BATCH.weights, exact], [expected] * 2, 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_each_training_call_draws_anew_as_a_seed_generator_would(mode):
    options = {"sampler": ssl.UniformSampler(), "label_smoothing": 0.1, "ignore_class": 3}
    head, generator = make_head(seed=7, **options), keras.random.SeedGenerator(7)
    losses = run(mode, lambda y: [head.loss(y, BATCH.hidden) for _ in range(2)], BATCH.labels)
    expected = [
        ssl.sampled_softmax_loss(*BATCH.inputs, num_sampled=5, seed=generator, **options)
        for _ in range(2)
    ]
    assert expected[0] != expected[1]
    assert_all_close(losses, expected, 1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_custom_loop_builds_the_layer_and_gets_sparse_gradients(policy):
    head = ssl.SampledSoftmax(1000, 5, dtype=policy)

    @tf.function
    def gradients():
        with tf.GradientTape() as tape:
            loss = head.loss(BATCH.labels, tf.cast(BATCH.hidden, head.compute_dtype))
        return tape.gradient(loss, head.trainable_variables)

    assert [len(gradient.indices) <= 5 + 12 for gradient in gradients()] == [True, True]


def test_in_a_subclassed_model(tmp_path):
    class Model(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.embed = keras.layers.Embedding(12, 8)
            self.head = ssl.SampledSoftmax(12, 5, tie_to=self.embed)

        def call(self, ids, training=None):
            hidden = self.embed(ids)
            self.add_loss(self.head.loss(ids, hidden, training=training))
            return hidden

    model = Model()
    model.compile(keras.optimizers.Adam(0.1))
    model.fit(np.tile(np.arange(12), (60, 1)), batch_size=1, verbose=0)
    assert [tuple(v.shape) for v in model.trainable_variables] == [(12, 8), (12,)]
    logits = model.head(model(BATCH.labels))
    np.testing.assert_array_equal(np.argmax(logits, -1), BATCH.labels)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Model": Model})
    np.testing.assert_array_equal(loaded.head(loaded(BATCH.labels)), logits)


def test_a_tied_layer_in_a_functional_model_reloads_tied(tmp_path):
    ids, embed = keras.Input([None], dtype="int32"), keras.layers.Embedding(12, 3, mask_zero=True)
    model = keras.Model(ids, ssl.SampledSoftmax(12, tie_to=embed, name="head")(embed(ids)))
    assert model.output.shape == (None, None, 12)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("head").tie_to is loaded.get_layer(embed.name)
    np.testing.assert_array_equal(loaded(BATCH.labels), model(BATCH.labels))
    with pytest.raises((TypeError, ValueError), match="would be a new embedding"):
        keras.models.clone_model(model)


def test_a_tied_table_belongs_to_the_embedding():
    embed = keras.layers.Embedding(12, 3)
    head = make_head(tie_to=embed)
    assert head.embeddings is embed.embeddings
    assert [variable.name for variable in head.trainable_variables] == ["bias"]
    head.trainable = False
    assert embed.trainable


def test_ragged_states_give_ragged_logits():
    head, hidden = make_head(), tf.RaggedTensor.from_tensor(BATCH.hidden, BATCH.lengths)
    assert_all_close([head(hidden).values], [head(BATCH.hidden)[BATCH.real]], 1e-6)


@pytest.mark.parametrize("use_bias", [True, False])
def test_from_and_to_dense(use_bias):
    dense = keras.layers.Dense(12, use_bias=use_bias, bias_initializer="normal")
    logits = dense(BATCH.hidden)
    head = ssl.SampledSoftmax.from_dense(dense, num_sampled=5)
    assert head.num_sampled == 5
    assert_all_close([head(BATCH.hidden), head.to_dense()(BATCH.hidden)], [logits] * 2, 1e-6)
    assert_all_close(head.to_dense().get_weights(), dense.get_weights(), 0)

    head = make_head(use_bias=use_bias, dtype="mixed_float16", temperature=0.5, exclude=UNUSED)
    assert_all_close([head.to_dense()(BATCH.hidden)], [head(BATCH.hidden)], 1e-5)


def test_the_config_holds_every_option():
    head = make_head(
        sampler=ssl.UnigramSampler(np.arange(12), 0.5),
        negatives="sequence",
        ignore_class=np.int64(3),
        label_smoothing=0.1,
        similarity="cosine",
        temperature=0.5,
        exclude=np.array(UNUSED),
        use_bias=False,
        seed=3,
    )
    copy = ssl.SampledSoftmax.from_config(head.get_config())
    copy.build([None, 3])
    copy.embeddings.assign(BATCH.table)
    assert copy.loss(*BATCH.inputs[:2]) == head.loss(*BATCH.inputs[:2])


def built_dense(activation=None):
    dense = keras.layers.Dense(12, activation)
    dense.build([None, 3])
    return dense


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ssl.SampledSoftmax(0), "`vocab_size` must be an int"),
        (lambda: ssl.SampledSoftmax(12, -1), "`num_sampled` must be an int"),
        (lambda: make_head(sampler=ssl.UniformSampler), "`sampler` must be a sampler object"),
        (lambda: make_head(negatives="row"), "`negatives` must be one of"),
        (lambda: make_head(ignore_class=0.5), "`ignore_class` must be an int"),
        (lambda: make_head(temperature=0), "`temperature` must be positive"),
        (lambda: make_head(temperature=tf.Variable(1.0)), "pass a learned one to `loss`"),
        (lambda: make_head(seed=[1, 2]), "`seed` must be None or an int"),
        (lambda: make_head(exclude=[12]), "V=12. Received: 12"),
        (lambda: make_head(exclude=[[1]]), "`exclude` must be a list of ints"),
        (lambda: make_head(tie_to=built_dense()), "`tie_to` must be a keras.layers.Embedding"),
        (lambda: make_head(tie_to=keras.layers.Embedding(13, 3)), "12 rows. Received: 13"),
        (lambda: make_head(tie_to=keras.layers.Embedding(12, 4)), r"with Dense\(4\)"),
        (lambda: make_head()(np.ones([2, 5])), "The last axis of `hidden` must be H"),
        (lambda: make_head(similarity="cosine").to_dense(), "needs similarity='dot'"),
        (lambda: ssl.SampledSoftmax(12).to_dense(), "needs a built layer"),
        (lambda: ssl.SampledSoftmax.from_dense(keras.layers.Dense(3)), "built"),
        (lambda: ssl.SampledSoftmax.from_dense(built_dense("relu")), "no activation"),
        (lambda: ssl.SampledSoftmax.from_dense(built_dense(), temperature=2), "keep the logits"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_another_keras_backend_is_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    for make in (
        lambda: ssl.SampledSoftmax(12),
        lambda: ssl.SequenceModel(None, None),
        ssl.Perplexity,
        compat.SequenceLoss,
    ):
        with pytest.raises(RuntimeError, match=r"'jax'.*KERAS_BACKEND=tensorflow"):
            make()
