"""`top_k` and `label_ranks`, against a stable sort of all logits."""

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks
from sampled_seq_loss.search import choices
from tests import reference
from tests.support import MODES, make_batch, run

V = 300
RNG = np.random.default_rng(0)
# Small whole numbers, so that there are many exact ties.
HIDDEN, TABLE, BIAS = (RNG.integers(-3, 4, s).astype(np.float32) for s in ([3, 2, 4], [V, 4], [V]))
LOGITS = HIDDEN @ TABLE.T + BIAS
EXCLUDE, SHORTLIST = RNG.integers(-1, V, [2, 3, 150])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    size = blocks.BlockSize(logits=1, least=70, most=70, multiple=1)
    for module, name in (choices, "_BLOCK"), (blocks, "_IN_CACHE"), (blocks, "_LARGE"):
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(choices, "_CLASSES_PER_PICK", 1)


def member(ids):
    return (np.atleast_2d(ids)[..., None] == np.arange(V)).any(1)[:, None]


def check(result, logits, k):
    order = np.argsort(-logits, kind="stable")[..., :k]
    values = np.take_along_axis(logits, order, -1)
    np.testing.assert_allclose(result.values, values, atol=1e-6)
    np.testing.assert_array_equal(result.indices, np.where(values > -np.inf, order, -1))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("k", [2, 80])
def test_the_best_of_a_sharded_table(mode, k):
    def search(hidden, exclude):
        return ssl.top_k(hidden, [TABLE[:200], TABLE[200:]], BIAS, k=k, exclude=exclude)

    check(run(mode, search, HIDDEN, EXCLUDE), np.where(member(EXCLUDE), -np.inf, LOGITS), k)


@pytest.mark.parametrize(
    ("mode", "shortlist", "exclude", "frequent"),
    [
        *((mode, SHORTLIST, EXCLUDE, 20) for mode in MODES),
        ("eager", SHORTLIST[0], EXCLUDE, 0),
        ("eager", SHORTLIST, EXCLUDE[0], 100),
        ("eager", SHORTLIST[:, :0], EXCLUDE[:, :0], 0),
    ],
)
def test_shortlists(mode, shortlist, exclude, frequent):
    def search(hidden, shortlist, exclude):
        lists = {"shortlist": shortlist, "exclude": exclude, "num_frequent": frequent}
        return ssl.top_k(hidden, tf.constant(TABLE), BIAS, k=30, **lists)

    allowed = (member(shortlist) | (np.arange(V) < frequent)) & ~member(exclude)
    check(run(mode, search, HIDDEN, shortlist, exclude), np.where(allowed, LOGITS, -np.inf), 30)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_single_query(mode):
    def search(hidden, exclude):
        return ssl.top_k(hidden, TABLE, BIAS, k=5, exclude=exclude)

    expected = np.where(member(EXCLUDE), -np.inf, LOGITS)[:1, 0]
    check(run(mode, search, HIDDEN[:1, 0], EXCLUDE[:1]), expected, 5)


def test_many_of_a_shortlist():
    result = ssl.top_k(HIDDEN, TABLE, BIAS, k=90, shortlist=SHORTLIST, exclude=EXCLUDE)
    check(result, np.where(member(SHORTLIST) & ~member(EXCLUDE), LOGITS, -np.inf), 90)


def test_cosine_and_the_forms_of_hidden():
    _, hidden, table, bias = make_batch(vocab_size=V).inputs
    logits = np.apply_along_axis(reference.logits, 2, hidden, table, bias, "cosine")
    check(ssl.top_k(hidden[:, 0], table, bias, k=V, similarity="cosine"), logits[:, 0], V)
    ragged = ssl.top_k(
        tf.RaggedTensor.from_tensor(hidden, [2, 0, 1]), table, bias, k=1, similarity="cosine"
    )
    best = logits.argmax(-1)[..., None].tolist()
    assert ragged.indices.to_list() == [best[0][:2], [], best[2][:1]]
    assert ssl.top_k(hidden[:0], table, k=3).indices.shape == (0, 4, 3)


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_is_not_ranked(mode):
    hidden, table = HIDDEN.copy(), TABLE.copy()
    hidden[1, 0, 2] = table[250, 1] = np.nan
    values, ids = run(mode, lambda x: ssl.top_k(x, TABLE, k=2), hidden)
    assert np.isnan(values).sum() == 2 and ids[1, 0].numpy().tolist() == [-1, -1]
    assert np.isnan(run(mode, lambda x: ssl.top_k(x, table, k=2), HIDDEN).values).all()

    def ranks(hidden):
        return ssl.label_ranks(np.zeros([3, 2], int), hidden, table)

    if mode == "xla":
        assert np.isnan(run(mode, ranks, HIDDEN)).all()
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="a NaN for row 0, step 0"):
            run(mode, ranks, HIDDEN)


@pytest.mark.parametrize("mode", MODES)
def test_ranks_are_places_in_the_order_of_top_k(mode):
    order = np.argsort(-np.where(member(EXCLUDE), -np.inf, LOGITS), kind="stable")
    places = np.array([[0, 1], [17, 90], [140, 5]])
    labels = np.take_along_axis(order, places[..., None], -1)[..., 0]

    def ranks(labels, hidden):
        options = {"exclude": EXCLUDE, "ignore_class": -1, "weights": [[2.0], [1], [1]]}
        return ssl.label_ranks(labels, hidden, [TABLE[:200], TABLE[200:]], BIAS, **options)

    labels[2, 1] = -1
    assert run(mode, ranks, labels, HIDDEN).numpy().tolist() == [[1, 2], [18, 91], [141, np.inf]]


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_a_collapsed_table_ranks_by_id(similarity):
    rng = np.random.default_rng(0)
    hidden, table = np.float32(rng.normal(size=[200, 64])), np.float32(rng.normal(size=[1, 64]))
    inputs = np.full(200, 250), hidden, np.tile(table, [V, 1])
    ranks = ssl.label_ranks(*inputs, similarity=similarity, exclude=[3, -1])
    assert set(ranks.numpy()) == {250}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": V + 1}, "at most V=300"),
        ({"k": 1, "exclude": [[1], [2], [V]]}, "Received: 300 at row 2"),
        ({"k": 1, "shortlist": [[1], [2]]}, "each of the 3 rows"),
        ({"k": 1, "shortlist": np.ones([3, 2, 1], int)}, "for all steps"),
        ({"k": 1, "num_frequent": -1}, "`num_frequent` must be"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        ssl.top_k(HIDDEN, TABLE, **options)


def test_a_cap_that_saturates_changes_no_order():
    hidden, table = [[1.0]], [[20.0], [40.0], [30.0], [0.5]]
    values, ids = ssl.top_k(hidden, table, k=4, soft_cap=1.0, exclude=[0])
    assert ids.numpy().tolist() == [[1, 2, 3, -1]]
    np.testing.assert_allclose(values, [[1, 1, np.tanh(0.5), -np.inf]], 1e-6)
    ranks = ssl.label_ranks([0, 1, 2, 3], hidden * 4, table, soft_cap=1.0)
    assert ranks.numpy().tolist() == [3, 1, 2, 4]
