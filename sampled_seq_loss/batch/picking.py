"""A few of a batch's real tokens, at random and spread over all of it."""

from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import size_of


class Picks(NamedTuple):
    """K tokens, one from each of K equal runs. With fewer tokens, the last runs are empty."""

    places: tf.Tensor  # [..., K], ascending; N for an empty run
    run_lengths: tf.Tensor  # [K], how many tokens each pick stands for


def pick_evenly(real: tf.Tensor, offsets: tf.Tensor, runtime: Runtime) -> Picks:
    """Picks among the `[N]` flags, by `[..., K]` random numbers. Padding changes no pick.

    Each run has its own number, since one for all would fall into step with the time axis.
    """
    ones, count = tf.cast(real, tf.int32), size_of(offsets, -1)
    total = tf.cast(tf.reduce_sum(ones), tf.float64)
    spacing = tf.maximum(total / count, 1)
    borders = tf.minimum(tf.round(tf.range(count + 1, dtype=tf.float64) * spacing), total)
    lengths = borders[1:] - borders[:-1]
    numbers = tf.cast(borders[:-1] + offsets * lengths, tf.int32)
    # One more entry, so that a batch without tokens has something to search.
    found = runtime.count_below(tf.cumsum(tf.pad(ones, [[0, 1]])), numbers + 1)
    return Picks(tf.minimum(found, tf.size(ones)), tf.cast(lengths, tf.int32))
