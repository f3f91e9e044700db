import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import H, V, make_data, make_model, table_sized_ops, weights_of
from tests.support import MODES, assert_all_close, mirrored

ROWS, WIDTH = 7, 3
# Row 6 is never touched, row 0 seldom, and most steps repeat a row.
STEPS = [[0, 2, 2, 3], [3, 3, 3, 1], [5, 1, 2, 4], [4, 4, 2, 2], [5, 0, 0, 3]]
RNG = np.random.default_rng(0)
TABLE, KERNEL = RNG.normal(size=(ROWS, WIDTH)), RNG.normal(size=(2, WIDTH))
VALUES, DENSE = RNG.normal(size=(5, 4, WIDTH)), RNG.normal(size=(5, 2, WIDTH))


def rate(step):
    return 0.1 * 0.5**step


def schedule():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


def as_dense(step):
    gradient = np.zeros_like(TABLE)
    np.add.at(gradient, STEPS[step], VALUES[step])
    return gradient


def by_the_rule(beta_2=0.9, epsilon=0.01, weight_decay=0.0, clip=lambda *gradients: gradients):
    """Adam and AdamW decay every row at every step; rows only collect it when they are touched."""
    table, velocity, owed = TABLE.copy(), np.zeros_like(TABLE), np.ones([ROWS, 1])
    for step, ids in enumerate(STEPS):
        gradient, rows = clip(as_dense(step), DENSE[step])[0], sorted(set(ids))
        velocity = beta_2 * velocity + (1 - beta_2) * gradient**2
        owed *= 1 - rate(step) * weight_decay
        table[rows] *= owed[rows]
        owed[rows] = 1
        table -= rate(step) * gradient / (np.sqrt(velocity / (1 - beta_2 ** (step + 1))) + epsilon)
    return table


def train(optimizer, mode="eager", dense_steps=(), scale=1.0, dtype=np.float64):
    """The table and the kernel after all steps."""
    variables = [tf.Variable(tf.cast(x, dtype), name=n) for n, x in [("t", TABLE), ("k", KERNEL)]]
    optimizer.build(variables)

    def apply(ids, values, dense):
        optimizer.apply([tf.IndexedSlices(values, ids, tf.constant([ROWS, WIDTH])), dense])

    if mode != "eager":
        apply = tf.function(apply, autograph=False, jit_compile=mode == "xla")
    for step, ids in enumerate(STEPS):
        values, dense, whole = (
            tf.cast(x * scale, dtype) for x in (VALUES[step], DENSE[step], as_dense(step))
        )
        if step in dense_steps:
            optimizer.apply([whole, dense], variables)
        else:
            apply(tf.constant(ids), values, dense)
    return [variable.numpy() for variable in variables]


def make(kind=ssl.RowAdam, **options):
    return kind(schedule(), **{"beta_2": 0.9, "epsilon": 0.01} | options)


def keras_adam(**options):
    return train(make(keras.optimizers.Adam, **options), dense_steps=range(5))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
def test_rows_follow_the_rule_and_dense_gradients_get_keras_adam(mode, weight_decay):
    table, kernel = train(make(weight_decay=weight_decay), mode)
    expected = by_the_rule(weight_decay=weight_decay), keras_adam(weight_decay=weight_decay)[1]
    assert_all_close([table, kernel], expected, 1e-6)
    assert table[6].tolist() == TABLE[6].tolist()


def within(limit, *gradients):
    norm = np.sqrt(sum(np.sum(x**2) for x in gradients))
    return [x * min(1, limit / norm) for x in gradients]


@pytest.mark.parametrize(
    ("name", "clip"),
    [
        ("clipnorm", lambda table, _: within(3, table)),
        ("global_clipnorm", lambda *gradients: within(3, *gradients)),
        ("clipvalue", lambda table, _: [np.clip(table, -1, 1)]),
    ],
)
def test_clipping_comes_after_merging_and_unscaling(name, clip):
    limit = {name: 1.0 if name == "clipvalue" else 3.0}
    actual = train(make(loss_scale_factor=64.0, **limit), scale=64)
    assert_all_close(actual, [by_the_rule(clip=clip), keras_adam(**limit)[1]], 1e-6)
    assert not np.allclose(by_the_rule(clip=clip), by_the_rule(), atol=1e-4)


def test_a_rare_row_moves_as_far_as_under_adam_and_not_as_under_lazy_adam():
    def moved(optimizer, sparse):
        row = tf.Variable([0.0])
        optimizer.build([row])
        optimizer.iterations.assign(10_000)
        optimizer.apply([tf.IndexedSlices(tf.ones([1]), tf.constant([0])) if sparse else row + 1])
        for _ in range(0 if sparse else 60):
            optimizer.apply([tf.zeros([1])])
        return float(row[0])

    expected = moved(keras.optimizers.Adam(), sparse=False)
    assert moved(ssl.RowAdam(), sparse=True) == pytest.approx(expected, rel=0.01)


def test_dense_and_sparse_gradients_may_alternate():
    # Without momentum and epsilon the two updates agree, so any mixture is Adam.
    options = {"beta_1": 0.0, "epsilon": 1e-12, "weight_decay": 0.0}
    assert_all_close(train(make(**options), dense_steps=[1, 4]), keras_adam(**options), 1e-6)


@pytest.mark.parametrize("mode", ["graph", "xla", "mirrored"])
def test_a_traced_dense_step_pays_for_sparse_ones_that_came_after_its_tracing(mode):
    strategy = mirrored() if mode == "mirrored" else tf.distribute.get_strategy()
    with strategy.scope():
        table, optimizer = tf.Variable(TABLE), make(weight_decay=0.5)
        optimizer.build([table])

    @tf.function(autograph=False, jit_compile=mode == "xla")
    def apply(values, ids=None):
        def step():
            share = values / strategy.num_replicas_in_sync
            optimizer.apply([share if ids is None else tf.IndexedSlices(share, ids)])

        strategy.run(step)

    for step, ids in enumerate(STEPS):
        apply(as_dense(step)) if step in (0, 3, 4) else apply(VALUES[step], np.array(ids))
    for copy in strategy.experimental_local_results(table):
        assert_all_close([copy], train(make(weight_decay=0.5), dense_steps=[0, 3, 4])[:1])


def test_state_that_a_traced_step_builds_lies_beside_its_variable():
    with tf.device("CPU:1"):
        weights, optimizer = tf.Variable(tf.ones([4, 2])), ssl.RowAdam(0.5)
    tf.function(lambda: optimizer.apply([tf.ones([4, 2])], [weights]), autograph=False)()
    assert_all_close([weights], [np.full([4, 2], 0.5)], 1e-5)
    assert {x.value.device for x in optimizer.variables if x.shape} == {weights.device}


def test_half_precision_pays_the_small_weight_decay_of_sparse_steps():
    weights, optimizer = (
        tf.Variable(tf.ones([200, 8], tf.bfloat16)),
        ssl.RowAdam(0.01, weight_decay=0.1),
    )
    for _ in range(20):
        optimizer.apply([tf.IndexedSlices(weights[:1] * 0, tf.constant([0]))], [weights])
        optimizer.apply([weights * 0], [weights])
    assert np.float64(weights).mean() == pytest.approx(0.999**40, abs=0.001)


def test_sparse_updates_decay_the_first_moment_as_gradients_of_zero_would():
    def last_move(optimizer, nothing):
        weight = tf.Variable(np.ones(1))
        for gradient in [tf.constant(np.ones(1))] * 3 + [nothing] * 20:
            optimizer.apply([gradient], [weight])
        before = weight.numpy()
        optimizer.apply([np.full(1, 0.01, np.float32)])  # Of another type, as Keras allows.
        return float((weight - before)[0])

    no_rows = tf.IndexedSlices(tf.zeros([0], tf.float64), tf.zeros([0], tf.int32))
    expected = last_move(keras.optimizers.Adam(beta_2=0.9), tf.zeros([1], tf.float64))
    assert last_move(ssl.RowAdam(beta_2=0.9), no_rows) == pytest.approx(expected, rel=1e-5)


def test_a_row_that_another_worker_stamped_later_keeps_a_sane_second_moment():
    def second_move(stamp):
        row, optimizer = tf.Variable([0.0]), ssl.RowAdam(beta_2=0.5)
        gradient = tf.IndexedSlices(tf.ones([1]), tf.constant([0]))
        optimizer.apply([gradient], [row])
        next(x for x in optimizer.variables if x.name.endswith("_stamps")).assign([[stamp, 0]])
        optimizer.apply([gradient])
        return float(row[0])

    assert second_move(stamp=9.0) == second_move(stamp=1.0) == pytest.approx(-0.002)


def test_an_infinite_norm_is_not_clipped_to_a_plausible_update():
    variables = [tf.Variable([1.0]), tf.Variable([1.0])]
    ssl.RowAdam(global_clipnorm=1.0).apply([tf.constant([1e30]), tf.ones([1])], variables)
    assert np.isnan(variables[1].numpy())


def test_a_dense_gradient_collects_the_weight_decay_that_rows_owe():
    table, _ = train(make(weight_decay=0.5), dense_steps=[4])
    assert_all_close([table[6]], [keras_adam(weight_decay=0.5)[0][6]], 1e-6)


def test_any_rank_missing_gradients_constraints_and_exclusion_are_as_in_keras():
    def run(kind):
        shapes = {"scalar": (), "bias": (2,), "kernel": (2, 1, 2)}
        variables = [keras.Variable(np.ones(shape, "f"), name=n) for n, shape in shapes.items()]
        variables[2].constraint = keras.constraints.MaxNorm(0.5)
        optimizer = make(kind, weight_decay=0.5, use_ema=True, ema_momentum=0.5)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        optimizer.build(variables)
        for step in range(4):
            present = variables[step % 2 :]
            optimizer.apply([tf.sin(x + step) for x in present], present)
        optimizer.finalize_variable_values(variables)
        return [variable.numpy() for variable in variables]

    assert_all_close(run(ssl.RowAdam), run(keras.optimizers.Adam), 1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_a_gradient_without_rows_changes_nothing(mode):
    table, optimizer = tf.Variable(TABLE), ssl.RowAdam(weight_decay=0.1, clipnorm=1.0)
    optimizer.build([table])

    def apply():
        optimizer.apply(
            [tf.IndexedSlices(tf.zeros([0, WIDTH], tf.float64), tf.zeros([0], "int64"))]
        )

    (apply if mode == "eager" else tf.function(apply, jit_compile=mode == "xla"))()
    assert table.numpy().tolist() == TABLE.tolist()


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_variables_keep_their_moments_in_float32(dtype):
    # The squares of these gradients are below float16's range.
    actual = train(make(epsilon=1e-6), scale=1e-4, dtype=dtype)
    assert_all_close(actual, train(make(epsilon=1e-6), scale=1e-4), 0.02)


def test_sparse_only_saves_the_first_moment_and_refuses_a_dense_gradient():
    plain, lean = make(), make(sparse_only=["^t"])
    assert_all_close(train(lean), train(plain), 0)
    sizes = [sum(np.prod(x.shape) for x in one.variables) for one in (plain, lean)]
    assert sizes[0] - sizes[1] == TABLE.size + 1  # And its stamp.
    before = [x.numpy() for x in lean.variables]
    with pytest.raises(ValueError, match=r"`sparse_only` must get .* dense gradient for 't:0'"):
        lean.apply([tf.constant(TABLE), tf.constant(KERNEL)])
    assert_all_close([x.numpy() for x in lean.variables], before, 0)
    with pytest.raises(ValueError, match=r"must match a variable's name. Received: 'tabel'"):
        train(make(sparse_only=["tabel"]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", -1.0),
        ("beta_1", 1.0),
        ("beta_2", float("nan")),
        ("epsilon", 0.0),
        ("weight_decay", -0.1),
        ("weight_decay", 1000.0),
        ("global_clipnorm", 0.0),
        ("loss_scale_factor", "dynamic"),
        ("gradient_accumulation_steps", 0),
        ("sparse_only", "embeddings"),
        ("sparse_only", ["("]),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}` must .*Received"):
        ssl.RowAdam(**{name: value})


@pytest.mark.parametrize("mode", MODES)
def test_dynamic_loss_scaling_changes_no_update(mode):
    optimizer = ssl.RowLossScaleOptimizer(make(global_clipnorm=3.0), 64.0)
    assert_all_close(
        train(optimizer, mode, scale=64, dtype=np.float32), train(make(global_clipnorm=3.0)), 1e-5
    )


def test_loss_scaling_checks_its_options_and_passes_an_exclusion_on():
    for name, value in {"inner_optimizer": "adam", "initial_scale": 0}.items():
        with pytest.raises((TypeError, ValueError), match=f"`{name}` must .*Received"):
            ssl.RowLossScaleOptimizer(**{"inner_optimizer": ssl.RowAdam(), name: value})
    optimizer = ssl.RowLossScaleOptimizer(make(weight_decay=0.5), 1.0)
    optimizer.exclude_from_weight_decay(var_names=["^t"])
    expected = by_the_rule(), keras_adam(weight_decay=0.5)[1]
    assert_all_close(train(optimizer, dtype=np.float32), expected, 1e-5)


def test_no_part_of_a_mixed_precision_step_computes_on_the_whole_table():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = make_model(tied=True, sampler=ssl.UniformSampler())
    finally:
        keras.mixed_precision.set_global_policy("float32")
    model.compile(ssl.RowAdam(schedule(), weight_decay=0.1, global_clipnorm=1.0))
    model._untracked.training_loss = None  # Its rare exact scores read the table.
    assert type(model.optimizer) is ssl.RowLossScaleOptimizer
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, autograph=False)
    assert {op.op for op in table_sized_ops(step, make_data())} == {"ReadVariableOp"}

    model.compile(keras.optimizers.LossScaleOptimizer(ssl.RowAdam()))  # The probe finds Keras's.
    model._untracked.training_loss = None
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, autograph=False)
    assert "Fill" in {op.op for op in table_sized_ops(step, make_data())}


@pytest.mark.parametrize("use", ["untied", "tied", "tied and frozen"])
def test_keras_embedding_reads_its_table_without_a_copy(use):
    model = make_model(tied=use != "untied")
    model.body.layers[0].trainable = use != "tied and frozen"
    model.compile(ssl.RowAdam(weight_decay=0.1))
    model.optimizer.build(model.trainable_variables)
    table = model.body.layers[0].embeddings.value
    step = tf.function(model.train_step, autograph=False).get_concrete_function(make_data())
    step(make_data())
    reads = [table.value(), table.value()]
    assert np.shares_memory(*(np.asarray(memoryview(read)) for read in reads))

    # During the step, too: no access by rows may run while the layer holds the table.
    ancestors = {}
    for op in step.graph.get_operations():
        parents = [x.op for x in op.inputs] + op.control_inputs
        ancestors[op] = set(parents).union(*(ancestors.get(parent, ()) for parent in parents))
    (lookup,) = (
        op for op in ancestors if op.type == "GatherV2" and op.inputs[0].op.type == "ReadVariableOp"
    )
    handle = lookup.inputs[0].op.inputs[0]
    gathers = [op for op in handle.consumers() if op.type in ("ResourceGather", "If")]
    assert gathers and all(lookup in ancestors[op] for op in gathers)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_saved_model_goes_on_as_an_unbroken_one(scaled, tmp_path):
    model = make_model(tied=True, seed=1)
    path = model.head.embeddings.path  # Keras 3.10 gives it another when it loads the model.
    options = {"weight_decay": 0.5, "clipnorm": 0.1, "sparse_only": [path]}
    optimizer = make(**options)
    model.compile(ssl.RowLossScaleOptimizer(optimizer) if scaled else optimizer, run_eagerly=True)
    for seed in range(2):
        model.train_on_batch(*make_data(seed=seed))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.optimizer) is type(model.optimizer)
    for one in (model, loaded):
        one.train_on_batch(*make_data(seed=2))
    assert_all_close(weights_of(loaded), weights_of(model), 1e-7)


def test_a_tensorflow_checkpoint_holds_all_state(tmp_path):
    trained, fresh = make(weight_decay=0.5), make(weight_decay=0.5)
    train(trained)
    fresh.build([tf.Variable(TABLE), tf.Variable(KERNEL)])
    path = tf.train.Checkpoint(optimizer=trained).save(tmp_path / "state")
    tf.train.Checkpoint(optimizer=fresh).restore(path).assert_consumed()
    assert_all_close(*([x.numpy() for x in one.variables] for one in (fresh, trained)), 0)


def test_an_ordinary_keras_model_trains_its_embedding_by_rows():
    model = keras.Sequential([keras.Input([None]), keras.layers.Embedding(V, H)])
    model.compile(ssl.RowAdam(0.1), "mse")
    (before,) = weights_of(model)
    model.train_on_batch(np.array([[1, 1, 2]]), np.ones([1, 3, H]))
    model.train_on_batch(np.array([[3, 3, 3]]), np.ones([1, 3, H]))
    moved = weights_of(model)[0] - before
    # Adam would move rows 1 and 2 again in the second step.
    assert_all_close([moved[[0, 1, 2, 4]]], [np.outer([0, 0.1, 0.1, 0], np.ones(H))], 1e-5)


def compiled_step(model, logs_exactly):
    model.compile(ssl.RowAdam(weight_decay=0.1, global_clipnorm=1.0))
    model.optimizer.build(model.trainable_variables)
    if not logs_exactly:
        model._untracked.training_loss = None
    step = tf.function(model.train_step, autograph=False, jit_compile=True)
    return step.experimental_get_compiler_ir(tuple(map(tf.constant, make_data())))("optimized_hlo")


def test_a_compiled_step_does_nothing_to_whole_tables_but_scatter_into_them():
    model = make_model(tied=True, max_tokens=11, sampler=ssl.UniformSampler())
    text = compiled_step(model, logs_exactly=False)
    kinds = set(re.findall(rf"= f\d\d\[{V}(?:,\d+)?\]\S* ([\w-]+)\(", text))
    assert kinds & {"scatter", "dynamic-update-slice"}  # Older versions expand a scatter to a loop.
    assert kinds <= {"scatter", "dynamic-update-slice", "fusion", "parameter", "get-tuple-element"}


def test_the_scouts_and_the_logged_loss_make_xla_copy_no_table():
    text = compiled_step(make_model(tied=True, max_tokens=11), logs_exactly=True)
    kinds = set(re.findall(rf"= f32\[{V},{H}\]\S* ([\w-]+)\(", text[text.index("ENTRY") :]))
    assert "parameter" in kinds and "copy" not in kinds
