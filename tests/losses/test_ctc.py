import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import assert_all_close, run

LOGITS = np.random.default_rng(0).normal(size=[4, 5, 3])
ROWS, FRAMES = [[1, 1, 0], [], [0, 1], []], np.array([5, 3, 2, 0])  # Among the two other classes.


def all_paths(rows, probabilities, blank):
    """Each row's loss, from every path through its frames."""
    losses = []
    for row, frames, length in zip(rows, probabilities, FRAMES, strict=True):
        paths = itertools.product(range(3), repeat=length)
        right = [p for p in paths if [c for c, _ in itertools.groupby(p) if c != blank] == row]
        losses.append(-np.log(sum(np.prod(frames[range(length), list(p)]) for p in right)))
    return np.array(losses)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def with_gradient(labels, logits, **options):
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = ssl.ctc_loss(labels, logits, **options)
    return loss, tape.gradient(loss, logits)


@pytest.mark.parametrize(("mode", "blank"), [("eager", 0), ("eager", -1), ("graph", 1)])
def test_against_every_path(mode, blank):
    rows = [[c + (c >= blank % 3) for c in row] for row in ROWS]
    dirty = np.where(np.arange(5)[:, None] < FRAMES[:, None, None], LOGITS, np.nan)

    def mean(logits):
        return all_paths(rows, softmax(logits), blank % 3).mean()

    def step(labels, logits, lengths):
        return with_gradient(labels, logits, logit_lengths=lengths, blank=blank)

    results = run(mode, step, tf.ragged.constant(rows).to_tensor(-1), dirty, FRAMES)
    assert_all_close(results, [mean(LOGITS), *reference.gradients(mean, LOGITS.copy())], 1e-6)


def test_each_form_of_input_and_each_reduction():
    ragged, expected = tf.ragged.constant(ROWS), all_paths(ROWS, softmax(LOGITS), 2)
    as_keras = {"logit_lengths": FRAMES[:, None].astype(np.float32), "blank": 2}
    lengths = tf.cast(ragged.row_lengths()[:, None], tf.float32)
    for labels, logits, options in [
        (tf.cast(ragged.to_tensor(99), tf.float32), LOGITS, as_keras | {"label_lengths": lengths}),
        (
            ragged.to_tensor(2),
            softmax(LOGITS),
            as_keras | {"ignore_class": 2, "from_logits": False},
        ),
        (ragged.to_sparse(), tf.RaggedTensor.from_tensor(LOGITS, FRAMES), {"blank": 2}),
        (
            ragged,
            keras.layers.Masking(dtype="float64")(
                LOGITS * (np.arange(5) < FRAMES[:, None])[..., None]
            ),
            {"blank": 2},
        ),
    ]:
        assert_all_close(
            [ssl.ctc_loss(labels, logits, reduction="none", **options)], [expected], 1e-6
        )
    results = [ssl.ctc_loss(ragged, LOGITS, reduction=x, **as_keras) for x in ("sum", "mean")]
    assert_all_close(results, [expected.sum(), expected.sum() / 5], 1e-6)


def test_probabilities_of_exactly_zero():
    probabilities = tf.constant([[[0.0, 1, 0], [0.5, 0.5, 0]]] * 2)
    options = {"from_logits": False, "reduction": "none"}
    losses, gradient = with_gradient([[1], [2]], probabilities, infeasible="zero", **options)
    assert_all_close([losses, gradient], [np.zeros(2), np.zeros([2, 2, 3])], 1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="leave none at row 1"):
        ssl.ctc_loss([[1], [2]], probabilities, **options)


def test_known_values():
    assert float(ssl.ctc_loss([[1, 2, 2]], tf.zeros([1, 4, 3]))) == pytest.approx(np.log(81))
    assert float(ssl.ctc_loss([[]], tf.zeros([1, 2, 3]), blank=2)) == pytest.approx(np.log(9))
    loss, gradient = with_gradient([[1, 2, 2]], tf.zeros([1, 3, 3]), infeasible="zero")
    assert loss == 0 and not gradient.numpy().any()


def test_the_gradient_of_a_long_sequence():
    """Against the forward-backward recursion in float64."""
    rng = np.random.default_rng(1)
    logits, labels = rng.normal(size=[3598, 64]).astype(np.float32), rng.integers(1, 64, 600)
    probabilities, path = softmax(logits.astype(np.float64)), np.insert(labels, range(601), 0)

    def forward(scores, path):
        skips = np.where(np.r_[False, False, path[2:] != path[:-2]], 0, -np.inf)
        sums = [np.r_[scores[0, :2], np.full(1199, -np.inf)]]
        for row in scores[1:]:
            last = np.r_[-np.inf, -np.inf, sums[-1]]
            sums.append(row + np.logaddexp(np.logaddexp(last[2:], last[1:-1]), last[:-2] + skips))
        return np.array(sums)

    scores = np.log(probabilities[:, path])
    ahead, behind = forward(scores, path), forward(scores[::-1, ::-1], path[::-1])[::-1, ::-1]
    total = np.logaddexp(*ahead[-1, -2:])
    expected = probabilities - np.exp(ahead + behind - scores - total) @ np.eye(64)[path]
    loss, gradient = with_gradient(labels[None], tf.constant(logits[None]))
    assert float(loss) == pytest.approx(-total, rel=1e-6)
    assert np.abs(gradient[0] - expected).max() < 1e-4


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 2, 2], {}, "3 frames at row 1, where 4 frames are needed"),
        ([1, 0, 0], {}, "must not hold the blank. Received: 0 at row 1, step 1"),
        ([1, 3, 1], {}, "C=3. Received: 3 at row 1, step 1"),
        ([1, -1, 2], {}, "must come last. Received: 2 after it, at row 1"),
        ([1, 2, 1], {"logit_lengths": [3, 5]}, "the 3 frames of `logits`. Received: 5 at row 1"),
        ([1, 2, 1], {"label_lengths": [1, 4]}, "`label_lengths` must.*Received: 4 at row 1"),
        ([1, 2, 1], {"from_logits": False}, "a sum of 0.* at row 0, frame 0"),
        ([1, 2, 1], {"blank": 3}, "`blank` must be"),
    ],
)
def test_errors(mode, labels, options, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        run(
            mode, lambda *x: ssl.ctc_loss(*x, **options), [[1, -1, -1], labels], np.zeros([2, 3, 3])
        )


def test_logits_that_are_not_logits():
    with pytest.raises(tf.errors.InvalidArgumentError, match="nan at row 0, frame 1"):
        ssl.ctc_loss([[1]], [[[0, 0], [np.nan, 0]]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="pass from_logits=False"):
        ssl.ctc_loss([[1]], softmax(LOGITS[:1]))


def test_a_diverged_model_is_not_skipped_as_infeasible():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"a gap of 720.* at row 1, frame 0"):
        ssl.ctc_loss([[1], [1]], [[[0.0, 0, -1e9]], [[720, 0, 0]]], infeasible="zero")
    assert ssl.ctc_loss([[1]], [[[0, -np.inf, 0]]], infeasible="zero") == 0
