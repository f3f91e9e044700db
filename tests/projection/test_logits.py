"""A transform written in `Scorer.logits` reaches everything that makes logits."""

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection.logits import Scorer
from tests import reference
from tests.support import assert_all_close, loss_and_gradients, make_batch, make_draw

CAP = 1.5
BATCH = make_batch()
OPTIONS = {"temperature": 0.5, "label_smoothing": 0.1, "weights": BATCH.weights, "reduction": "sum"}


@pytest.fixture(autouse=True)
def soft_cap(monkeypatch):
    """Caps the logits in the library and in the reference, each in its one place."""
    plain, plain_reference = Scorer.logits, reference.logits

    def capped(self, products, offsets, spread=lambda x: x, **afterwards):
        squashed = tf.tanh((products + spread(offsets)) / CAP)
        zeros = tf.zeros_like(offsets)
        logits, _ = plain(self, CAP * squashed, zeros, spread=spread, **afterwards)
        return logits, lambda d_logits: d_logits * (1 - squashed**2)

    monkeypatch.setattr(Scorer, "logits", capped)
    monkeypatch.setattr(
        reference, "logits", lambda *args, **kw: CAP * np.tanh(plain_reference(*args, **kw) / CAP)
    )


def all_logits():
    return np.array([reference.logits(x, BATCH.table, BATCH.bias) for x in BATCH.hidden[:, 0]])


def assert_matches(mode, loss, expected, **options):
    def total(*arrays):
        fixed = {name: OPTIONS[name] for name in ("temperature", "label_smoothing", "weights")}
        return expected(BATCH.labels, *arrays, **fixed, **options).sum()

    arrays = BATCH.inputs[1:]
    assert_all_close(
        loss_and_gradients(mode, loss, BATCH, **OPTIONS, **options),
        [total(*arrays), *reference.gradients(total, *arrays)],
        1e-6,
    )


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_the_exact_loss(mode):
    unused = np.setdiff1d(np.arange(12), BATCH.labels)[:3, None]
    assert_matches(mode, ssl.full_softmax_loss, reference.full, exclude=unused)


@pytest.mark.parametrize(
    ("mode", "negatives"), [("eager", "batch"), ("eager", "sequence"), ("xla", "batch")]
)
def test_the_sampled_loss(mode, negatives):
    def loss(*args, **options):
        return ssl.sampled_softmax_loss(*args, num_sampled=6, **options)

    draw = make_draw(BATCH, negatives)
    assert_matches(mode, loss, reference.sampled, negatives=negatives, sampled_values=draw)


@pytest.mark.parametrize("shortlist", [None, np.arange(1, 12), np.tile(np.arange(1, 12), (3, 1))])
def test_top_k(shortlist):
    top = ssl.top_k(BATCH.hidden[:, 0], *BATCH.inputs[2:], k=12, exclude=[0], shortlist=shortlist)
    assert_all_close([top.values[:, :11]], [-np.sort(-all_logits()[:, 1:])])
    assert top.indices[:, 11].numpy().tolist() == [-1] * 3


def test_ranks():
    logits, labels = all_logits(), BATCH.labels[:, 0]
    expected = (logits >= logits[np.arange(3), labels, None]).sum(1)
    ranks = ssl.label_ranks(labels, BATCH.hidden[:, 0], *BATCH.inputs[2:])
    assert ranks.numpy().tolist() == expected.tolist()


def test_decoding():
    def step(ids, state):
        return BATCH.hidden[:, 0], state

    result = ssl.decode(step, [0, 0, 0], None, *BATCH.inputs[2:], max_length=1)
    logits = all_logits()
    assert_all_close([result.scores], [logits.max(1) - np.logaddexp.reduce(logits, 1)])


def test_the_layer():
    head = ssl.SampledSoftmax(12, exclude=[0], dtype="float64")
    head.build((None, 3))
    head.embeddings.assign(BATCH.table)
    head.bias.assign(BATCH.bias)
    expected = all_logits()
    expected[:, 0] = -1e30
    assert_all_close([head(tf.constant(BATCH.hidden[:, 0]))], [expected])
