"""The guided loss has the exact value, and the mean of its gradients is the exact gradient."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks
from tests import reference
from tests.small_models import V, make_data, make_model
from tests.support import MODES, SEED, assert_all_close, loss_and_gradients, make_batch, mirrored

BATCH = make_batch(vocab_size=30)
BATCH.labels[:] = [[29, 3, 3, 17], [8, 0, 0, 0], [20, 17, 11, 0]]
EVERY_OPTION = {
    "similarity": "cosine",
    "temperature": 0.4,
    "soft_cap": 3.0,
    "label_smoothing": 0.2,
    "z_loss": 0.05,
    "exclude": np.array([[1, 8, -1], [3, 28, 2], [5, 29, 6]]),
}
OPTIONS = pytest.mark.parametrize(
    "options",
    [{}, EVERY_OPTION, EVERY_OPTION | {"soft_cap": None}],
    ids=["plain", "every option", "no cap"],
)
guided = functools.partial(ssl.sampled_softmax_loss, sampler=ssl.GuidedSampler())


@pytest.fixture(autouse=True)
def blocks_of_eight(monkeypatch):
    for name in ("_IN_CACHE", "_LARGE"):
        monkeypatch.setattr(blocks, name, blocks.BlockSize(logits=1, least=8, most=8, multiple=1))


def exact_in_numpy(**options):
    def mean(*arrays):
        losses = reference.full(BATCH.labels, *arrays, BATCH.weights, **options)
        return losses.sum() / BATCH.weights.sum()

    return [mean(*BATCH.inputs[1:]), *reference.gradients(mean, *BATCH.inputs[1:])]


@OPTIONS
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_the_value_is_exact_and_so_is_the_mean_gradient(jit_compile, options):
    sources, count = [tf.Variable(x) for x in BATCH.inputs[1:]], 8000

    def draw(number):
        seed = tf.stack([7, number])
        with tf.GradientTape() as tape:
            loss = guided(
                BATCH.labels, *sources, num_sampled=10, weights=BATCH.weights, seed=seed, **options
            )
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, sources))]

    @tf.function(autograph=False, jit_compile=jit_compile)
    def draw_all():
        return tf.map_fn(draw, tf.range(count), fn_output_signature=[tf.float64] * 4)

    losses, *gradients = (values.numpy() for values in draw_all())
    loss, *expected = exact_in_numpy(**options)
    np.testing.assert_allclose(losses, loss, 1e-12)
    for found, exact in zip(gradients, expected, strict=True):
        errors, noise = found.mean(0) - exact, found.std(0) / np.sqrt(count)
        assert np.all(np.abs(errors) <= 4.5 * noise + 1e-7)
        assert np.linalg.norm(errors) < 0.01 * np.linalg.norm(exact) and noise.max() > 1e-6


@OPTIONS
@pytest.mark.parametrize("mode", MODES)
def test_a_sample_of_all_other_classes_gives_the_exact_gradient(mode, options):
    results = loss_and_gradients(
        mode, guided, BATCH, num_sampled=26, weights=BATCH.weights, seed=SEED, **options
    )
    assert_all_close(results, exact_in_numpy(**options), 1e-7)


def test_several_labels_and_a_table_in_shards():
    labels = tf.ragged.constant([[6, 7, 6], [0], [29, 4]])
    arrays = BATCH.hidden[0, :3].copy(), BATCH.table, BATCH.bias

    def total(hidden, table, bias):
        pairs = zip(labels.to_list(), hidden, strict=True)
        return sum(reference.several(ids, table @ state + bias) for ids, state in pairs)

    hidden, table, bias = sources = [tf.constant(x) for x in arrays]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        loss = guided(
            labels, hidden, tf.split(table, [11, 19]), bias, num_sampled=25, reduction="sum"
        )
    results = [loss, *map(tf.convert_to_tensor, tape.gradient(loss, sources))]
    assert_all_close(results, [total(*arrays), *reference.gradients(total, *arrays)], 1e-7)


def rows_of_gradient(labels, hidden, table, **options):
    table = tf.Variable(table)
    with tf.GradientTape() as tape:
        loss = guided(labels, hidden, table, seed=SEED, **options)
    return tape.gradient(loss, table).indices.numpy().tolist()


def test_the_gradient_has_the_labels_and_the_sample_each_once():
    rows = rows_of_gradient(*BATCH.inputs[:3], weights=BATCH.weights, num_sampled=5)
    assert len(rows) == len(set(rows)) == 6 + 5 and set(rows) > {29, 3, 17, 8, 20, 11}


def test_the_sample_follows_the_probabilities_and_the_weights():
    # Token 0 is sure of its label, in the last block. Its runner-up, 2, leads the first block.
    logits = np.full([3, 30], -20.0)
    logits[0, [29, 2]], logits[1, [1, 12, 25]], logits[2, [1, 5]] = [20, 0], 0, 0
    arguments = [29, 1, 1], np.eye(3), logits.T
    assert rows_of_gradient(*arguments, weights=[1, 1, 1e-9], num_sampled=2) == [1, 12, 25, 29]


@pytest.mark.parametrize("mode", MODES)
def test_padding_is_inert(mode):
    options = {"weights": BATCH.weights, "num_sampled": 5, "seed": SEED}
    spoiled = BATCH.replace(
        labels=np.where(BATCH.real, BATCH.labels, 999),
        hidden=np.where(BATCH.real[..., None], BATCH.hidden, np.nan),
    )
    expected = loss_and_gradients("eager", guided, BATCH, **options)
    assert_all_close(loss_and_gradients(mode, guided, spoiled, **options), expected)
    nothing = loss_and_gradients(mode, guided, spoiled, **options | {"weights": BATCH.weights * 0})
    assert not any(np.any(result) for result in nothing)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_training_may_be_a_tensor(mode):
    def loss(labels, hidden, table, bias, weights, training):
        flag = tf.equal(tf.reduce_sum(weights) > 0, training)
        return guided(
            labels, hidden, table, bias, weights=weights, num_sampled=5, seed=SEED, training=flag
        )

    def results(mode, training):
        return loss_and_gradients(mode, loss, BATCH, weights=BATCH.weights, training=training)

    assert_all_close(results(mode, False), exact_in_numpy(), 1e-7)
    assert_all_close(results(mode, True), results("eager", True))


def test_replicas_draw_different_samples():
    with mirrored().scope():
        table = tf.Variable(np.zeros([3000, 3]))

    def step():
        with tf.GradientTape() as tape:
            loss = guided(BATCH.labels, BATCH.hidden, table, num_sampled=5, seed=SEED)
        return tape.gradient(loss, table).indices

    first, second = mirrored().experimental_local_results(mirrored().run(step))
    assert len(first) == len(second) == 7 + 5 and set(first.numpy()) != set(second.numpy())


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_model_logs_the_exact_loss_and_resumes_from_a_file(jit_compile, tmp_path):
    (x, y), model = make_data(), make_model(tied=True, sampler=ssl.GuidedSampler(), num_sampled=4)
    model.compile(ssl.RowAdam(0.1, sparse_only=["embeddings"]), jit_compile=jit_compile)
    exact = float(model.head.loss(y, model(x, logits=False), training=False))
    assert model.train_on_batch(x, y) == pytest.approx(exact, 1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded.head.sampler, ssl.GuidedSampler)
    for one in (model, loaded):
        one.train_on_batch(x, y)
    assert_all_close(loaded.get_weights(), model.get_weights(), 1e-6)


def test_the_report():
    report = ssl.sampling_report(
        *BATCH.inputs, weights=BATCH.weights, sampler=ssl.GuidedSampler(), num_sampled=[2, 24]
    )
    small, whole = report.rows
    assert small.loss == whole.loss == pytest.approx(exact_in_numpy()[0])
    assert whole[2:] == pytest.approx((1, 1, 1)) and 0 < small.coverage < 0.9
    assert "no bias" in report.advice[0]


@pytest.mark.parametrize(
    ("options", "received"),
    [
        ({"negatives": "sequence"}, "negatives='sequence'"),
        ({"objective": "nce"}, "objective='nce'"),
        ({"remove_accidental_hits": False}, "remove_accidental_hits=False"),
        ({"num_sampled": 0}, "num_sampled=0"),
        ({"implementation": "tf.nn"}, "implementation='tf.nn'"),
        ({"likely": [1]}, "`likely`"),
    ],
)
def test_options_without_meaning_are_refused(options, received):
    message, options = f"With a GuidedSampler.* Received: {received}", {"num_sampled": 5} | options
    with pytest.raises(ValueError, match=message):
        guided(*BATCH.inputs, **options)
    if not {"implementation", "likely"} & set(options):
        with pytest.raises(ValueError, match=message):
            ssl.SampledSoftmax(V, sampler=ssl.GuidedSampler(), **options)


def test_another_sampler_cannot_wrap_it():
    with pytest.raises(TypeError, match="must itself be the `sampler`"):
        guided(*BATCH.inputs, num_sampled=5, sampler=lambda x: ssl.GuidedSampler()(x))


def test_what_all_rows_share_adds_no_noise_to_the_states_gradient():
    options = {"weights": BATCH.weights, "num_sampled": 3, "seed": SEED}
    plain, shifted = (
        loss_and_gradients("eager", guided, batch, **options)[1]
        for batch in (BATCH, BATCH.replace(table=BATCH.table + np.array([5.0, -3.0, 4.0])))
    )
    assert np.abs(plain - exact_in_numpy()[1]).max() > 1e-3  # The sample is too small to be exact.
    np.testing.assert_allclose(shifted, plain, atol=1e-9)
