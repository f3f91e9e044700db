"""What the library does differently on a GPU, as far as a CPU can stand in for one."""

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.base import devices, runtime
from sampled_seq_loss.optimizers.updating import Rows
from sampled_seq_loss.projection import blocks
from sampled_seq_loss.sampling.samplers import Constants
from tests import reference
from tests.support import assert_all_close, loss_and_gradients, make_batch


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "current_device", lambda: "/device:GPU:0")


@pytest.mark.parametrize(
    ("scope", "gpus", "expected"),
    [("", [], True), ("", ["one"], False), ("CPU:1", ["one"], True), ("GPU:0", [], False)],
)
def test_on_cpu_follows_the_scope_and_otherwise_the_machine(scope, gpus, expected, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    with tf.Graph().as_default(), tf.device(scope):
        assert devices.on_cpu() is expected


def test_a_samplers_arrays_stay_on_each_device_that_uses_them():
    constants, captured = Constants(masses=np.arange(5.0)), []

    @tf.function(autograph=False)
    def read(device):
        with tf.device(device):
            return constants["masses"] + 1

    for device in ("CPU:0", "CPU:1"):
        captured += read.get_concrete_function(device).captured_inputs
    assert [tensor.backing_device[-5:] for tensor in captured] == ["CPU:0", "CPU:1"]
    with tf.device("/device:CPU:1"):
        assert constants["masses"] is constants["masses"]


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_gpu_gets_large_blocks_and_the_same_results(monkeypatch):
    widths, fold = [], blocks.Walk.fold
    monkeypatch.setattr(blocks.Walk, "fold", lambda *x: widths.append(int(x[0].width)) or fold(*x))
    batch = make_batch(lengths=(40, 10, 30), vocab_size=30_000)
    batch.labels[:] = batch.labels // 2 + 10
    options = {"weights": batch.weights, "exclude": np.array([[1, 2], [3, 29_999], [5, 5]])}
    losses = ssl.full_softmax_loss(*batch.inputs, reduction="none", **options)
    assert_all_close([losses], [reference.full(*batch.inputs, **options)])
    best = ssl.top_k(*batch.inputs[1:], k=3).indices
    logits = batch.hidden @ batch.table.T + batch.bias
    np.testing.assert_array_equal(best, np.argsort(-logits)[..., :3])
    assert widths == [30_000, 30_000]


@pytest.mark.usefixtures("as_on_a_gpu")
def test_ranks_are_right_when_products_round_to_tf32(monkeypatch):
    def to_tf32(x):
        return ((x.numpy().view(np.int32) + 2**12) & -(2**13)).view(np.float32)

    matmul = tf.matmul
    monkeypatch.setattr(tf, "matmul", lambda a, b, **x: matmul(to_tf32(a), to_tf32(b), **x))
    rng = np.random.default_rng(0)
    hidden = np.float32(np.tile(rng.normal(size=4), [200, 1]))
    # The logits are 0.01% apart, and the last row is a copy of the first.
    table = np.float32(hidden * (1 + rng.permutation(200)[:, None] * 1e-4))
    table[-1] = table[0]
    expected = np.argsort(np.argsort(-np.float64(table) @ hidden[0], kind="stable")) + 1
    np.testing.assert_array_equal(ssl.label_ranks(np.arange(200), hidden, table), expected)

    monkeypatch.setattr(tf.config.experimental, "tensor_float_32_execution_enabled", lambda: False)
    assert np.any(ssl.label_ranks(np.arange(200), hidden, table) != expected)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_the_split_for_tf32_takes_a_row_of_minus_infinity():
    table = np.float32([[1, 0], [-np.inf, 0], [3, 0.1]])
    ranks = ssl.label_ranks([0, 1, 2], np.ones([3, 2], np.float32), table)
    assert ranks.numpy().tolist() == [2, 3, 1]


@pytest.mark.parametrize(("rows", "expected"), [(2**24 - 1, tf.int32), (2**24, tf.int64)])
def test_rows_are_numbered_in_a_type_that_can_count_the_tables_numbers(rows, expected):
    with tf.Graph().as_default() as graph:
        table = tf.Variable(tf.zeros([rows, 128]))
        with tf.GradientTape() as tape:
            options = {"num_sampled": 2, "sampler": ssl.UniformSampler()}
            loss = ssl.sampled_softmax_loss([1], tf.ones([1, 128]), table, **options)
        gradient = tape.gradient(loss, table)
        assert gradient.indices.dtype == expected
        narrow = tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, tf.int32))
        Rows(narrow, table).subtract(table, gradient.values)
    by_rows = [
        x for x in graph.get_operations() if x.type in ("ResourceGather", "ResourceScatterSub")
    ]
    assert {x.inputs[1].dtype for x in by_rows if x.inputs[0] is table.handle} == {expected}


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("traced", [False, True])
def test_with_op_determinism_a_gpu_updates_rows_in_place(traced, monkeypatch):
    def train():
        table, optimizer = tf.Variable(tf.ones([5, 2])), ssl.RowAdam(0.1, weight_decay=0.1)
        optimizer.build([table])
        step = tf.function(lambda x: optimizer.apply([tf.IndexedSlices(tf.ones([2, 2]), x)]))
        before = table.value()  # It shares the variable's memory, and must not change.
        for ids in ([0, 3], [3, 4]):
            (step if traced else step.python_function)(tf.constant(ids))
        assert np.all(before == 1)
        graph = step.get_concrete_function(tf.constant(ids)).graph.as_graph_def()
        kinds = {node.op for function in graph.library.function for node in function.node_def}
        return [x.numpy() for x in (table, *optimizer.variables)], kinds

    expected, kinds = train()
    assert "ResourceScatterSub" in kinds
    monkeypatch.setattr(runtime, "wants_determinism", lambda: True)
    found, kinds = train()
    assert_all_close(found, expected, 1e-7)
    assert not any("Scatter" in kind for kind in kinds)

    batch = make_batch()
    results = loss_and_gradients("eager", ssl.full_softmax_loss, batch, weights=batch.weights)
    monkeypatch.undo()
    plain = loss_and_gradients("eager", ssl.full_softmax_loss, batch, weights=batch.weights)
    assert_all_close(results, plain)
