"""Bad input gets an error that explains it, or NaN under XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import loss_and_gradients, make_batch, make_draw, run

BATCH = make_batch(dtype=np.float32)
BATCH.labels %= 10
IDS, TRUE_COUNTS, COUNTS = make_draw(BATCH, num_sampled=5)
GOOD = dict(zip(("labels", "hidden", "embeddings", "bias"), BATCH.inputs, strict=True))


def call(**changes):
    return ssl.sampled_softmax_loss(**{**GOOD, "num_sampled": 5, "seed": [1, 2], **changes})


def changed(array, index, value):
    array = np.array(array, np.result_type(array, value))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"embeddings": BATCH.table.T}, ValueError, r"\[V, H\].*\(3, 4, 3\).*\(3, 12\)\. If `emb"),
        ({"hidden": np.ones([3, 4, 12])}, ValueError, "12, 3.. If `hidden` holds logits, pass the"),
        ({"hidden": np.ones([2, 4, 3])}, ValueError, "same batch size. Received: 2 and 3"),
        ({"hidden": np.ones([3, 4, 1, 3])}, ValueError, r"`hidden` must be \[B, T, H\]"),
        ({"hidden": np.ones([3, 4, 3], int)}, TypeError, "`hidden`.*float.*int64"),
        ({"hidden": tf.ragged.constant(BATCH.hidden.tolist())}, ValueError, "ragged_rank=2"),
        ({"labels": np.ones([3, 4, 12])}, ValueError, r"one id for each.*\(3, 4, 12\)"),
        ({"labels": [[1, 2], [3]]}, TypeError, "`labels`.*tf.ragged.constant"),
        ({"labels": [["a"]]}, TypeError, "`labels`.*string"),
        ({"labels": BATCH.real}, TypeError, "`labels`.*bool"),
        (
            {"labels": np.ones([3, 4], np.float16), "embeddings": np.ones([3000, 3]), "bias": None},
            TypeError,
            "every id below V=3000. Received: float16",
        ),
        ({"bias": np.ones(11)}, ValueError, r"`bias` must be \[V\].*\(11,\)"),
        ({"embeddings": np.ones(12)}, ValueError, r"`embeddings` must be \[V, H\].*\(12,\)"),
        ({"embeddings": [np.ones([6, 3]), np.ones([6, 2])]}, ValueError, r"\(6, 3\), \(6, 2\)"),
        ({"weights": np.ones(3)}, ValueError, r"\(3,\).*weights\[:, None\]"),
        ({"weights": np.ones([3, 5])}, ValueError, "4 steps. Received: 5 steps"),
        ({"lengths": [1]}, ValueError, "`lengths`.*3 rows. Received: 1"),
        ({"lengths": np.ones([3, 4])}, ValueError, r"`lengths` must be \[B\]"),
        ({"ignore_class": 0.5}, TypeError, "`ignore_class`.*0.5"),
        ({"num_sampled": 0}, ValueError, "`num_sampled`.*0"),
        ({"num_sampled": 5.0}, ValueError, "`num_sampled`.*5.0"),
        ({"negatives": "row"}, ValueError, "`negatives`.*'sequence'.*'row'"),
        ({"reduction": None}, ValueError, "`reduction`.*None"),
        ({"reduction": "sum", "normalizer": 3}, ValueError, "`normalizer`.*'sum'"),
        ({"normalizer": [1, 2]}, ValueError, "`normalizer` must be a scalar"),
        ({"label_smoothing": 1.5}, ValueError, "`label_smoothing`.*1.5"),
        ({"similarity": "l2"}, ValueError, "`similarity`.*'l2'"),
        ({"temperature": 0}, ValueError, "`temperature`.*0"),
        ({"implementation": "fast"}, ValueError, "`implementation`.*'fast'"),
        ({"label_smoothing": True}, ValueError, "`label_smoothing`.*True"),
        ({"temperature": True}, ValueError, "`temperature`.*bool"),
        ({"lengths": np.ones(3, np.float16)}, TypeError, "`lengths`.*float16.*Use int32"),
        (
            {"exclude": np.float16([2049]), "embeddings": np.ones([3000, 3]), "bias": None},
            TypeError,
            "`exclude`.*V=3000. Received: float16",
        ),
        ({"embeddings": tf.ragged.constant([[1.0]])}, TypeError, "`embeddings` must be dense"),
        ({"sampler": tf.random.log_uniform_candidate_sampler}, TypeError, "`sampled_values`"),
        ({"training": None}, TypeError, "`training`.*None"),
        ({"training": 1}, TypeError, "`training`.*1"),
        ({"seed": [1, 2, 3]}, TypeError, r"`seed`.*\(3,\)"),
        ({"exclude": 3}, ValueError, r"`exclude` must be \[K\]"),
        ({"exclude": [[10], [11]]}, ValueError, "`exclude`.*3 rows. Received: 2"),
        ({"sampler": ssl.UniformSampler}, TypeError, "`sampler`.*class"),
        ({"sampler": lambda request: IDS}, TypeError, "`sampler`. Received: ndarray"),
        ({"sampler": ssl.UniformSampler(), "sampled_values": ()}, ValueError, "both"),
        (
            {"sampled_values": (IDS[:4], TRUE_COUNTS, COUNTS)},
            ValueError,
            "5 on axis 0. Received: 4",
        ),
        (
            {"sampled_values": (IDS, TRUE_COUNTS, COUNTS), "negatives": "sequence"},
            ValueError,
            r"ids must be \[B, S\] for negatives='sequence'. Received: shape \(5,\)",
        ),
    ],
)
def test_bad_options_shapes_and_types(changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


# The argument, its value, the message, and the tokens that are NaN under XLA.
BAD_VALUES = {
    "label too large": (
        "labels",
        changed(BATCH.labels, (0, 1), 12),
        "V=12. Received: 12 at row 0, step 1",
        np.s_[0, 1],
    ),
    "label beyond int32": (
        "labels",
        changed(BATCH.labels, (2, 0), 2**32),
        "4294967296 at row 2, step 0",
        np.s_[2, 0],
    ),
    "unmarked padding": (
        "labels",
        changed(BATCH.labels, (1, 3), -100),
        "-100 at row 1, step 3.*ignore_class",
        np.s_[1, 3],
    ),
    "fractional label": (
        "labels",
        changed(BATCH.labels, (1, 2), 1.5),
        "1.5 at row 1, step 2",
        np.s_[1, 2],
    ),
    "token without a state": (
        "hidden",
        BATCH.hidden[:, :3],
        "row 0, step 3, where `labels` has 4 steps and `hidden` has 3",
        np.s_[:, 3],
    ),
    "short ragged row": (
        "hidden",
        tf.RaggedTensor.from_tensor(BATCH.hidden, [4, 2, 4]),
        "row 1, step 2, where `labels` has 4 steps and `hidden` has 2",
        np.s_[1, 2:],
    ),
    "another batch size": ("hidden", BATCH.hidden[:2], "batch size. Received: 2 and 3", np.s_[:]),
    "infinite weight": (
        "weights",
        changed(np.ones([3, 4]), (2, 2), np.inf),
        "`weights`.*inf at row 2, step 2",
        np.s_[2, 2],
    ),
    "length too large": ("lengths", [4, 5, 4], "4 steps of `labels`. Received: 5 at row 1", 1),
    "negative length": ("lengths", [4, 4, -1], "Received: -1 at row 2", 2),
    "excluded label": (
        "exclude",
        [[10], [10], [BATCH.labels[2, 1]]],
        f"`exclude`. Received: {BATCH.labels[2, 1]} at row 2, step",
        (2, BATCH.labels[2] == BATCH.labels[2, 1]),
    ),
    "excluded id out of range": ("exclude", [[10], [12], [10]], "Received: 12 at row 1", 1),
    "temperature": ("temperature", -1.0, "`temperature`.*-1", np.s_[:]),
    "candidate out of range": (
        "sampled_values",
        (changed(IDS, 3, 12), TRUE_COUNTS, COUNTS),
        "V=12.*id 12 with count .*, as sample 3",
        np.s_[:],
    ),
    "label never expected": (
        "sampled_values",
        (IDS, changed(TRUE_COUNTS, (1, 2), 0), COUNTS),
        "true_expected_count.*at row 1, step 2",
        np.s_[1, 2],
    ),
}


def call_with(mode, name, value, **options):
    if name == "sampled_values":
        return run(mode, lambda *parts: call(sampled_values=parts, **options), *value)
    return run(mode, lambda fed: call(**{name: fed}, **options), value)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_values_are_located(mode, case):
    name, value, message, _ = BAD_VALUES[case]
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match=message):
        call_with(mode, name, value)


@pytest.mark.parametrize("case", [case for case in BAD_VALUES if case != "another batch size"])
def test_bad_values_are_nan_under_xla(case):
    name, value, _, where = BAD_VALUES[case]
    losses = call_with("xla", name, value, reduction="none")
    losses = losses.to_tensor() if isinstance(losses, tf.RaggedTensor) else losses
    np.testing.assert_array_equal(np.isnan(losses), changed(np.zeros([3, 4], bool), where, True))


@pytest.mark.parametrize("name", ["hidden", "lengths", "exclude"])
def test_one_row_does_not_broadcast_into_a_plausible_loss(name):
    value = {"hidden": BATCH.hidden[:1], "lengths": [2], "exclude": [[11]]}[name]
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"`{name}`.*Received: 1"):
        call_with("graph", name, value)
    assert np.isnan(call_with("xla", name, value))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("normalizer", 0.0, "`normalizer`.*0"), ("weights", [[1.0], [-1.0], [0.0]], "a sum of 0")],
)
def test_a_denominator_must_be_positive(name, value, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call_with("graph", name, value)
    assert np.isnan(call_with("xla", name, value))


def test_a_bad_label_is_nan_in_log_probs_under_xla():
    scores = run("xla", lambda y: ssl.token_log_probs(y, tf.ones([2, 1]), tf.ones([2, 1])), [1, 2])
    np.testing.assert_allclose(scores, [np.log(0.5), np.nan], rtol=1e-6)


def test_a_bad_label_stops_a_step_before_it_changes_the_weights():
    table = tf.Variable(BATCH.table)

    def step(labels):
        with tf.GradientTape() as tape:
            loss = call(labels=labels, embeddings=table)
        table.scatter_sub(tape.gradient(loss, table))

    with pytest.raises(tf.errors.InvalidArgumentError, match="V=12"):
        run("graph", step, changed(BATCH.labels, (0, 1), 12))
    np.testing.assert_array_equal(table, BATCH.table)


@pytest.mark.parametrize("fault", ["label", "missing state"])
def test_under_xla_a_bad_token_leaves_no_plausible_gradient(fault):
    bad_label = {"labels": changed(BATCH.labels, (0, 1), 12)}
    batch = BATCH.replace(**bad_label if fault == "label" else {"hidden": BATCH.hidden[:, :3]})
    results = loss_and_gradients("xla", ssl.full_softmax_loss, batch, normalizer=6.0)
    assert all(np.isnan(result).any() for result in results)


def test_one_hot_labels_of_unknown_width():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"one id for each.*12"):
        call_with("graph", "labels", np.ones([3, 4, 12], int))


def test_ragged_counts_must_cover_the_labels():
    counts = tf.RaggedTensor.from_tensor(TRUE_COUNTS, [4, 1, 4])
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 1, step 1"):
        call(sampled_values=(IDS, counts, COUNTS))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_stale_keras_mask(mode):
    class Shift(keras.layers.Layer):
        def call(self, states):
            return states[:, 1:]

        def compute_mask(self, _, mask):
            return mask

    embed = keras.layers.Embedding(5, 3, mask_zero=True)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"mask.*5 and 4"):
        run(mode, lambda ids: call(hidden=Shift()(embed(ids))), np.ones([3, 5], int))
