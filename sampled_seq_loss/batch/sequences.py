"""Dense and ragged batches of sequences, in a common form."""

import tensorflow as tf

from sampled_seq_loss.base.indexing import after_zeros, take
from sampled_seq_loss.base.tensors import sizes_of
from sampled_seq_loss.base.types import DenseOrRagged


def is_ragged(tensor: object) -> bool:
    """Whether `tensor` is a `tf.RaggedTensor`."""
    return isinstance(tensor, tf.RaggedTensor)


def with_time_axis(values: DenseOrRagged, one_step: bool) -> DenseOrRagged:
    """`[B, T, 1]`, or the `[N]` of one-step sequences, as `[B, T]`. Other shapes are unchanged."""
    if values.shape.rank == 3 and values.shape[-1] == 1:
        return tf.squeeze(values, [2])
    return values[:, None] if values.shape.rank == 1 and one_step else values


def flatten(sequences: DenseOrRagged) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The steps of all sequences in one list, with each sequence's start and length."""
    if is_ragged(sequences):
        splits = tf.cast(sequences.row_splits, tf.int32)
        return sequences.values, splits[:-1], splits[1:] - splits[:-1]
    batch_size, num_steps, *rest = sizes_of(sequences)
    flat = tf.reshape(sequences, [batch_size * num_steps, *rest])
    return flat, tf.range(batch_size) * num_steps, tf.fill([batch_size], num_steps)


def to_grid(sequences: DenseOrRagged) -> tuple[tf.Tensor, tf.Tensor]:
    """A dense `[B, T]` tensor filled with 0, and its row lengths. `to_tensor` has no XLA kernel."""
    if not is_ragged(sequences):
        batch_size, num_steps, *_ = sizes_of(sequences)
        return sequences, tf.fill([batch_size], num_steps)
    flat, starts, lengths = flatten(sequences)
    steps = tf.range(tf.maximum(tf.reduce_max(lengths), 0))
    numbers = tf.where(steps < lengths[:, None], starts[:, None] + steps + 1, 0)
    return (take if flat.dtype.is_floating else tf.gather)(after_zeros(flat), numbers), lengths
