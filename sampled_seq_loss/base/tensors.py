"""Small facts about tensors: their sizes, their types, and the values that mean "nothing"."""

import math

import tensorflow as tf

from sampled_seq_loss.base.types import DenseOrRagged, Flag, Size

FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
# The id of a place that holds no class.
EMPTY = -1


def size_of(tensor: DenseOrRagged, axis: int) -> Size:
    """The size of an axis: an int if it is known while tracing, else a tensor."""
    size = tensor.shape.as_list()[axis]
    return tf.shape(tensor)[axis] if size is None else size


def sizes_of(tensor: tf.Tensor) -> list[Size]:
    """`size_of` each axis."""
    known = tensor.shape.as_list()
    if None not in known:
        return known
    found = tf.unstack(tf.shape(tensor), len(known))
    return [found[axis] if size is None else size for axis, size in enumerate(known)]


def type_of_sums(*dtypes: tf.DType | None) -> tf.DType:
    """float64 if an input has that type, and otherwise float32."""
    return tf.float64 if tf.float64 in dtypes else tf.float32


def widen(values: tf.Tensor) -> tf.Tensor:
    """`values` in a type that compares exactly with any id."""
    return tf.cast(values, tf.float64 if values.dtype.is_floating else tf.int64)


def drop(logits: tf.Tensor, mask: Flag, fill: float = -math.inf) -> tf.Tensor:
    """Takes all probability from the masked logits."""
    return tf.where(mask, tf.constant(fill, logits.dtype), logits)
