"""Gradients in the form that Keras's optimisers need for the update of one large, dense batch."""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from sampled_seq_loss.base.devices import on_device
from sampled_seq_loss.base.replicas import count_replicas, replica_id, sum_over_replicas
from sampled_seq_loss.base.runtime import Runtime, current_runtime
from sampled_seq_loss.base.types import Gradient, Structure


def merge_rows(gradients: Structure, *, across_replicas: bool = True) -> Structure:
    """Sums the repeated rows of every `tf.IndexedSlices` in `gradients`.

    Keras's Adam, Adagrad and clipping square each copy of a row on its own, and so make a
    different update than the dense gradient would. The losses here emit each row once, but an
    input embedding, or a table tied to one, has repeats. So do replicas, between them.

    Args:
        gradients: A gradient, or any nested structure of them.
        across_replicas: Inside `strategy.run` and outside XLA, also hands each row to one
            replica. The sum over the replicas, which the optimiser takes, is unchanged and has
            each row once. All replicas must make the call, and not in a loop, a branch or a
            nested `tf.function`.

    Returns:
        The same structure. Dense gradients and `None` are unchanged. Under XLA sizes are static,
        so the freed entries stay behind as rows of zeros.

    Examples:
        >>> slices = tf.IndexedSlices(tf.constant([[1.0], [2.0], [4.0]]), tf.constant([7, 3, 7]))
        >>> merged = merge_rows(slices)
        >>> merged.indices.numpy().tolist(), merged.values.numpy().tolist()
        ([7, 3], [[5.0], [2.0]])
    """
    runtime = current_runtime()
    sparse = [_merge(x, runtime) for x in tf.nest.flatten(gradients) if is_sparse(x)]
    if across_replicas and count_replicas() > 1 and not runtime.compiled:
        sparse = [_merge(_own_rows(gradient), runtime) for gradient in sum_over_replicas(sparse)]
    merged = iter(sparse)
    return tf.nest.map_structure(lambda x: next(merged) if is_sparse(x) else x, gradients)


def whole_gradients(gradients: list[Gradient]) -> list[Gradient]:
    """The sum of all replicas' gradients, with each row once."""
    own = merge_rows(gradients, across_replicas=False)
    if count_replicas() == 1:
        return own
    return merge_rows(sum_over_replicas(own), across_replicas=False)


def merge_on_first_replica(gradients: list[Gradient]) -> list[Gradient]:
    """The whole batch's gradients on the first replica, and zeros on the others.

    Keras clips, and looks for an overflow, before it sums over the replicas.
    """
    whole = whole_gradients(gradients)
    if count_replicas() == 1:
        return whole
    # The difference is NaN after an overflow, so that every worker skips the step.
    return map_values(lambda x: tf.where(tf.equal(replica_id(), 0), x, x - x), whole)


def is_sparse(gradient: object) -> bool:
    """Whether `gradient` lists rows."""
    return isinstance(gradient, tf.IndexedSlices)


def values_of(gradient: Gradient) -> tf.Tensor:
    """The numbers in a dense or sparse gradient."""
    return gradient.values if is_sparse(gradient) else gradient


def map_values(
    function: Callable[[tf.Tensor], tf.Tensor], gradients: list[Gradient]
) -> list[Gradient]:
    """Applies `function` to the numbers in each gradient. Sparse ones stay so, and so does None."""

    def apply(gradient: Gradient) -> Gradient:
        values = tf.convert_to_tensor(values_of(gradient))
        with _beside(values):
            values = function(values)
        if not is_sparse(gradient):
            return values
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

    return [None if gradient is None else apply(gradient) for gradient in gradients]


def _beside(values: tf.Tensor) -> contextlib.AbstractContextManager[object]:
    """A shard's gradient stays on the shard's device. A replica works on its own."""
    return on_device(values.device if count_replicas() == 1 else "")


def _merge(gradient: tf.IndexedSlices, runtime: Runtime) -> tf.IndexedSlices:
    with _beside(tf.convert_to_tensor(gradient.values)):
        rows, positions = runtime.distinct(gradient.indices)
        values = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def _own_rows(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    owners = tf.cast(gradient.indices % count_replicas(), tf.int32)
    own = tf.equal(owners, replica_id())
    return tf.IndexedSlices(gradient.values[own], gradient.indices[own], gradient.dense_shape)
