import itertools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss import compat
from tests import reference
from tests.support import MODES, SEED, assert_all_close, make_batch, run

v1 = tf.compat.v1
REDUCTIONS = sorted(set(v1.losses.Reduction.all()))
BATCH = make_batch(lengths=(4, 0, 3), dtype=np.float32)
LOGITS = BATCH.hidden @ BATCH.table.T + BATCH.bias
LOSS_GRID = reference.full(*BATCH.inputs, BATCH.weights)


def random_inputs(shape, weights_shape):
    rng = np.random.default_rng(0)
    weights = rng.choice([0.0, 0.5, 3.0], weights_shape) if weights_shape else 2.0
    logits = rng.normal(size=(*shape, 5)).astype(np.float32)
    return rng.integers(5, size=shape), logits, np.float32(weights)


def with_gradient(function, logits):
    logits = tf.constant(logits)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = function(logits)
    return [value.numpy(), tape.gradient(value, logits).numpy()]


def weight_shapes(shape):
    broadcasts = list(itertools.product(*((size, 1) for size in shape)))
    return [(), *broadcasts, *((*sizes, 1) for sizes in broadcasts)]


@pytest.mark.parametrize("shape", [(), (4,), (3, 4), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_v1_for_every_reduction_and_weight_shape(shape, reduction):
    for weights_shape, last_axis in zip(weight_shapes(shape), itertools.cycle([(), (1,)])):
        labels, logits, weights = random_inputs(shape, weights_shape)
        labels = np.reshape(labels, shape + last_axis)
        ours, theirs = (
            with_gradient(lambda x: loss(labels, x, weights, reduction=reduction), logits)  # noqa: B023
            for loss in (
                compat.sparse_softmax_cross_entropy,
                v1.losses.sparse_softmax_cross_entropy,
            )
        )
        assert_all_close(ours, theirs, 1e-5)


@pytest.mark.parametrize("weights", [0.0, [[1.0, -1.0]], [[-1.0, -2.0]], [[True, False]]])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_v1_with_odd_weights(weights, reduction):
    labels, logits, _ = random_inputs((1, 2), ())
    ours = compat.sparse_softmax_cross_entropy(labels, logits, weights, reduction=reduction)
    theirs = v1.losses.sparse_softmax_cross_entropy(labels, logits, weights, reduction=reduction)
    assert_all_close([ours], [theirs], 1e-5)


@pytest.mark.parametrize("rank", [2, 3, None])
def test_v1_in_a_session_with_placeholders(rank):
    with tf.Graph().as_default(), v1.Session() as session:
        fed = [
            v1.placeholder(dtype, rank and [None] * (rank if dtype != tf.float32 else 3))
            for dtype in (tf.int32, tf.float32, tf.float64)
        ]
        ours = [
            compat.sparse_softmax_cross_entropy(*fed, "mine", reduction=reduction)
            for reduction in REDUCTIONS
        ]
        assert v1.losses.get_losses() == ours
        assert ours[0].name.startswith("mine/")
        compat.sparse_softmax_cross_entropy(*fed, loss_collection=None)
        assert v1.losses.get_losses() == ours
        theirs = [v1.losses.sparse_softmax_cross_entropy(*fed, reduction=r) for r in REDUCTIONS]
        for losses in (ours, theirs):
            losses += tf.gradients(losses[-1], fed[1])
        for shapes in [((3, 4), (3, 4)), ((2, 7), (2, 1))]:
            values = [np.atleast_3d(x) if rank == 3 else x for x in random_inputs(*shapes)]
            feed = dict(zip(fed, values, strict=True))
            assert_all_close(*session.run([ours, theirs], feed), 1e-5)
        with pytest.raises(tf.errors.InvalidArgumentError, match="`labels`"):
            session.run(ours[0], feed | {fed[0]: feed[fed[0]].T})


V1_PROGRAM = """
import numpy as np, tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
from sampled_seq_loss import compat

labels = tf.placeholder(tf.int32, [None, None])
weights = tf.cast(labels > 0, tf.float32)
table, bias = tf.get_variable("table", [50, 8]), tf.Variable(tf.zeros([50]))
hidden = tf.nn.embedding_lookup(tf.get_variable("inputs", [50, 8]), labels)
logits = tf.tensordot(hidden, table, [[2], [1]]) + bias
training = tf.placeholder_with_default(False, [])
ours = compat.sparse_softmax_cross_entropy(
    labels, hidden, weights, embeddings=table, bias=bias, num_sampled=10, training=training
)
exact = [
    ours,
    compat.sequence_loss(logits, labels, weights),
    tf.losses.sparse_softmax_cross_entropy(labels, logits, weights),
]
step = tf.train.AdamOptimizer(0.1).minimize(ours)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    feed = {labels: [[3, 40, 7, 0], [9, 1, 0, 0]]}
    for number in range(60):
        session.run(step, {**feed, training: number > 0})
    losses = session.run(exact, feed)
assert np.ptp(losses) < 1e-4 and losses[0] < 0.1, losses
"""


def test_a_program_with_v2_behaviour_disabled_trains():
    result = subprocess.run([sys.executable, "-c", V1_PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_functions_keep_the_type_of_the_logits(dtype):
    logits = tf.cast(LOGITS, dtype)
    assert compat.sparse_softmax_cross_entropy(BATCH.labels, logits).dtype == dtype
    assert compat.sequence_loss(logits, BATCH.labels, BATCH.weights).dtype == dtype


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
@pytest.mark.parametrize("one_hot", [False, True])
def test_all_sixteen_flag_combinations(flags, one_hot):
    average_time, average_batch, sum_time, sum_batch = flags
    targets = np.eye(12)[BATCH.labels] if one_hot else BATCH.labels
    calls = [
        lambda: compat.sequence_loss(LOGITS, targets, BATCH.weights, *flags),
        lambda: compat.SequenceLoss(*flags)(targets, LOGITS, BATCH.weights),
    ]
    for call in calls:
        if (average_time or average_batch) and (sum_time or sum_batch):
            with pytest.raises(ValueError, match="cannot be mixed"):
                call()
            continue
        axes = (0,) * (average_batch or sum_batch) + (1,) * (average_time or sum_time)
        sizes = (BATCH.real if sum_time or sum_batch else BATCH.weights).sum(axes) if axes else 1
        assert_all_close([call()], [LOSS_GRID.sum(axes) / np.where(sizes, sizes, 1)], 1e-5)


def test_the_defaults_of_function_and_class_differ():
    total = LOSS_GRID.sum()
    losses = [
        compat.sequence_loss(LOGITS, BATCH.labels, BATCH.weights),
        compat.SequenceLoss()(BATCH.labels, LOGITS, BATCH.weights),
    ]
    assert_all_close(losses, [total / BATCH.weights.sum(), total / 7], 1e-5)


def test_soft_targets():
    targets = tf.nn.softmax(LOGITS[::-1])
    grid = tf.nn.softmax_cross_entropy_with_logits(targets, LOGITS) * BATCH.weights
    actual = compat.sequence_loss(LOGITS, targets, BATCH.weights, False, False)
    assert_all_close([actual], [grid], 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_dynamic_decoder_s_output_with_rubbish_in_the_padding(mode):
    batch = make_batch(lengths=[29, *range(1, 22)] * 2 + [5] * 20, dtype=np.float32)
    expected = reference.full(*batch.inputs, batch.weights).sum() / batch.weights.sum()
    hidden = np.where(batch.real[..., None], batch.hidden, np.nan)
    weights = np.pad(batch.weights, [(0, 0), (0, 121)])
    targets = np.where(weights, np.pad(batch.labels, [(0, 0), (0, 121)]), -100)
    assert (hidden.shape, targets.shape) == ((64, 29, 3), (64, 150))

    def own(*, labels, logits):
        projected = logits @ batch.table.T + batch.bias
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, projected)

    exact = compat.sampled_loss_function(batch.table, batch.bias, 4, training=False)

    def losses(hidden, targets, weights):
        logits = tf.einsum("bth,vh->btv", hidden, batch.table) + batch.bias
        one_hot = tf.one_hot(targets, 12) / tf.sign(weights)[..., None]
        return [
            compat.sequence_loss(logits, targets, weights),
            compat.sequence_loss(logits, one_hot, weights),
            compat.sequence_loss(hidden, targets, weights, softmax_loss_function=own),
            compat.sequence_loss(hidden, targets, weights, softmax_loss_function=exact),
            compat.sparse_softmax_cross_entropy(
                targets, logits, weights, reduction="weighted_mean"
            ),
        ]

    assert_all_close(run(mode, losses, hidden, targets, weights), [expected] * 5, 1e-5)


@pytest.mark.parametrize("negatives", ["batch", "sequence"])
def test_the_sampled_forms_are_the_sampled_loss(negatives):
    table = tf.Variable(BATCH.table)
    options = {"seed": SEED, "negatives": negatives}
    arguments = BATCH.labels, BATCH.hidden
    expected = ssl.sampled_softmax_loss(
        *arguments, table, num_sampled=4, weights=BATCH.weights, reduction="mean_nonzero", **options
    )
    function = compat.sampled_loss_function(table, None, 4, **options)
    with tf.GradientTape() as tape:
        losses = [
            compat.sparse_softmax_cross_entropy(
                *arguments, BATCH.weights, embeddings=table, num_sampled=4, **options
            ),
            compat.SequenceLoss(softmax_loss_function=function)(*arguments, BATCH.weights),
        ]
    assert_all_close(losses, [expected] * 2, 1e-6)
    assert isinstance(tape.gradient(losses[0], table), tf.IndexedSlices)


def test_only_the_class_reads_a_keras_mask():
    logits = keras.layers.Masking()(LOGITS * BATCH.real[..., None])
    grid = tf.nn.sparse_softmax_cross_entropy_with_logits(BATCH.labels, logits).numpy()
    losses = [
        compat.SequenceLoss()(BATCH.labels, logits),
        compat.sequence_loss(logits, BATCH.labels, np.ones([3, 4])),
        compat.sparse_softmax_cross_entropy(BATCH.labels, logits),
    ]
    assert_all_close(losses, [grid[BATCH.real].mean(), grid.mean(), grid.mean()], 1e-5)


def test_the_class_compiles_and_reloads(tmp_path):
    model = keras.Sequential([keras.Input([None, 12]), keras.layers.Dense(12)])
    model.set_weights([np.eye(12), np.zeros(12)])
    model.compile("sgd", compat.SequenceLoss(True, True, False, False))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loss = loaded.train_on_batch(LOGITS, BATCH.labels, BATCH.weights)
    assert loss == pytest.approx(LOSS_GRID.sum() / BATCH.weights.sum(), rel=1e-5)


def sparse(labels=BATCH.labels, logits=LOGITS, weights=1.0, **options):
    return compat.sparse_softmax_cross_entropy(labels, logits, weights, **options)


def sequence(logits=LOGITS, targets=BATCH.labels, function=None):
    return compat.sequence_loss(logits, targets, BATCH.weights, softmax_loss_function=function)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparse(labels=None), "`labels` must be a tensor"),
        (lambda: sparse(reduction="mean"), "`reduction` must be one of"),
        (lambda: sparse(num_sampled=4), r"Without `embeddings`.*\['num_sampled'\]"),
        (lambda: sparse(embeddings=BATCH.table, num_sampled=0.5), "`num_sampled` must be an int"),
        (lambda: sparse(embeddings=BATCH.table, num_sampled=4), "pass the projection's input"),
        (lambda: sparse(embeddings=BATCH.table, num_sampled=4, lengths=1), r"\['lengths'\]"),
        (lambda: sparse(weights=np.ones(4)), "`weights` must be a scalar"),
        (lambda: sparse(np.eye(12)[BATCH.labels]), "leading axes"),
        (lambda: sparse(BATCH.labels[:, 1:]), r"leading axes.*\(3, 3\)"),
        (lambda: sparse(BATCH.labels.T[None], LOGITS[None]), r"leading axes.*\(1, 4, 3\)"),
        (lambda: sparse(BATCH.labels[None], LOGITS[None], np.ones(1)), "the labels' rank"),
        (lambda: sparse(BATCH.labels + 12), "V=12.* row 0, step 0.*give it a weight of 0"),
        (lambda: sequence(LOGITS[0]), r"`logits` must be \[B, T, V\]"),
        (lambda: sequence(LOGITS[:, :2]), "`targets` has 4 steps and `logits` has 2"),
        (lambda: sequence(targets=np.ones([3, 4, 5])), "the 12 classes of `logits`. Received: 5"),
        (lambda: sequence(function=lambda labels, logits: 1.0), "one loss for each row"),
        (lambda: sequence(function=lambda labels, logits: [1.0]), "1 for 7 rows"),
    ],
)
def test_errors_use_the_drop_in_s_names(call, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        call()


def test_a_bad_label_is_nan_under_xla():
    def losses(labels):
        return [sparse(labels), sequence(targets=labels), sparse(labels[0], LOGITS[0])]

    assert np.isnan(run("xla", losses, BATCH.labels + 12)).all()


def test_the_keras_loss_samples_in_fit_and_is_exact_in_evaluate():
    rng = np.random.default_rng(0)
    labels, hidden = rng.integers(50, size=[4, 3]), rng.normal(size=[4, 3, 2]).astype("f")
    table = rng.normal(size=[50, 2]).astype("f")
    exact = float(
        tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ table.T))
    )

    def losses(**options):
        function = compat.sampled_loss_function(table, None, 3, seed=[0, 1], **options)
        model = keras.Sequential([keras.layers.Dense(2, kernel_initializer="identity")])
        model.compile(
            keras.optimizers.SGD(0.0), compat.SequenceLoss(softmax_loss_function=function)
        )
        history = model.fit(
            hidden, labels, validation_data=(hidden, labels), shuffle=False, verbose=0
        ).history
        return history["loss"][0], history["val_loss"][0]

    sampled, validated = losses()
    assert validated == pytest.approx(exact, 1e-5) and sampled < exact - 0.1
    assert losses(training=True) == pytest.approx((sampled, sampled), 1e-5)
