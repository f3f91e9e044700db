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
    end_id=None,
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
        runs = [(*history, c)[i : i + n] for i in range(len(history) + 2 - n)] if n else []
        listed = shortlist is None or c in shortlist[row] or c == end_id
        fresh = len(set(runs)) == len(runs) or c == end_id
        return listed and fresh and (exclude is None or c not in exclude[row])

    allowed = list(filter(is_allowed, range(V)))
    z = (TABLE @ hidden + BIAS)[allowed] / temperature
    return dict(zip(allowed, z - np.logaddexp.reduce(z), strict=True))


def search(row, max_length, beam_width=None, length_penalty=0.0, **rules):
    """The `(score, ids)` of all sequences, best first; or of those that a plain beam keeps."""

    def score(entry):
        return entry[0] / ((5 + len(entry[1])) / 6) ** length_penalty

    beam = [(0.0, ())]
    for _ in range(max_length):
        grown = []
        for total, ids in beam:
            options = (
                {} if ids[-1:] == (rules.get("end_id"),) else next_log_probs(row, ids, **rules)
            )
            grown += [(total + x, (*ids, c)) for c, x in options.items()] or [(total, ids)]
        beam = sorted(grown, key=score, reverse=True)[:beam_width]
    return [(score(entry), list(entry[1])) for entry in beam]


def check(result, max_length, beam_width, exhaustive=False, **options):
    for row in range(3):
        expected = search(row, max_length, None if exhaustive else beam_width, **options)
        expected += [(-np.inf, [])] * (beam_width - len(expected))
        scores, ids = zip(*expected, strict=True)
        assert result.beam_ids[row].numpy().tolist() == [
            x + [-1] * (max_length - len(x)) for x in ids
        ]
        assert result.beam_lengths[row].numpy().tolist() == list(map(len, ids))
        np.testing.assert_allclose(result.beam_scores[row], scores, atol=1e-9)
    for best, whole in zip(result[:3], result[3:], strict=True):
        np.testing.assert_array_equal(best, whole[:, 0])


RULES = [
    {},
    {"end_id": 2, "length_penalty": 0.8, "temperature": 1.5},
    {"no_repeat": True},
    {"no_repeat": True, "end_id": 0, "exclude": [[1], [-1], [3]]},
    {"no_repeat_ngram": 2, "shortlist": [[0, 1, 1], [3, -1, 2], [1, -1, -1]]},
    {"no_repeat_ngram": 3, "end_id": 3, "shortlist": [[0], [1], [2]], "length_penalty": 2.0},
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


@pytest.mark.parametrize(("mode", "rules"), [("graph", 3), ("xla", 3), ("xla", 5)])
def test_traced_with_unknown_sizes(mode, rules):
    def traced(starts, first, like):
        return decode(starts, first, max_length=tf.size(like), beam_width=2, **RULES[rules])

    check(run(mode, traced, STARTS, FIRST, np.zeros(5)), 5, 2, **RULES[rules])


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
