import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import on_logits
from tests.models.conversion.user_models import V, embedding, ids
from tests.small_models import make_data
from tests.support import assert_all_close, mirrored

X, Y = make_data()
CLASS_WEIGHT = {2: 3.0, 17: 0.5}


def make(width, activation=None, size=V):
    keras.utils.set_random_seed(width)
    table = embedding(embeddings_initializer=keras.initializers.RandomNormal(0, 1))
    layers = keras.layers.Dense(width, "tanh"), keras.layers.Dropout(0.5 if activation else 0)
    return keras.Sequential([ids(), table, *layers, keras.layers.Dense(size, activation)])


def dense_step(weight, temperature, kind):
    """The student's weights after a step of SGD, the labels' loss, and the divergence."""
    student, teacher = make(3), tf.math.log(make(8, "softmax")(X)) / temperature
    weights = (Y > 0) * np.vectorize(lambda y: CLASS_WEIGHT.get(y, 1.0))(Y)
    with tf.GradientTape() as tape:
        logits = tf.cast(student(X), tf.float64)
        sides = (tf.nn.log_softmax(tf.cast(x, tf.float64)) for x in (teacher, logits / temperature))
        losses = (
            tf.nn.sparse_softmax_cross_entropy_with_logits(Y, logits),
            on_logits.divergence(kind, *sides),
        )
        hard, soft = (tf.reduce_sum(x * weights) / weights.sum() for x in losses)
        loss = (1 - weight) * hard + weight * temperature**2 * soft
    pairs = zip(student.weights, tape.gradient(loss, student.weights), strict=True)
    return [x - tf.convert_to_tensor(gradient) for x, gradient in pairs], hard, soft


@pytest.mark.parametrize(
    ("way", "weight", "kind"),
    [("graph", 0.3, "forward"), ("xla", 1.0, "jensen_shannon"), ("mirrored", 0.5, "reverse")],
)
def test_fit_takes_the_step_of_the_dense_mixture_and_leaves_the_teacher(way, weight, kind):
    with (mirrored() if way == "mirrored" else tf.distribute.get_strategy()).scope():
        student, teacher = make(3), make(8, "softmax")
        options = {"teacher_weight": weight, "teacher_temperature": 2.0, "divergence": kind}
        # So large a guided sample holds every class.
        trainer = ssl.from_model(student, V - (way == "graph"), teacher=teacher, **options)
        trainer.compile(
            keras.optimizers.SGD(1.0), jit_compile=way == "xla", run_eagerly=way == "mirrored"
        )
    logs = trainer.fit(X, Y, class_weight=CLASS_WEIGHT, shuffle=False, verbose=0).history
    weights, hard, soft = dense_step(weight, 2.0, kind)
    assert_all_close(student.get_weights(), weights, 1e-5)
    assert_all_close([*logs["loss"], *logs["divergence"]], [hard, soft], 1e-5)
    assert_all_close(teacher.get_weights(), make(8, "softmax").get_weights(), 0)


def test_a_saved_trainer_has_no_teacher_and_asks_for_it(tmp_path):
    teacher = ssl.from_model(make(8, "softmax"))
    trainer = ssl.from_model(make(3), teacher=teacher, teacher_weight=0.3, teacher_temperature=2.0)
    trainer.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    assert trainer.count_params() == ssl.from_model(make(3)).count_params()
    trainer.save(tmp_path / "student.keras")
    loaded = keras.saving.load_model(tmp_path / "student.keras")
    assert loaded.evaluate(X, Y, verbose=0) == pytest.approx(trainer.evaluate(X, Y, verbose=0))
    with pytest.raises(ValueError, match="Call `set_teacher`"):
        loaded.train_on_batch(X, Y)
    loaded.set_teacher(teacher)
    loaded.train_on_batch(X, Y, class_weight=CLASS_WEIGHT)
    assert_all_close(loaded.to_model().get_weights(), dense_step(0.3, 2.0, "forward")[0], 1e-5)
    loaded.set_teacher(None)
    assert list(loaded.train_on_batch(X, Y, return_dict=True)) == ["loss"]


def test_class_weight_ends_with_its_call_and_new_weights_need_no_new_trace():
    trainer = ssl.from_model(make(3))
    trainer.compile(keras.optimizers.SGD(0.0))
    as_array = np.where(np.arange(V) == 2, 3, np.where(np.arange(V) == 17, 0.5, 1))
    losses = [trainer.train_on_batch(X, Y, None, x) for x in ({}, as_array, None)]
    plain = trainer.evaluate(X, Y, verbose=0)
    assert_all_close(losses, [plain, dense_step(0, 1, "forward")[1], plain], 1e-5)
    assert len(trainer.train_function._functions) == 2


def test_a_teachers_fault_is_named_and_stops_the_step():
    student, teacher = (
        make(3),
        keras.Sequential([ids(), keras.layers.Embedding(9, 2), keras.layers.Dense(V)]),
    )
    with pytest.raises(ValueError, match="must share no variable that the student trains"):
        ssl.from_model(student, teacher=student)
    trainer = ssl.from_model(student, teacher=teacher)
    trainer.compile(keras.optimizers.SGD(1.0), jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Received: (17|29)"):
        trainer.train_on_batch(X, Y)
    teacher.layers[-1].bias.assign(np.full(V, np.nan))
    with pytest.raises(tf.errors.InvalidArgumentError, match="from `teacher` must be finite"):
        trainer.train_on_batch(X % 9, Y)
    assert_all_close(student.get_weights(), make(3).get_weights(), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"teacher": make(8, size=V + 1)}, "student's V=30 classes. Received: one of 31"),
        (lambda: {"teacher": "big.keras"}, "must be a built Keras model. Received: a str"),
        (lambda: {"teacher": make(8, "relu")}, "In `teacher`"),
        (lambda: {"teacher_weight": 0.9}, "`teacher` must be a model. Received: None"),
        (lambda: {"teacher": make(8), "teacher_weight": 2}, "`teacher_weight` must be .* 0 to 1"),
    ],
)
def test_a_bad_teacher_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ssl.from_model(make(3), **options())
