"""Recall, NDCG and MRR against a NumPy sort."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.projection import blocks
from tests.models.next_item_models import (
    last_logits,
    make_histories,
    make_recommender,
    ranking_metrics,
    sorted_metrics,
    without_seen,
)
from tests.small_models import V, numpy_losses
from tests.support import mirrored

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = make_histories()
Invalid = tf.errors.InvalidArgumentError


@pytest.fixture(autouse=True)
def blocks_of_eight(monkeypatch):
    for name in ("_IN_CACHE", "_LARGE"):
        monkeypatch.setattr(blocks, name, blocks.BlockSize(logits=1, least=8, most=8, multiple=1))


def compiled(model, **options):
    eagerly = "jit_compile" not in options
    model.compile(
        ssl.RowAdam(0.05), **{"metrics": ranking_metrics()} | options, run_eagerly=eagerly
    )
    return model


def with_ties(model):
    """Classes come in sets of three with the same row and bias, which blocks of eight divide."""
    for variable in (model.head.embeddings, model.head.bias):
        variable.assign(variable.numpy()[np.arange(V) % 10])
    return model


def expected(model, x=X, y=Y):
    logits = last_logits(model, x)
    ranked = without_seen(logits, x[:, :0] if model.seen is None else x)
    return [numpy_losses(logits, y).mean(), *sorted_metrics(ranked.round(5), y)]


@pytest.mark.parametrize("options", [{}, {"jit_compile": False}, {"jit_compile": True}], ids=str)
def test_any_batching_and_either_padding_give_the_sorted_metrics(options):
    model = compiled(with_ties(make_recommender()), **options)
    rows = [(x[x > 0][None], y[None]) for x, y in zip(X, Y, strict=True)]
    found = model.evaluate(X, Y, batch_size=5, verbose=0, return_dict=True)
    names = "loss", "recall_at_5", "ndcg_at_5", "mrr"
    assert found == pytest.approx(dict(zip(names, expected(model), strict=True)), 1e-5)
    on_left = make_histories(left=True)
    assert model.evaluate(*on_left, batch_size=5, verbose=0) == pytest.approx(expected(model), 1e-5)
    if not options:
        assert model.evaluate((row for row in rows), verbose=0) == pytest.approx(
            expected(model), 1e-5
        )


@pytest.mark.parametrize(
    "options",
    [
        {"seen": False},
        {"tower": True},
        {"similarity": "cosine", "temperature": 0.1, "exclude": [0], "ignore_class": 0},
        {"soft_cap": 2.0, "ignore_class": -100},
    ],
    ids=str,
)
def test_the_heads_options_apply(options):
    model = compiled(make_recommender(**options))
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected(model), 1e-5)


def test_a_cap_that_rounds_logits_together_makes_no_ties():
    capped, plain = (compiled(make_recommender(soft_cap=cap)) for cap in (1e-3, None))
    assert capped.evaluate(X, Y, verbose=0)[1:] == pytest.approx(expected(plain)[1:], 1e-5)


def test_equal_logits_give_the_metrics_of_chance():
    model = compiled(make_recommender(seen=False, use_bias=False))
    model.head.embeddings.assign(np.zeros(model.head.embeddings.shape))
    ranks, items = np.arange(1, V), V - 1  # The padding is none.
    chance = [np.log(V), 5 / items, np.sum(1 / np.log2(1 + ranks[:5])) / items, np.mean(1 / ranks)]
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(chance, 1e-5)


def test_labels_at_every_step_with_weights_and_an_ignored_class():
    model, y = make_recommender(seen=False), np.random.default_rng(0).integers(1, 4, X.shape)
    weights = np.random.default_rng(1).uniform(size=X.shape)
    metrics = [ssl.RecallAtK(5, ignore_class=2)]
    compiled(model, metrics=metrics, weighted_metrics=ranking_metrics())
    found = model.evaluate(X, y, sample_weight=weights, batch_size=5, verbose=0, return_dict=True)
    logits, real, counted = np.array(model(X)), X > 0, (X > 0) & (y != 2)
    logits[..., 0] = -np.inf
    assert found["recall_at_5"] == pytest.approx(sorted_metrics(logits[counted], y[counted])[0])
    weighted = [found[name] for name in ("weighted_recall_at_5", "ndcg_at_5", "mrr")]
    assert weighted == pytest.approx(sorted_metrics(logits[real], y[real], weights[real]), 1e-5)


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}], ids=str)
def test_several_labels_of_a_step(options):
    model, x = compiled(make_recommender(ignore_class=-1), **options), X[:, :1]
    order = np.argsort(-without_seen(last_logits(model, x), x), 1)
    assert model.evaluate(x, order[:, None, [2, 0, 1]], verbose=0)[1:] == pytest.approx([1, 1, 1])

    y = order[:, None, [3, 1, 6]]  # Ranks 4, 2 and 7, or in every other row 4 twice and nothing.
    y[1::2, 0, 1], y[1::2, 0, 2] = y[1::2, 0, 0], -1
    gains = 1 / np.log2(np.arange(2, 7))
    ndcg = ((gains[3] + gains[1]) / gains[:3].sum() + gains[3]) / 2
    assert model.evaluate(x, y, verbose=0)[1:] == pytest.approx([3 / 4, ndcg, (1 / 2 + 1 / 4) / 2])


def test_the_padding_class_takes_no_rank():
    model = compiled(make_recommender(seen=False, mask_zero=False, ignore_class=0))
    model.head.bias.assign(np.where(np.arange(V) == 0, 99, 0))
    x, _ = make_histories(left=True)
    served = model.recommender(1)(x)["ids"][:, 0]
    assert model.evaluate(x, served, verbose=0)[1:] == [1, 1, 1]


def test_replicas_give_the_metrics_of_all_rows():
    with mirrored().scope():
        model = compiled(make_recommender(tower=True), jit_compile=False)
    found = model.evaluate(X[:11], Y[:11], batch_size=5, verbose=0)
    assert found == pytest.approx(expected(make_recommender(tower=True), X[:11], Y[:11]), 1e-5)


def test_next_items_and_labels_at_every_step_may_take_turns():
    model = compiled(make_recommender(seen=False, ignore_class=0), jit_compile=False)
    first = model.evaluate(X, X, verbose=0)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected(model), 1e-5)
    assert model.evaluate(X[:, :4], X[:, :4], verbose=0) != pytest.approx(first)
    assert model.evaluate(np.tile(X, [2, 1]), np.tile(X, [2, 1]), verbose=0) == pytest.approx(first)


def test_the_loss_and_all_metrics_share_one_pass_without_whole_logits():
    model = compiled(make_recommender(), jit_compile=False)
    graph = tf.function(model.test_step).get_concrete_function((X, Y)).graph
    assert sum(op.type.endswith("While") for op in graph.get_operations()) == 1
    assert not [
        op
        for op in graph.get_operations()
        for x in op.outputs
        if x.shape.rank == 2 and x.shape[1] == V
    ]


def test_early_stopping_knows_that_higher_is_better():
    model = compiled(make_recommender(), jit_compile=False)
    stop = keras.callbacks.EarlyStopping("val_ndcg_at_5", patience=2, restore_best_weights=True)
    history = model.fit(X, Y, validation_data=(X, Y), epochs=8, callbacks=[stop], verbose=0).history
    scores = history["val_ndcg_at_5"]
    assert max(scores) > scores[0] and stop.best == max(scores)
    assert expected(model)[2] == pytest.approx(max(scores), 1e-5)


def test_a_converted_model_takes_them():
    layers = keras.layers.Embedding(V, 4, mask_zero=True), keras.layers.Dense(V, "softmax")
    plain = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
    trainer = compiled(ssl.from_model(plain, 8, seen=keras.layers.Identity()))
    ranked = without_seen(last_logits(plain, X), X)
    assert trainer.evaluate(X, Y, verbose=0)[1:] == pytest.approx(sorted_metrics(ranked, Y), 1e-5)


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}], ids=str)
def test_padding_at_the_last_step_without_a_mask_is_refused(options):
    model = compiled(make_recommender(mask_zero=False, ignore_class=0), **options)
    left, _ = make_histories(left=True)
    assert model.evaluate(left, Y, verbose=0) == pytest.approx(expected(model, left), 1e-5)
    for method in (model.evaluate, model.fit):
        with pytest.raises(Invalid, match="an input that ends in padding"):
            method(X, Y, verbose=0)
    assert model.optimizer.iterations == 0


def test_seen_ids_that_hold_the_labels_of_every_step_are_refused():
    with pytest.raises(Invalid, match=r"Evaluate on .B. labels"):
        compiled(make_recommender(ignore_class=0)).evaluate(X, np.roll(X, -1, 1), verbose=0)


def test_next_items_that_are_still_in_their_histories_are_refused():
    with pytest.raises(Invalid, match="the item after its history"):
        compiled(make_recommender()).evaluate(X, X[:, 0], verbose=0)


def reading_the_end(mask_zero):
    """It has a second input, which is not 0 at the padding."""
    inputs = [keras.Input([None], dtype="int32") for _ in range(2)]
    embed = keras.layers.Embedding(V, 4, mask_zero=mask_zero)
    body = keras.Model(inputs, embed(inputs[0][:, -2:] * inputs[1][:, -2:]))
    return ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8, tie_to=embed))


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}], ids=str)
@pytest.mark.parametrize(("masks", "message"), [(True, "cut it off"), (False, "in padding")])
def test_a_history_that_the_body_cuts_off_is_refused(masks, message, options):
    model, ones = compiled(reading_the_end(masks), **options), np.ones_like(X)
    model.evaluate([make_histories(left=True)[0], ones], Y, verbose=0)
    with pytest.raises(Invalid, match=message):
        model.evaluate([X, ones], Y, verbose=0)


def test_rows_that_only_fill_a_batch_are_left_out():
    model, is_real = compiled(make_recommender(ignore_class=0)), np.arange(len(X)) < 9
    for y, weights in [(Y * is_real, None), (Y, is_real * 1.0)]:
        found = model.evaluate(X * is_real[:, None], y, sample_weight=weights, verbose=0)
        assert found == pytest.approx(expected(model, X[:9], Y[:9]), 1e-5)


def test_a_column_of_next_items_is_refused_whatever_was_traced_before():
    model = compiled(make_recommender(), jit_compile=False)
    model.evaluate(X, Y, verbose=0)
    with pytest.raises(Invalid, match="scored at the first state"):
        model.evaluate(X, Y[:, None], verbose=0)


def test_bad_values_give_no_number():
    model = compiled(make_recommender(), jit_compile=True)
    with pytest.raises(Invalid, match="`y` must be whole numbers"):
        model.evaluate(X, np.where(Y[3] == Y, V, Y), verbose=0)
    model.head.bias.assign(np.where(np.arange(V) == 17, np.nan, 0))
    with pytest.raises(Invalid, match="met NaN"):
        model.evaluate(X, Y, verbose=0)
    model = ssl.SequenceModel(model.body, model.head, seen=keras.layers.Lambda(lambda x: x + V))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`seen` must hold ids in \[0, V\)"):
        compiled(model).evaluate(X, Y, verbose=0)


def test_they_take_scores_in_any_keras_model():
    rng = np.random.default_rng(0)
    scores, labels = (
        rng.integers(6, size=(4, 3, 9)).astype(np.float32),
        rng.integers(9, size=(4, 3)),
    )
    weights, metrics = rng.uniform(size=(4, 3)), [*ranking_metrics(), ssl.MeanReciprocalRank(1)]
    for metric in metrics:
        for rows in (slice(1), slice(1, None)):
            metric.update_state(labels[rows], scores[rows], weights[rows])
    flat = scores.reshape(12, 9), labels.ravel(), weights.ravel()
    wanted = [*sorted_metrics(*flat), sorted_metrics(*flat, k=1)[0]]
    assert [float(x.result()) for x in metrics] == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize("kind", [ssl.RecallAtK, ssl.NDCG, ssl.MeanReciprocalRank])
@pytest.mark.parametrize("k", [0, 2.5, 10**12])
def test_a_bad_k_is_refused(kind, k):
    with pytest.raises(ValueError, match=f"`k` must be an int from 1 to 1000000. Received: {k}"):
        kind(k)
