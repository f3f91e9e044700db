"""Training where the device multiplies bfloat16. Any CPU rounds such products in the same way."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.base import devices
from sampled_seq_loss.base.devices import cpu_has_bfloat16
from sampled_seq_loss.projection import blocks, kept_terms
from tests import reference
from tests.support import SEED, loss_and_gradients, make_batch, make_draw

BFLOAT16 = tf.bfloat16.as_numpy_dtype
BATCH = make_batch(vocab_size=30, hidden_size=5)
# As in GPT-2, one large feature puts all logits near -100, where bfloat16 counts in halves.
BATCH.hidden[..., 0], BATCH.table[:, 0] = 100, -1
BATCH = BATCH.replace(**{x: np.float64(BFLOAT16(getattr(BATCH, x))) for x in ("hidden", "table")})
DRAW = make_draw(BATCH)
LOSSES = {
    "exact": ssl.full_softmax_loss,
    "exact, by token": lambda *x, **y: (
        tf.reduce_sum(ssl.full_softmax_loss(*x, reduction="none", **y)) / BATCH.weights.sum()
    ),
    "guided": functools.partial(
        ssl.sampled_softmax_loss, num_sampled=29, sampler=ssl.GuidedSampler(), seed=SEED
    ),
    "sampled": functools.partial(ssl.sampled_softmax_loss, num_sampled=6, sampled_values=DRAW),
}


@pytest.fixture(autouse=True)
def operands(monkeypatch, cpu_without_bfloat16):
    """The type of each product of two matrices."""
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(blocks, "_IN_CACHE", blocks.BlockSize(1, 8, 8, 1))
    for name, value in {"_KEPT_BYTES": 360, "_LEAST_TOKENS": 1, "_LEAST_HIDDEN_SIZE": 1}.items():
        monkeypatch.setattr(kept_terms, name, value)
    types, matmul = [], tf.matmul

    def noted(a, b, **options):
        types.extend([a.dtype] if a.shape[0] != 1 else [])
        return matmul(a, b, **options)

    monkeypatch.setattr(tf, "matmul", noted)
    return types


def mean_loss(name, *arrays):
    arguments = BATCH.labels, *arrays, BATCH.weights
    losses = (
        reference.sampled(*arguments, DRAW) if name == "sampled" else reference.full(*arguments)
    )
    return losses.sum() / BATCH.weights.sum()


@pytest.mark.parametrize(("mode", "table_type"), [("eager", BFLOAT16), ("graph", np.float32)])
@pytest.mark.parametrize("name", LOSSES)
def test_training_multiplies_in_bfloat16_and_keeps_the_digits_of_large_logits(
    name, mode, table_type, operands
):
    batch = BATCH.replace(
        hidden=BFLOAT16(BATCH.hidden), table=table_type(BATCH.table), bias=np.float32(BATCH.bias)
    )
    loss, *gradients = loss_and_gradients(mode, LOSSES[name], batch, weights=BATCH.weights)
    assert set(operands) == {tf.bfloat16}
    exact = functools.partial(mean_loss, name)
    # What is rounded is a logit's distance from the label's, which is about the loss.
    assert loss == pytest.approx(exact(*BATCH.inputs[1:]), rel=2**-9)
    for found, expected in zip(
        gradients, reference.gradients(exact, *BATCH.inputs[1:]), strict=True
    ):
        assert np.linalg.norm(np.float64(found) - expected) < 0.01 * np.linalg.norm(expected)


def test_evaluation_rounds_nothing(operands):
    arrays = BFLOAT16(BATCH.hidden), BFLOAT16(BATCH.table), np.float32(BATCH.bias)
    loss = ssl.full_softmax_loss(BATCH.labels, *arrays, weights=BATCH.weights)
    ssl.top_k(*arrays, k=3), ssl.label_ranks(BATCH.labels, *arrays)
    assert set(operands) == {tf.float32}
    assert float(loss) == pytest.approx(mean_loss("exact", *BATCH.inputs[1:]), rel=1e-5)


@pytest.mark.parametrize(("flags", "expected"), [("avx2 avx512f", False), ("sse amx_bf16", True)])
def test_the_cpus_flags_decide(flags, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    assert not cpu_has_bfloat16.__wrapped__()
    (tmp_path / "cpuinfo").write_text(f"flags\t\t: {flags}\n")
    assert cpu_has_bfloat16.__wrapped__() is expected


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_a_gpus_capability_decides(capability, expected, monkeypatch):
    monkeypatch.setattr(devices, "current_device", lambda: "/device:GPU:0")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [capability])
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda x: {"compute_capability": x}
    )
    assert devices.multiplies_bfloat16() is expected
