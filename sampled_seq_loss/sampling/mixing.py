"""Draws of two parts: classes that were chosen in some other way, and a sampler's."""

import tensorflow as tf

from sampled_seq_loss.base.checks import size_of
from sampled_seq_loss.base.indexing import first_columns

# The id of a place in a draw that holds no class.
EMPTY = -1


def join(
    chosen: tf.Tensor, drawn: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """`[G, K + S]` ids, and which `labels` are chosen in their `groups`.

    A chosen class stands once, and its other places are emptied. So if it is chosen with
    probability `r` and its count in the independent draw is `q`, its count is `r + (1 - r) * q`.
    """
    ids, width = tf.concat([chosen, drawn], 1), size_of(chosen, 1)
    firsts, label_firsts = first_columns(ids, labels, groups)
    is_copy = (firsts < width) & (firsts < tf.range(size_of(ids, 1)))
    return tf.where(is_copy, EMPTY, ids), label_firsts < width
