"""Small next-item models and histories, and their metrics by a NumPy sort."""

import keras
import numpy as np

import sampled_seq_loss as ssl
from tests.small_models import H, V

NORMAL = {"embeddings_initializer": keras.initializers.RandomNormal(0, 1, seed=0)}


def make_histories(count=12, seed=0, left=False):
    """`[B, 5]` histories padded with 0, and next items, of which the first is a repeat."""
    rng = np.random.default_rng(seed)
    items = np.stack([rng.permutation(V - 1)[:6] + 1 for _ in range(count)]).astype(np.int32)
    lengths = np.append(5, rng.integers(1, 6, count - 1))
    items[0, 5] = items[0, 2]
    x = items[:, :5] * (np.arange(5) < lengths[:, None])
    if left:
        x = np.stack([np.roll(row, 5 - length) for row, length in zip(x, lengths, strict=True)])
    return x, items[:, 5]


def make_tower(size=V):
    layers = keras.layers.Embedding(size, H, mask_zero=True, **NORMAL), keras.layers.Dense(H)
    return keras.Sequential([keras.Input([], dtype="int32"), *layers])


def make_recommender(tower=False, seen=True, mask_zero=True, size=V, **options):
    """With a tower, the body shares its embedding."""
    keras.utils.set_random_seed(0)
    if tower:
        options["tower"] = make_tower(size)
        embed = options["tower"].layers[0]
    else:
        embed = options["tie_to"] = keras.layers.Embedding(size, H, mask_zero=mask_zero, **NORMAL)
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed, keras.layers.Dense(H)])
    head = ssl.SampledSoftmax(size, **{"num_sampled": 8, "bias_initializer": "normal"} | options)
    return ssl.SequenceModel(body, head, seen=keras.layers.Identity() if seen else None)


def ranking_metrics():
    return [ssl.RecallAtK(5), ssl.NDCG(5), ssl.MeanReciprocalRank()]


def last_logits(model, x):
    last = x.shape[1] - 1 - np.argmax(x[:, ::-1] != 0, 1)
    return np.asarray(model(x), np.float64)[np.arange(len(x)), last]


def without_seen(logits, x):
    logits = logits.copy()
    np.put_along_axis(logits, np.pad(x, [[0, 0], [0, 1]]), -np.inf, 1)
    return logits


def sorted_metrics(logits, labels, weights=None, k=5):
    """Those of `ranking_metrics`. A label's gain is the mean over the places of its equals."""
    gains = []
    for row, label in zip(logits, labels, strict=True):
        ranks = 1 + np.flatnonzero(np.sort(row)[::-1] == row[label])
        each = [ranks <= k, (ranks <= k) / np.log2(1 + ranks), 1 / ranks]
        gains.append(np.mean(each, 1) * np.isfinite(row[label]))
    return np.average(gains, 0, weights)
