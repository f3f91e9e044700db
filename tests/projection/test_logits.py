"""The temperature and the cap reach everything that makes logits."""

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests import reference
from tests.support import assert_all_close, loss_and_gradients, make_batch, make_draw

LOGITS = {"temperature": 0.5, "soft_cap": 3.0}
BATCH = make_batch()
OPTIONS = LOGITS | {"label_smoothing": 0.1, "weights": BATCH.weights}


def all_logits():
    return np.array(
        [reference.logits(x, BATCH.table, BATCH.bias, **LOGITS) for x in BATCH.hidden[:, 0]]
    )


def assert_matches(mode, loss, expected, **options):
    def total(*arrays):
        return expected(BATCH.labels, *arrays, **OPTIONS, **options).sum()

    arrays = BATCH.inputs[1:]
    assert_all_close(
        loss_and_gradients(mode, loss, BATCH, reduction="sum", **OPTIONS, **options),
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
    top = ssl.top_k(
        BATCH.hidden[:, 0], *BATCH.inputs[2:], k=12, exclude=[0], shortlist=shortlist, **LOGITS
    )
    assert_all_close([top.values[:, :11]], [-np.sort(-all_logits()[:, 1:])])
    assert top.indices[:, 11].numpy().tolist() == [-1] * 3


def test_ranks():
    logits, labels = all_logits(), BATCH.labels[:, 0]
    expected = (logits >= logits[np.arange(3), labels, None]).sum(1)
    ranks = ssl.label_ranks(labels, BATCH.hidden[:, 0], *BATCH.inputs[2:], **LOGITS)
    assert ranks.numpy().tolist() == expected.tolist()


def test_decoding():
    def step(ids, state):
        return BATCH.hidden[:, 0], state

    result = ssl.decode(step, [0, 0, 0], None, *BATCH.inputs[2:], max_length=1, **LOGITS)
    logits = all_logits()
    assert_all_close([result.scores], [logits.max(1) - np.logaddexp.reduce(logits, 1)])


def test_the_layer():
    head = ssl.SampledSoftmax(12, exclude=[0, -1], dtype="float64", **LOGITS)
    head.build((None, 3))
    head.embeddings.assign(BATCH.table)
    head.bias.assign(BATCH.bias)
    expected = all_logits()
    expected[:, 0] = -1e30
    assert_all_close([head(tf.constant(BATCH.hidden[:, 0]))], [expected])
    scores = ssl.token_log_probs(*BATCH.inputs, lengths=BATCH.lengths, **LOGITS)
    assert_all_close([scores], [-reference.full(*BATCH.inputs, BATCH.real, **LOGITS)])


def test_what_cannot_cap_says_so():
    head = ssl.SampledSoftmax(12, soft_cap=2)
    head.build((None, 3))
    with pytest.raises(ValueError, match=r"`to_dense` needs soft_cap=None. Received: 2"):
        head.to_dense()
    with pytest.raises(ValueError, match="Received: `soft_cap`"):
        head.loss([1], tf.ones([1, 3]), implementation="tf.nn")
    with pytest.raises(ValueError, match=r"`soft_cap` must be .* above 0, or None. Received: 0"):
        ssl.full_softmax_loss(*BATCH.inputs, soft_cap=0)
