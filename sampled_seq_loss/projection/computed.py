"""A table whose rows are computed from their ids."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import FLOAT_TYPES, size_of
from sampled_seq_loss.base.types import DenseOrRagged, TableLike
from sampled_seq_loss.projection.table import (
    Bias,
    Shard,
    StoredTable,
    Table,
    check_vocab_size,
    read_bias,
)

# A pass over all classes hands the function this many at a time, to bound what it holds meanwhile.
_IDS_PER_CALL = 2**16


@dataclasses.dataclass(frozen=True)
class ComputedTable:
    """Stands for `embeddings` where a model computes each class's vector, as an item tower does.

    A sampled loss calls `function` on the distinct labels and candidates, so its cost does not
    follow V. The default sampler first calls it without a gradient, on the labels and 2S to 4S
    further ids. The exact loss, ranking and decoding call it on all ids. To do that once for many
    batches, pass the result of `rows()` as `embeddings`.

    Args:
        function: From `[n]` int32 ids to `[n, H]` floats. A row must not depend on the other ids.
        vocab_size: V, the number of classes.

    Examples:
        >>> from sampled_seq_loss import top_k
        >>> features, weights = tf.constant([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), [[1.0], [2.0]]
        >>> table = ComputedTable(lambda ids: tf.gather(features, ids) @ weights, vocab_size=3)
        >>> top_k([[1.0]], table, k=2).indices.numpy().tolist()
        [[2, 1]]
    """

    function: Callable[[tf.Tensor], tf.Tensor]
    vocab_size: int

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                "`function` must be callable, from [n] ids to [n, H] vectors. Received: a "
                f"{type(self.function).__name__}."
            )
        check_vocab_size(self.vocab_size)

    def rows(self) -> tf.Tensor:
        """The whole `[V, H]` table."""
        size = int(self.vocab_size)
        calls = -(-size // _IDS_PER_CALL)
        if calls == 1:
            return self._rows_of(tf.range(size))
        # Keras layers make their variables in the first call, which must be outside the loop.
        first, width = self._rows_of(tf.range(1)), -(-size // calls)
        parts = tf.map_fn(
            lambda call: self._rows_of(tf.minimum(call * width + tf.range(width), size - 1)),
            tf.range(calls),
            fn_output_signature=tf.TensorSpec([width, first.shape[1]], first.dtype),
            parallel_iterations=1,
        )
        return tf.reshape(parts, [calls * width, first.shape[1]])[:size]

    def _rows_of(self, ids: tf.Tensor) -> tf.Tensor:
        rule = "A tower, or the `function` of a ComputedTable, must give [n, H] floats for [n] ids"
        rows = as_tensor("The result of `function`", self.function(ids))
        if rows.dtype not in FLOAT_TYPES or rows.shape.rank != 2 or rows.shape[1] is None:
            raise ValueError(f"{rule}, with H known. Received: {rows.dtype.name} {rows.shape}.")
        count, message = size_of(ids, 0), rule + ". Received: {actual} rows for {ids} ids."
        bad = require_size(size_of(rows, 0), [count], message, ids=count)
        with tf.control_dependencies([bad]):
            return tf.reshape(rows, [count, rows.shape[1]])


Embeddings: TypeAlias = TableLike | ComputedTable


def constant_rows(table: ComputedTable) -> tf.Tensor:
    """`table.rows()` without a gradient, in half the memory. For eager execution only."""
    size, whole = int(table.vocab_size), None
    for start in range(0, size, _IDS_PER_CALL):
        ids = tf.range(start, min(start + _IDS_PER_CALL, size))
        rows = tf.stop_gradient(table._rows_of(ids))
        if whole is None:
            whole = tf.raw_ops.Empty(shape=[size, rows.shape[1]], dtype=rows.dtype)
        whole = tf.raw_ops.InplaceUpdate(x=whole, i=ids, v=rows)
    return whole


@dataclasses.dataclass(frozen=True)
class _Computed:
    """A `ComputedTable` as a `Table`. Its width and type follow the states, which saves a call."""

    given: ComputedTable
    bias: Bias
    hidden_size: int
    dtype: tf.DType
    is_stored, devices = False, ("",)

    @property
    def vocab_size(self) -> int:
        return self.bias.size

    @property
    def shards(self) -> list[Shard]:
        return [self._fitting(self.given.rows())]

    def read(self, ids: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        rows = self._fitting(self.given._rows_of(ids))
        return tf.cast(rows, dtype), self.bias.read(ids, dtype)

    def glance(self, ids: tf.Tensor | None, dtype: tf.DType) -> tuple[list[tf.Tensor], tf.Tensor]:
        with keras.StatelessScope():  # Or a tower's moving averages would count these rows.
            rows, bias = self.read(tf.range(self.vocab_size) if ids is None else ids, dtype)
        return [tf.stop_gradient(rows)], tf.stop_gradient(bias)

    def with_dense_gradients(self) -> Table:
        return self.in_tensors().with_dense_gradients()

    def in_tensors(self) -> Table:
        return StoredTable(self.shards, [""], self.bias).in_tensors()

    def _fitting(self, rows: tf.Tensor) -> tf.Tensor:
        if rows.shape[1] != self.hidden_size:
            raise ValueError(
                f"The rows of a ComputedTable must have the states' width, H={self.hidden_size}. "
                f"Received: shape {rows.shape}."
            )
        return rows


def read_computed_table(
    table: ComputedTable,
    bias: TableLike | None,
    hidden: DenseOrRagged,
    runtime: Runtime,
    names: ArgumentNames,
) -> Table:
    """Validates the table's arguments, without calling its function."""
    if (width := hidden.shape.as_list()[-1]) is None:
        raise ValueError(
            f"With a ComputedTable, the last axis of {names.hidden} must be known. Received: "
            f"shape {hidden.shape}. Set it with tf.ensure_shape."
        )
    shape = int(table.vocab_size), width
    return _Computed(table, read_bias(bias, shape, runtime), width, hidden.dtype)
