"""Repeated ids in a draw, and draws of two parts: chosen classes, and a sampler's."""

import tensorflow as tf

from sampled_seq_loss.base.indexing import pair_keys
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import EMPTY, size_of


def join(
    chosen: tf.Tensor, drawn: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor, runtime: Runtime
) -> tuple[tf.Tensor, tf.Tensor]:
    """`[G, K + S]` ids, and which `labels` are chosen in their `groups`.

    A chosen class stands once, and its other places are emptied. So if it is chosen with
    probability `r` and its count in the independent draw is `q`, its count is `r + (1 - r) * q`.
    """
    ids, width = tf.concat([chosen, drawn], 1), size_of(chosen, 1)
    firsts, label_firsts = first_columns(ids, labels, groups, runtime)
    is_copy = (firsts < width) & (firsts < tf.range(size_of(ids, 1)))
    return tf.where(is_copy, EMPTY, ids), label_firsts < width


def first_columns(
    ids: tf.Tensor, wanted: tf.Tensor, rows: tf.Tensor, runtime: Runtime
) -> tuple[tf.Tensor, tf.Tensor]:
    """Where each of the `[G, S]` int32 `ids` first stands in its row.

    Also where each of `wanted` first stands in the row that `rows` names, or S if nowhere.
    """
    width, size = size_of(ids, 1), tf.size(ids)
    places, divisor = tf.range(size), tf.maximum(width, 1)
    owners = tf.concat([places // divisor, rows], 0)
    keys = pair_keys(owners, tf.concat([tf.reshape(ids, [-1]), wanted], 0))
    kinds = runtime.distinct(keys)[1]
    # The minimum of nothing is the largest int32.
    firsts = tf.math.unsorted_segment_min(places % divisor, kinds[:size], tf.size(keys))
    own, others = tf.split(tf.minimum(tf.gather(firsts, kinds), width), [size, tf.size(wanted)])
    return tf.ensure_shape(tf.reshape(own, tf.shape(ids)), ids.shape), others
