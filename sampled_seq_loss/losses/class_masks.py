"""Which entries of the logits are allowed, from a mask or from lists of indices."""

from typing import TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.types import RaggedLike, TensorLike
from sampled_seq_loss.batch.id_sets import read_id_sets
from sampled_seq_loss.batch.sequences import is_ragged

MaskLike: TypeAlias = TensorLike | tf.SparseTensor


def read_allowed(
    logits: tf.Tensor,
    mask: MaskLike | None,
    indices: RaggedLike | None,
    axis: int,
    runtime: Runtime,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Flags of the logits' rank that broadcast to them, and a scalar flag for bad input."""
    if (mask is None) == (indices is None):
        found = "neither" if mask is None else "both"
        raise ValueError(f"Pass either `mask` or `indices`. Received: {found}.")
    if mask is None:
        name, (allowed, bad) = "indices", _from_indices(indices, logits, axis, runtime)
    else:
        name, (allowed, bad) = "mask", _from_mask(mask, logits, axis)
    for i in range(logits.shape.rank):
        size = size_of(logits, i)
        message = (
            f"`{name}` must fit `logits`, whose axis {i} has size {{size}}. Received: {{actual}}."
        )
        bad |= require_size(size_of(allowed, i), [size, 1], message, size=size)
    with tf.control_dependencies([bad]):
        return tf.identity(allowed), bad


def last_to(axis: int, rank: int) -> list[int]:
    """The permutation that moves the last axis to `axis`."""
    return [*range(axis), rank - 1, *range(axis, rank - 1)]


def _from_mask(given: MaskLike, logits: tf.Tensor, axis: int) -> tuple[tf.Tensor, tf.Tensor]:
    dense = _to_dense(given) if isinstance(given, tf.SparseTensor) else given
    mask, rank, bad = as_tensor("mask", dense), logits.shape.rank, tf.constant(False)
    if mask.shape.rank not in (rank, axis + 1, 1):
        raise ValueError(
            "`mask` must have the rank of `logits`, or just their axes up to `axis`, or rank 1 to "
            f"lie along `axis`. Received: mask {mask.shape} and logits {logits.shape} with "
            f"axis={axis}, which is ambiguous. Add the missing axes with size 1: "
            "mask[:, None, :] for one of [B, keys], mask[None] for a causal one. For the "
            "cross-entropy, padding of steps goes in `weights`."
        )
    if not mask.dtype.is_bool:
        bad = tf.reduce_any(
            fail_if(
                tf.not_equal(mask, 0) & tf.not_equal(mask, 1),
                "`mask` must be 1 or True where allowed, and 0 or False elsewhere. Received: "
                "{value} at index {row} of its first axis. For a mask to add, pass mask == 0; for "
                "ids, use `indices`.",
                value=mask,
            )
        )
    before = axis if mask.shape.rank == 1 else 0
    after = rank - before - mask.shape.rank
    return tf.cast(mask, tf.bool)[(*[None] * before, ..., *[None] * after)], bad


def _to_dense(mask: tf.SparseTensor) -> tf.Tensor:
    values = tf.scatter_nd(mask.indices, tf.cast(mask.values, tf.float32), mask.dense_shape)
    return tf.ensure_shape(values, mask.shape)


def _from_indices(
    given: RaggedLike, logits: tf.Tensor, axis: int, runtime: Runtime
) -> tuple[tf.Tensor, tf.Tensor]:
    indices, rank = as_tensor("indices", given, ragged=True), logits.shape.rank
    if not 1 <= indices.shape.rank <= rank:
        raise ValueError(
            "`indices` must be [K], after none, some or all of the other axes of `logits`. "
            f"Received: indices {indices.shape} and logits {logits.shape}."
        )
    if is_ragged(indices) and indices.shape.rank > 2:
        indices = indices.to_tensor(EMPTY)
    if is_ragged(indices):
        leading = [tf.size(indices.row_splits) - 1]
    else:
        leading = [size_of(indices, i) for i in range(indices.shape.rank - 1)]
    count, size = tf.reduce_prod([1, *leading]), size_of(logits, axis)
    lists = indices if is_ragged(indices) else tf.reshape(indices, [count, size_of(indices, -1)])
    sets = read_id_sets("indices", lists, count, size, runtime)
    places = tf.stack([sets.sets, sets.ids + 1], 1)
    marks = tf.scatter_nd(places, tf.ones_like(sets.ids), [count, size + 1])[:, 1:]
    allowed = tf.reshape(marks > 0, [*leading, *[1] * (rank - 1 - len(leading)), size])
    return tf.transpose(allowed, last_to(axis, rank)), tf.reduce_any(sets.bad)
