import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks
from sampled_seq_loss.search import choices
from tests.support import SEED, run

V, RNG = 4, np.random.default_rng(3)
TABLE, INPUTS, FIRST = RNG.normal(size=[V, 3]), RNG.normal(size=[V + 1, 3]), RNG.normal(size=[3, 3])
BIAS, STARTS = RNG.normal(size=V) / 2, np.array([0, 2, V])


def step(ids, state):
    hidden = tf.tanh(state["rnn"][0] + tf.gather(INPUTS, ids)) * 2
    return hidden, {"rnn": (hidden, None), "time": state["time"] + 1}


def decode(starts=STARTS, first=FIRST, **options):
    return ssl.decode(step, starts, {"rnn": (first, None), "time": 0}, TABLE, BIAS, **options)


def next_log_probs(
    row,
    ids,
    end_id=(),
    min_length=0,
    no_repeat=False,
    no_repeat_ngram=None,
    exclude=None,
    shortlist=None,
    temperature=1.0,
):
    """By id, for the allowed ones."""
    history, hidden, n = [STARTS[row], *ids], FIRST[row], 1 if no_repeat else no_repeat_ngram
    for last in history:
        hidden = np.tanh(hidden + INPUTS[last]) * 2

    def is_allowed(c):
        ends = c in np.ravel(end_id)
        if ends and len(history) < min_length:
            return False
        runs = [(*history, c)[i : i + n] for i in range(len(history) + 2 - n)] if n else []
        listed = shortlist is None or c in shortlist[row] or ends
        fresh = len(set(runs)) == len(runs) or ends
        return listed and fresh and (exclude is None or c not in exclude[row])

    allowed = list(filter(is_allowed, range(V)))
    z = (TABLE @ hidden + BIAS)[allowed] / temperature
    return dict(zip(allowed, z - np.logaddexp.reduce(z), strict=True))


def plain_search(options_of, max_length, width, penalty, end_ids):
    """The `(score, ids)` of the best sequences. It never stops early, and its pool has no limit."""
    live, pool = [(0.0, ())], []
    for _ in range(max_length):
        grown = []
        for total, ids in live:
            options = options_of(ids)
            pool += [] if options else [(total, ids)]
            grown += [(total + x, (*ids, c)) for c, x in options.items()]
        grown.sort(key=lambda entry: -entry[0])
        pool += [entry for entry in grown[:width] if entry[1][-1] in end_ids]
        live = [
            entry for entry in grown[: 1 if width == 1 else None] if entry[1][-1] not in end_ids
        ]
        live = live[:width]
    scored = [(total / ((5 + len(ids)) / 6) ** penalty, list(ids)) for total, ids in pool + live]
    return sorted(scored, key=lambda entry: -entry[0])[:width]


def search(row, max_length, beam_width=None, length_penalty=0.0, **rules):
    """The `(score, ids)` of all sequences, best first; or of those that a plain beam keeps."""
    options_of = functools.partial(next_log_probs, row, **rules)
    limit, end_ids = np.broadcast_to(max_length, 3)[row], np.ravel(rules.get("end_id", []))
    return plain_search(options_of, limit, beam_width, length_penalty, end_ids)


def check(result, max_length, beam_width, exhaustive=False, **options):
    for row in range(3):
        expected = search(row, max_length, None if exhaustive else beam_width, **options)
        expected += [(-np.inf, [])] * (beam_width - len(expected))
        scores, ids = zip(*expected, strict=True)
        assert result.beam_ids[row].numpy().tolist() == [
            x + [-1] * (np.max(max_length) - len(x)) for x in ids
        ]
        assert result.beam_lengths[row].numpy().tolist() == list(map(len, ids))
        np.testing.assert_allclose(result.beam_scores[row], scores, atol=1e-9)
        ended = [bool(x) and x[-1] in np.ravel(options.get("end_id", [])) for x in ids]
        assert result.beam_finished[row].numpy().tolist() == ended
    for name in ("ids", "lengths", "scores", "finished"):
        np.testing.assert_array_equal(getattr(result, name), getattr(result, f"beam_{name}")[:, 0])


def follow_chain(chances, starts=(0,), **options):
    """Decodes the model whose next id depends on the last alone, by `chances[last, next]`."""
    logits = tf.math.log(tf.constant(chances, tf.float64) + 1e-300)

    def by_last(ids, state):
        return tf.gather(logits, ids), state

    return ssl.decode(by_last, starts, None, np.eye(len(chances)), **options)


RULES = [
    {},
    {"end_id": 2, "length_penalty": 0.8, "temperature": 1.5},
    {"no_repeat": True},
    {"no_repeat": True, "end_id": 0, "exclude": [[1], [-1], [3]]},
    {"no_repeat_ngram": 2, "shortlist": [[0, 1, 1], [3, -1, 2], [1, -1, -1]]},
    {"no_repeat_ngram": 3, "end_id": 3, "shortlist": [[0], [1], [2]], "length_penalty": 2.0},
    {"end_id": [1, -1, 3], "min_length": 3, "length_penalty": -0.7},
    {"end_id": (0, 2), "no_repeat": True, "min_length": 2, "shortlist": [[1], [3], [-1]]},
]


@pytest.mark.parametrize("rules", RULES)
def test_a_wide_beam_is_an_exhaustive_search(rules):
    options = {"max_length": 4, "beam_width": V**4, **rules}
    check(decode(**options), exhaustive=True, **options)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("beam_width", [1, 3])
def test_a_narrow_beam(rules, beam_width):
    options = {"max_length": 7, "beam_width": beam_width, **rules}
    check(decode(**options), **options)


@pytest.mark.parametrize(("mode", "rules"), [("graph", 3), ("xla", 3), ("xla", 5), ("xla", 6)])
def test_traced_with_unknown_sizes(mode, rules):
    def traced(starts, first, like):
        return decode(starts, first, max_length=tf.size(like), beam_width=2, **RULES[rules])

    check(run(mode, traced, STARTS, FIRST, np.zeros(5)), 5, 2, **RULES[rules])


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_limit_for_each_row_and_a_penalty_in_a_tensor(mode):
    def traced(limits, penalty):
        return decode(max_length=limits, length_penalty=penalty, beam_width=2, end_id=2)

    check(run(mode, traced, [5, 1, 3], np.float64(1.5)), [5, 1, 3], 2, end_id=2, length_penalty=1.5)


def test_a_finished_hypothesis_outlasts_two_that_look_better_for_a_while():
    chances = np.zeros([5, 5])
    chances[0, [1, 2]], chances[2, [3, 4]], chances[1, 1] = (0.3, 0.7), (0.52, 0.48), 1
    chances[3:, [3, 4, 1]] = 0.4, 0.35, 0.25
    result = follow_chain(chances, max_length=6, beam_width=2, end_id=1)
    assert result.ids.numpy().tolist() == [[1, -1, -1, -1, -1, -1]]
    assert float(result.scores[0]) == pytest.approx(np.log(0.3)) and bool(result.finished[0])


def test_several_end_ids_and_a_least_length():
    result = follow_chain(np.eye(5)[[2, 1, 3, 4, 1]], max_length=6, end_id=[1, 3])
    assert result.lengths.numpy().tolist() == [2]
    result = follow_chain([[0, 0.9, 0.1]] * 3, max_length=4, end_id=1, min_length=3)
    assert result.ids.numpy().tolist() == [[2, 2, 1, -1]]


@pytest.mark.parametrize("seed", range(12))
def test_stopping_early_loses_nothing_on_random_models(seed):
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet(np.full(12, 0.4), 12) + 1e-9
    chances /= chances.sum(1, keepdims=True)
    width, penalty = 2 + seed % 3, [0.0, 0.6, 2.0, -1.0][seed % 4]
    options = {"max_length": 9, "beam_width": width, "length_penalty": penalty, "end_id": [1, 2]}
    result = follow_chain(chances, np.arange(12), **options)
    for start in range(12):

        def options_of(ids, start=start):
            return dict(enumerate(np.log(chances[(start, *ids)[-1]])))

        expected = [score for score, _ in plain_search(options_of, 9, width, penalty, [1, 2])]
        np.testing.assert_allclose(result.beam_scores[start], expected, atol=1e-9)


def test_a_beam_stops_once_no_live_hypothesis_can_catch_up():
    calls = []

    def likes_to_end(ids, state):
        calls.append(ids)
        return tf.ones([2, 1]), state

    table = np.log([[0.05], [0.9], [0.05]], dtype=np.float32)
    result = ssl.decode(likes_to_end, [0], None, table, max_length=20_000, beam_width=2, end_id=1)
    assert len(calls) == 2 and result.beam_ids.shape == [1, 2, 20_000]


def test_under_xla_a_state_that_grows_is_refused_with_advice():
    def grows(ids, cache):
        return tf.ones([3, 3], tf.float64), tf.concat([cache, ids[:, None]], 1)

    compiled = tf.function(
        lambda: ssl.decode(grows, STARTS, tf.zeros([3, 0], tf.int32), TABLE, max_length=4),
        jit_compile=True,
    )
    with pytest.raises(ValueError, match=r"grows from \(3, 1\) to \(3, 2\). Pre-allocate"):
        compiled()


def test_it_stops_when_the_ids_run_out():
    result = decode(max_length=9, no_repeat=True, exclude=[3])
    assert result.lengths.numpy().tolist() == [2, 2, 3]


@pytest.mark.parametrize(("mode", "top_k"), [("eager", None), ("eager", 2), ("xla", None)])
def test_samples_follow_the_model(mode, top_k, monkeypatch):
    monkeypatch.setattr(choices, "_BLOCK", blocks.BlockSize(1, 3, 3, 1))
    size, rules = 8000, {"no_repeat": True, "temperature": 3.0}

    def sample(starts, first):
        return decode(starts, first, max_length=2, sample=True, top_k=top_k, seed=SEED, **rules)

    inputs = np.full(size, STARTS[2]), np.tile(FIRST[2], [size, 1])
    result = run(mode, sample, *inputs)
    np.testing.assert_array_equal(result.ids, sample(*inputs).ids)
    for score, ids in search(2, 2, **rules):
        chance = 1
        for time in range(2):
            log_probs = next_log_probs(2, ids[:time], **rules)
            kept = sorted(log_probs, key=log_probs.get, reverse=True)[:top_k]
            chance *= (ids[time] in kept) * np.exp(log_probs[ids[time]])
            chance /= np.exp([log_probs[c] for c in kept]).sum()
        hits = (result.ids.numpy() == ids).all(1)
        assert abs(hits.mean() - chance) <= 4 * np.sqrt(chance / size)
        np.testing.assert_allclose(result.scores[hits], score)


def test_a_state_may_grow():
    def by_prefix(ids, prefix):
        prefix = tf.concat([prefix, ids[:, None]], 1)
        start = tf.repeat(FIRST, 2, 0)
        return tf.foldl(
            lambda x, ids: step(ids, {"rnn": [x], "time": 0})[0], tf.transpose(prefix), start
        ), prefix

    options = {"max_length": 4, "beam_width": 2}
    traced = tf.function(
        lambda: ssl.decode(by_prefix, STARTS, tf.zeros([3, 0], tf.int32), TABLE, BIAS, **options)
    )
    check(traced(), **options)


def test_a_nan_names_its_row_or_under_xla_spoils_it():
    first = FIRST * [[1], [np.nan], [1]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="for row 1, step 0"):
        decode(first=first, max_length=3, beam_width=2)
    result = run("xla", lambda x: decode(first=x, max_length=3), first)
    assert np.isnan(result.scores).tolist() == [False, True, False]
    assert result.lengths.numpy().tolist() == [3, 0, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "`max_length` must be an int from 1"),
        ({"end_id": V}, "`end_id` must be an int from 0 to 3"),
        ({"end_id": [1, V]}, "`end_id` must be an int from -1 to 3. Received: 4"),
        ({"min_length": -1}, "`min_length` must be an int from 0"),
        ({"max_length": [2, 2]}, "2 of them for 3 rows"),
        ({"max_length": [2, 0, 2]}, "from 1 to 100000. Received: 0"),
        ({"length_penalty": tf.constant(np.nan)}, "from -10 to 10. Received: nan"),
        ({"sample": True, "beam_width": 2}, "`beam_width` must be 1"),
        ({"top_k": 2}, "needs sample=True"),
        ({"no_repeat": True, "no_repeat_ngram": 2}, "Received: both"),
        ({"no_repeat": 2}, "True or False"),
        ({"starts": [0, -1, 0]}, "Received: -1 at row 1"),
        ({"starts": [[0]] * 3}, "To continue a prompt"),
        ({"first": FIRST[:2], "beam_width": 2}, "the batch's 3 rows"),
    ],
)
def test_errors(options, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        decode(**{"max_length": 2} | options)
