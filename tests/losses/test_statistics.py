import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks
from tests import on_logits, reference
from tests.support import MODES, assert_all_close, loss_and_gradients, make_batch, make_draw

BATCH = make_batch(vocab_size=10).replace(labels=np.array([[6, 7, 8, 3], [0] * 4, [9, 4, 5, 0]]))
BY_ROW = np.array([[1, 9, 9], [6, 7, 3], [7, 8, 2]])
SHAPING = {"similarity": "cosine", "temperature": 0.3, "soft_cap": 3.0, "exclude": BY_ROW}
FACTORS = np.random.default_rng(1).normal(size=[3, *BATCH.labels.shape])


@pytest.fixture(autouse=True)
def blocks_of_four(monkeypatch):
    for name in ("_IN_CACHE", "_LARGE"):
        monkeypatch.setattr(blocks, name, blocks.BlockSize(1, 4, 4, 1))


def dense(hidden, table, bias, **options):
    log_probs, log_z = on_logits.log_probs(hidden, table, bias, **options)
    own = tf.reduce_sum(log_probs * np.eye(10)[BATCH.labels], -1)
    return tf.stack([own, -tf.reduce_sum(tf.exp(log_probs) * log_probs, -1), log_z]) * BATCH.real


@pytest.mark.parametrize(
    ("mode", "used", "options"),
    [*((mode, [0, 1, 2], SHAPING) for mode in MODES), *(("eager", [x], {}) for x in range(3))],
)
def test_each_result_and_its_gradient_match_dense_logits(mode, used, options):
    def total(results):
        return sum(tf.reduce_sum(results[number] * FACTORS[number]) for number in used)

    def loss(labels, hidden, table, bias, weights):
        shards = [table[:3], table[3:]] if options else table
        return total(ssl.token_statistics(labels, hidden, shards, bias, weights=weights, **options))

    expected = on_logits.with_gradients(lambda *x: total(dense(*x, **options)), BATCH)
    assert_all_close(loss_and_gradients(mode, loss, BATCH, weights=BATCH.weights), expected)


def test_ragged_input_gives_ragged_results_and_the_head_its_own():
    head = ssl.SampledSoftmax(10, temperature=0.3, exclude=[1], dtype="float64")
    head.build([None, 3])
    head.set_weights([BATCH.table, BATCH.bias, *head.get_weights()[2:]])
    ragged = (tf.RaggedTensor.from_tensor(x, BATCH.lengths) for x in BATCH.inputs[:2])
    found = [x.to_tensor() for x in head.token_statistics(*ragged)]
    assert_all_close(
        found, dense(*BATCH.inputs[1:3], tf.constant(BATCH.bias), temperature=0.3, exclude=[[1]])
    )


@pytest.mark.parametrize(("name", "count"), [("log_probs", 1), ("entropy", 2)])
def test_a_traced_step_drops_the_work_on_an_entropy_that_it_does_not_use(name, count):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        hidden = tf.compat.v1.placeholder(tf.float64, [None, None, 3])
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            found = getattr(ssl.token_statistics(BATCH.labels, hidden, BATCH.table), name)
        options, record = (
            tf.compat.v1.RunOptions(output_partition_graphs=True),
            tf.compat.v1.RunMetadata(),
        )
        session.run([found, tape.gradient(found, hidden)], {hidden: BATCH.hidden}, options, record)
    nodes = [
        node for graph in record.partition_graphs for node in graph.node if "while" in node.name
    ]
    # Those of the terms, and of the weighted logits; and one product forward and two backward.
    assert sum(node.op == "Sum" for node in nodes) == count
    assert sum("MatMul" in node.op for node in nodes) == 3


CLASS_WEIGHTS = np.array([0.5, 1, 1, 3, 0, 2, 1, 0.25, 1, 4])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampled", [False, True])
def test_class_weights_multiply_the_weights_and_the_divisor(mode, sampled):
    draw, weights = make_draw(BATCH), BATCH.weights * CLASS_WEIGHTS[BATCH.labels]
    options = {"num_sampled": 6, "sampled_values": draw, "training": sampled}

    def mean(*arrays):
        arguments = BATCH.labels, *arrays, weights
        losses = reference.sampled(*arguments, draw) if sampled else reference.full(*arguments)
        return losses.sum() / weights.sum()

    loss, options = (ssl.sampled_softmax_loss, options) if sampled else (ssl.full_softmax_loss, {})
    found = loss_and_gradients(
        mode, loss, BATCH, weights=BATCH.weights, class_weights=CLASS_WEIGHTS, **options
    )
    arrays = BATCH.inputs[1:]
    assert_all_close(found, [mean(*arrays), *reference.gradients(mean, *arrays)], 1e-7)


@pytest.mark.parametrize(
    ("labels", "class_weights", "message"),
    [
        (BATCH.labels, np.ones(9), r"must be \[V\] with V=10. Received: 9"),
        (BATCH.labels, np.ones([10, 1]), r"V=10. Received: shape \(10, 1\)"),
        (BATCH.labels, -CLASS_WEIGHTS, "0 or more. Received: -1.0 for class 6"),
        (np.stack([BATCH.labels] * 2, -1), np.ones(10), "must have one label"),
    ],
)
def test_bad_class_weights(labels, class_weights, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        ssl.full_softmax_loss(labels, *BATCH.inputs[1:], class_weights=class_weights)
