"""What the library does differently on a GPU, as far as a CPU can stand in for one."""

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.base import devices
from sampled_seq_loss.projection import blocks
from sampled_seq_loss.sampling.samplers import Constants
from tests import reference
from tests.support import assert_all_close, make_batch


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
