"""`check_finite`, as a function and in `SequenceModel`."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import small_models
from tests.support import assert_all_close, mirrored, run

HIDDEN = np.ones([2, 3, 2], np.float32)
HIDDEN[0, 2], HIDDEN[1, 1] = np.nan, [np.inf, np.nan]


def reports(*parts):
    return pytest.raises(
        tf.errors.InvalidArgumentError, match="(?s)" + ".*".join(map(re.escape, parts))
    )


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_first_real_fault_is_named(mode):
    def step(hidden, lengths):
        given = {"decoder": [hidden[:, :1], hidden], "ids": lengths, "nothing": None}
        return ssl.check_finite(given, lengths=lengths)["decoder"][1]

    np.testing.assert_array_equal(run(mode, step, HIDDEN, [2, 1]), HIDDEN)
    with reports(
        "Forward, `decoder[1]`: 1 NaN and 1 infinite of 12 values", "batch row 1, time step 1."
    ):
        run(mode, step, HIDDEN, [2, 3])


def test_other_marks_of_padding():
    real = np.arange(3) < [[2], [1]]
    masked = keras.layers.Masking()(np.where(real[..., None], HIDDEN, 0))
    np.testing.assert_array_equal(ssl.check_finite(masked)._keras_mask, real)
    np.testing.assert_array_equal(ssl.check_finite(HIDDEN, mask=real), HIDDEN)
    with reports("2 NaN and 0 infinite", "batch row 0, time step 2"):
        ssl.check_finite(tf.RaggedTensor.from_tensor(HIDDEN, [3, 1]))
    with reports("3 NaN"):  # A mask of another shape hides nothing.
        ssl.check_finite(HIDDEN, mask=real[:, :2])
    assert np.isfinite(ssl.check_finite(tf.fill([4], 3e38))).all()  # Their sum is not.


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_fault_on_the_way_back(mode):
    def slope(x, optimizer=None):
        with tf.GradientTape() as tape:
            tape.watch(x)
            root = tf.sqrt(ssl.check_finite(x, "squares", optimizer=optimizer))
        return tape.gradient(root, x)

    squares, scaling = [[[1.0], [4.0], [0.0]]], ssl.RowLossScaleOptimizer(ssl.RowAdam())
    with reports("Gradient of `squares`: 0 NaN and 1 infinite", "batch row 0, time step 2"):
        run(mode, slope, squares)
    assert run(mode, lambda x: slope(x, scaling), squares)[0, :, 0].numpy().tolist() == [
        0.5,
        0.25,
        np.inf,
    ]


def test_no_variable_is_updated_and_gradients_stay_sparse():
    variables = (
        tf.Variable(tf.ones([3]), name="scale"),
        tf.Variable(tf.ones([small_models.V, 2]), name="table"),
    )

    @tf.function
    def step(rows):
        gradients = (
            tf.ones([3]),
            tf.IndexedSlices(rows, tf.constant([4, 17]), tf.constant([small_models.V, 2])),
        )
        dense, sparse = ssl.check_finite(gradients, gradients_of=variables)
        variables[0].assign_sub(dense)
        variables[1].scatter_sub(sparse)

    with reports("Gradient of `table`: 1 NaN and 1 infinite of 4 values", "vocabulary row 17."):
        step(HIDDEN[1, :2])
    assert all((variable.numpy() == 1).all() for variable in variables)
    assert not small_models.table_sized_ops(step, HIDDEN[1, :2])
    variables[1][5, 1].assign(np.nan)
    with reports("Variable `table`", "row 5, column 1"):
        ssl.check_finite(variables)


class Trap(keras.layers.Layer):
    """Where the state is that of id 17: NaN forward, or else a NaN gradient."""

    def __init__(self, forward, **kwargs):
        super().__init__(**kwargs)
        self.forward, self.supports_masking = forward, True

    def call(self, x):
        safe = tf.cast(x[..., :1] < 50, x.dtype)
        return x * safe / safe if self.forward else x + tf.sqrt(x * x * safe)


def checked(*layers, optimizer=None, tied=False, head=None, **options):
    plain = small_models.make_model(*layers, tied=tied, ignore_class=0, **head or {})
    plain.body.layers[0].embeddings.value[17].assign(np.full(small_models.H, 99))
    model = ssl.SequenceModel(plain.body, plain.head, check_finite=True)
    model.compile(optimizer or ssl.RowAdam(), **options)
    return model


X, Y = np.array([[1, 2, 3], [1, 2, 17]]), np.array([[2, 3, 0], [2, 17, 5]])


@pytest.mark.parametrize(
    "options", [{"run_eagerly": True}, {"steps_per_execution": 2}, {"jit_compile": True}]
)
def test_a_model_names_the_layer_and_keeps_its_weights(options):
    model = checked(
        Trap(True, name="trap"), keras.layers.BatchNormalization(name="norm"), **options
    )
    before = [variable.numpy() for variable in model.body.weights + model.head.trainable_weights]
    with reports(
        "The first:\n  Forward, the output of `trap`: 4 NaN", "batch row 1, time step 2", "`norm`"
    ):
        model.fit(X, Y, shuffle=False, verbose=0)
    assert_all_close(model.body.weights + model.head.trainable_weights, before)
    model.reset_metrics()  # Keras 3.10 would average with the NaN of the last call.
    assert np.isfinite(model.train_on_batch(X % 17, Y)) and model.optimizer.iterations == 1


def test_a_model_finds_a_gradient_and_a_variable():
    model = checked(Trap(False))
    with reports(
        "The first:\n  Gradient of the output of `embedding",
        "batch row 1, time step 2",
        "vocabulary row 17",
    ):
        model.train_on_batch(X, Y)
    model.head.bias.value[2].assign(-np.inf)
    with reports(
        "The first:\n  Variable `", "bias`: 0 NaN and 1 infinite", "vocabulary row 2", "the loss"
    ):
        model.train_on_batch(X % 17, Y)


def test_padding_raises_no_alarm_unless_it_reaches_a_gradient():
    padded = np.where(X == 17, 0, Y)
    masked = keras.layers.Lambda(lambda x: tf.where(x < 50, x, np.nan), name="holes")
    assert np.isfinite(checked(masked).train_on_batch(X, padded))
    with reports("Gradient of `", "kernel`", "`holes`: 4 more at padding"):
        checked(masked, keras.layers.Dense(small_models.H)).train_on_batch(X, padded)


def test_an_overflow_is_no_alarm_while_the_loss_scale_can_fall():
    model = checked(Trap(False), optimizer=ssl.RowLossScaleOptimizer(ssl.RowAdam(), 2.0**-9))
    model.fit(X, Y, epochs=2, verbose=0)
    with reports("Gradient of"):
        model.fit(X, Y, verbose=0)


def test_the_check_changes_no_update_and_is_saved(tmp_path):
    plain, other = (small_models.make_model(tied=True) for _ in range(2))
    ssl.SequenceModel(other.body, other.head, check_finite=True).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    for one in (plain, model):
        one.compile(ssl.RowAdam())
        one.train_on_batch(X, Y)
    assert_all_close(small_models.weights_of(model), small_models.weights_of(plain), 1e-6)
    with reports("Forward, the loss"):
        model.head.bias.assign(np.full(small_models.V, np.nan))
        model.train_on_batch(X, Y)


def test_one_replica_stops_all():
    with mirrored().scope():
        plain = small_models.make_model(
            keras.layers.BatchNormalization(), Trap(True), ignore_class=0
        )
        table = plain.body.layers[0].embeddings
        table.assign(np.where(np.arange(small_models.V)[:, None] == 17, np.nan, table.numpy()))
        model = ssl.SequenceModel(plain.body, plain.head, check_finite=True)
        model.compile(ssl.RowAdam())
    before = model.body.get_weights()
    with reports("On replica 1", "vocabulary row 17"):
        model.fit(X, Y, shuffle=False, verbose=0)
    np.testing.assert_equal(model.body.get_weights(), before)
