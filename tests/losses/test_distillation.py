import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.base.private_apis import set_keras_mask
from sampled_seq_loss.projection import blocks
from tests import on_logits
from tests.support import MODES, SEED, assert_all_close, loss_and_gradients, make_batch, run

V = 22
BATCH, WIDE = make_batch(vocab_size=V), make_batch(seed=1, vocab_size=V, hidden_size=5)
BY_ROW = np.array([[1, 9, 0], [6, 7, 3], [7, 21, 2]])
KINDS = ["forward", "reverse", "jensen_shannon"]
TEACHER = ssl.Teacher(*WIDE.inputs[1:])
OWN = {"similarity": "cosine", "temperature": 0.4, "soft_cap": 3.0}
SHAPING = {"temperature": 2.0, "student_temperature": 0.5, "soft_cap": 4.0, "exclude": BY_ROW}
STORED = ssl.top_k(*WIDE.inputs[1:], k=5)


@pytest.fixture(autouse=True)
def blocks_of_eight(monkeypatch):
    for name in ("_IN_CACHE", "_LARGE"):
        monkeypatch.setattr(blocks, name, blocks.BlockSize(1, 8, 8, 1))


def expected(kind="forward", shaped=False, stored=False):
    common = {"divisor": 2.0, "exclude": BY_ROW} if shaped else {}
    own = {"temperature": 0.5, "soft_cap": 4.0} if shaped else {}
    arrays = map(tf.constant, WIDE.inputs[1:])
    teacher, _ = on_logits.log_probs(*arrays, **common, **(OWN if shaped and not stored else {}))
    if stored:
        teacher = tf.nn.log_softmax(np.where(np.eye(V)[STORED.indices].any(2), teacher, -1e9))

    def mean(*arrays):
        student, _ = on_logits.log_probs(*arrays, **common, **own)
        losses = on_logits.divergence(kind, teacher, student)
        return tf.reduce_sum(losses * BATCH.weights) / BATCH.weights.sum()

    return on_logits.with_gradients(mean, BATCH)


def found(mode, teacher, **options):
    def loss(labels, *arguments, **options):
        return ssl.distillation_loss(teacher, *arguments, **options)

    return loss_and_gradients(mode, loss, BATCH, weights=BATCH.weights, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_matches_dense_logits(kind, mode):
    teacher = dataclasses.replace(TEACHER, embeddings=np.split(WIDE.table, [5]), **OWN)
    assert_all_close(found(mode, teacher, divergence=kind, **SHAPING), expected(kind, True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_student_in_shards_and_a_teacher_that_gets_no_gradient(kind):
    sources = [tf.Variable(x) for x in WIDE.inputs[1:]]

    def loss(hidden, table, bias):
        with tf.device("CPU:1"):
            table = [table[:9] + 0, table[9:] + 0]
        options = {"weights": BATCH.weights, "divergence": kind}
        return ssl.distillation_loss(ssl.Teacher(*sources), hidden, table, bias, **options)

    with tf.GradientTape() as tape:
        results = on_logits.with_gradients(loss, BATCH)
    assert_all_close(results, expected(kind))
    assert tape.gradient(results[0], sources) == [None] * 3


@pytest.mark.parametrize("mode", MODES)
def test_a_stored_teacher_is_the_softmax_of_its_scores(mode):
    filled = [np.pad(x, [(0, 0), (0, 2), (0, 1)], constant_values=-1) for x in STORED]
    assert_all_close(found(mode, ssl.TopK(*filled), **SHAPING), expected(shaped=True, stored=True))


@pytest.mark.parametrize(
    ("stored", "labels", "xla"),
    [(False, None, False), (False, BATCH.labels, True), (True, None, False)],
)
def test_with_a_sample_the_value_is_exact_and_so_is_the_mean_gradient(stored, labels, xla):
    sources, count = [tf.Variable(x) for x in BATCH.inputs[1:]], 2500
    options = {"num_sampled": 2 if stored else 8, "weights": BATCH.weights, "labels": labels}

    def draw(number):
        with tf.GradientTape() as tape:
            teacher, seed = STORED if stored else TEACHER, tf.stack([7, number])
            loss = ssl.distillation_loss(teacher, *sources, seed=seed, **options)
        gradients = tape.gradient(loss, sources)
        assert all(isinstance(x, tf.IndexedSlices) for x in gradients[1:])
        return [loss, *map(tf.convert_to_tensor, gradients)]

    @tf.function(autograph=False, jit_compile=xla)
    def draw_all():
        return tf.map_fn(draw, tf.range(count), fn_output_signature=[tf.float64] * 4)

    losses, *gradients = (values.numpy() for values in draw_all())
    loss, *exact = expected(stored=stored)
    np.testing.assert_allclose(losses, loss, 1e-12)
    assert np.count_nonzero(gradients[2], axis=1).max() < V
    for one, other in zip(gradients, exact, strict=True):
        errors, noise = one.mean(0) - other, one.std(0) / np.sqrt(count)
        assert np.all(np.abs(errors) <= 4.5 * noise + 1e-7) and noise.max() > 1e-6
        assert np.linalg.norm(errors) < 0.05 * np.linalg.norm(other)


@pytest.mark.parametrize("stored", [False, True])
def test_each_way_to_mark_padding_gives_the_same_and_padding_is_inert(stored):
    def ragged(values):
        return tf.RaggedTensor.from_tensor(values, BATCH.lengths)

    def spoilt(values):
        return np.where(BATCH.real[..., None], values, np.nan)

    def losses(change, **options):
        teacher = dataclasses.replace(TEACHER, hidden=change(WIDE.hidden))
        teacher = ssl.TopK(change(STORED.values), STORED.indices) if stored else teacher
        arguments = change(BATCH.hidden), BATCH.table, BATCH.bias
        return ssl.distillation_loss(teacher, *arguments, reduction="none", **options)

    results = [
        losses(ragged).to_tensor(),
        losses(spoilt, lengths=BATCH.lengths),
        losses(spoilt, labels=np.where(BATCH.real, 1, -100), ignore_class=-100),
    ]
    assert_all_close(results, [results[0]] * 3)
    mean = np.average(results[0], weights=BATCH.weights)
    assert mean == pytest.approx(float(expected(stored=stored)[0]))


def test_one_label_a_row_takes_both_sides_last_real_states():
    def head(batch, **options):
        layer = ssl.SampledSoftmax(V, dtype="float64", ignore_class=0, **options)
        layer.build(batch.hidden.shape)
        layer.set_weights([batch.table, batch.bias, *layer.get_weights()[2:]])
        return layer, tf.RaggedTensor.from_tensor(batch.hidden, BATCH.lengths)

    (teacher, states), (student, hidden) = (
        head(WIDE, exclude=[4], **OWN),
        head(BATCH, temperature=0.5),
    )
    sides = [
        on_logits.log_probs(*map(tf.constant, x.inputs[1:]), divisor=3.0, **options)[0]
        for x, options in ((WIDE, OWN | {"exclude": [[4]]}), (BATCH, {"temperature": 0.5}))
    ]
    last = on_logits.kl(*sides).numpy()[range(3), BATCH.lengths - 1]
    options = {"labels": [1, 0, 2], "temperature": 3.0, "num_sampled": 3, "reduction": "none"}
    losses = student.distillation_loss(teacher.as_teacher(states), hidden, **options)
    assert_all_close([losses], [last * [1, 0, 1]])


def masked(values, mask):
    set_keras_mask(values := tf.constant(values), tf.constant(mask))
    return values


def test_a_teacher_without_a_mask_is_read_at_the_students_last_steps():
    def losses(hidden, **options):
        return ssl.distillation_loss(
            TEACHER, hidden, *BATCH.inputs[2:], reduction="none", **options
        )

    last = losses(BATCH.hidden).numpy()[range(3), BATCH.lengths - 1]
    ragged = tf.RaggedTensor.from_tensor(BATCH.hidden, BATCH.lengths)
    for hidden in (masked(BATCH.hidden, BATCH.real), ragged):
        assert_all_close([losses(hidden, labels=[1, 1, 1])], [last])
    with pytest.raises(ValueError, match="a vector for each row of the student's"):
        losses(BATCH.hidden[:, 0])


def changed(place, value):
    ids = STORED.indices.numpy()
    ids[place] = value
    return ssl.TopK(STORED.values, ids)


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        (ssl.Teacher(WIDE.hidden, WIDE.table[:20]), {}, "student's V=22 classes.* of 20"),
        (ssl.Teacher(WIDE.hidden, BATCH.table), {}, "In `teacher`: The last axis"),
        (ssl.Teacher(WIDE.hidden[:2], WIDE.table), {}, "student's 3 rows. Received: 2"),
        (ssl.Teacher(WIDE.hidden[:, 0], WIDE.table), {}, r"each row and step.*\(3, 5\)"),
        (ssl.Teacher(WIDE.hidden[:, :3], WIDE.table), {}, "3 steps, and a token at row 0, step 3"),
        (ssl.Teacher(np.tile(WIDE.hidden, [1, 2, 1]), WIDE.table), {}, "student's 4 steps.*: 8"),
        (ssl.Teacher(masked(WIDE.hidden, ~BATCH.real), WIDE.table), {}, "padding at row 0, step 0"),
        (ssl.Teacher(*WIDE.inputs[1:], exclude=range(V)), {}, "not excluded. Received: none at"),
        (changed((2, 1, 3), 22), {}, "with V=22, or -1. Received: 22 at row 2, step 1"),
        (changed((1, 0), 4), {}, "Received: 4 twice at row 1, step 0"),
        (changed((1, 0), -1), {}, "Received: none at row 1, step 0"),
        (ssl.TopK(STORED.values[..., :4], STORED.indices), {}, "one K. Received: 4 and 5"),
        (ssl.TopK(*STORED[::-1]), {}, "must be floats, and come first"),
        (WIDE.hidden, {}, "must be a Teacher"),
        (TEACHER, {"divergence": "kl"}, "`divergence` must be one of"),
        (STORED, {"divergence": "reverse"}, "With a stored `teacher`"),
        (TEACHER, {"divergence": "reverse", "num_sampled": 3}, "With `num_sampled`"),
        (TEACHER, {"num_sampled": 0}, "`num_sampled` must be an int, 1 or more"),
        (TEACHER, {"ignore_class": 0}, "`labels` must be given"),
        (TEACHER, {"temperature": 0}, "`temperature` must be positive"),
    ],
)
def test_bad_input_is_named(teacher, options, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        ssl.distillation_loss(teacher, *BATCH.inputs[1:], weights=BATCH.weights, **options)


def test_under_xla_a_bad_stored_id_gives_nan():
    def loss(ids):
        teacher = ssl.TopK(STORED.values, ids)
        return ssl.distillation_loss(teacher, *BATCH.inputs[1:], num_sampled=2, seed=SEED)

    assert np.isnan(run("xla", loss, changed((2, 1, 3), 22).indices))
