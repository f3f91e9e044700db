"""Recall, NDCG and MRR over the whole catalogue, and a baseline to hold them against."""

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss as seq
from common.batches import Ids
from common.vocabulary import PAD
from recommending.splitting import Cases


def ranker(body: keras.Model, head: seq.SampledSoftmax, repeats: bool) -> seq.SequenceModel:
    """Only with `repeats` does it rank the items of a history too."""
    return seq.SequenceModel(body, head, seen=None if repeats else keras.layers.Identity())


def metrics(k: int) -> list[keras.Metric]:
    return [seq.RecallAtK(k), seq.NDCG(k), seq.MeanReciprocalRank()]


def batches_of(histories: list[Ids], beside: Ids | list[int]) -> tf.data.Dataset:
    """Padded histories, each with its number in `beside`. They come in the order of lengths."""
    rows = tf.RaggedTensor.from_row_lengths(np.concatenate(histories), [*map(len, histories)])
    dataset = tf.data.Dataset.from_tensor_slices((rows, np.array(beside, np.int32)))
    return seq.batch_by_tokens(dataset, max(2**13, *map(len, histories)))


def score(model: seq.SequenceModel, cases: Cases) -> list[float]:
    """The compiled model's metrics. The cases that it cannot know are misses."""
    _, *found = model.evaluate(batches_of(cases.histories, cases.labels), verbose=0)
    return [value * len(cases.labels) / cases.total for value in found]


def popularity_model(counts: Ids) -> seq.SequenceModel:
    """Gives each item its count as its logit, whatever the history."""
    nothing = keras.layers.Embedding(len(counts), 1, "zeros", mask_zero=True)
    body = keras.Sequential([keras.Input([None], dtype="int32"), nothing])
    model = seq.SequenceModel(body, seq.SampledSoftmax(len(counts), tie_to=nothing, exclude=[PAD]))
    model.head.bias.assign(counts)
    return model
