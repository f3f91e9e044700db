"""The output projection: `[V, H]` embeddings and a `[V]` bias, whole or in shards."""

import dataclasses
import itertools
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import FLOAT_TYPES, as_tensor
from sampled_seq_loss.base.indexing import allow_shared_reads, distinct, with_dense_gradient
from sampled_seq_loss.base.private_apis import in_xla, shards_of, unwrap_variable
from sampled_seq_loss.base.replicas import local_copy

MAX_VOCAB_SIZE = 2**31 - 1  # Ids are int32.


@dataclasses.dataclass(frozen=True)
class Table:
    """Each field lists consecutive blocks of rows. Without a bias, `bias` is empty."""

    embeddings: list[Any]
    bias: list[Any]

    @property
    def vocab_size(self) -> int:
        return _count_rows(self.embeddings)

    @property
    def hidden_size(self) -> int:
        return int(self.embeddings[0].shape[1])

    @property
    def dtype(self) -> tf.DType:
        return self.embeddings[0].dtype.base_dtype  # TensorFlow 1's variables have `_ref` types.

    def fetch(
        self, drawn: tf.Tensor, labels: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Rows `[U, H]` and biases `[U]` of the distinct ids, and where each id is among them.

        Reading each row once is what puts it once in the gradient.
        """
        unique, positions = distinct(tf.concat([tf.reshape(drawn, [-1]), labels], 0))
        drawn_at, label_at = tf.split(positions, [tf.size(drawn), tf.size(labels)])
        drawn_at = tf.ensure_shape(tf.reshape(drawn_at, tf.shape(drawn)), drawn.shape)
        return *self.read(unique, dtype), drawn_at, label_at

    def read(self, ids: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        """The rows and biases of `ids`."""
        rows = tf.cast(_lookup(self.embeddings, ids), dtype)
        for shard in self.embeddings:
            allow_shared_reads(local_copy(shard))
        return rows, tf.cast(_lookup(self.bias, ids) if self.bias else tf.zeros_like(ids), dtype)

    def as_dense(self) -> "Table":
        """The same table, with dense gradients."""

        def dense(shards: list[Any]) -> list[tf.Tensor]:
            return [with_dense_gradient(tf.convert_to_tensor(shard)) for shard in shards]

        return Table(dense(self.embeddings), dense(self.bias))

    def whole_bias(self, dtype: tf.DType) -> tf.Tensor:
        """The bias as one `[V]` tensor."""
        if not self.bias:
            return tf.zeros([self.vocab_size], dtype)
        return tf.cast(tf.concat(self.bias, 0), dtype)

    def check_hidden(self, hidden: Any) -> None:
        """Explains the usual reasons why `hidden` and the table do not fit."""
        width = hidden.shape.as_list()[-1]
        if width is None or width == self.hidden_size:
            return
        message = (
            "The last axis of `hidden` must be H, with `embeddings` laid out [V, H]. Received: "
            f"hidden {hidden.shape} and embeddings {(self.vocab_size, self.hidden_size)}."
        )
        if width == self.vocab_size:
            hints = [
                " If `hidden` holds logits, pass the projection's input instead.",
                " If `embeddings` is an [H, V] kernel, store its transpose.",
            ]
            message += "".join(hints if width > self.hidden_size else reversed(hints))
        raise ValueError(message)


def read_table(embeddings: Any, bias: Any, hidden: Any) -> Table:
    """Validates the projection, against `hidden` too, without reading its values."""
    table = Table(_shards("embeddings", embeddings, 2), [])
    table.check_hidden(hidden)
    if not 0 < table.vocab_size <= MAX_VOCAB_SIZE:
        raise ValueError(
            f"`embeddings` must have 1 to {MAX_VOCAB_SIZE} rows. Received: {table.vocab_size}."
        )
    if bias is None:
        return table
    bias = _shards("bias", bias, 1)
    if _count_rows(bias) != table.vocab_size:
        raise ValueError(
            f"`bias` must be [V], with `embeddings` laid out [V, H]. Received: bias "
            f"({_count_rows(bias)},) and embeddings {(table.vocab_size, table.hidden_size)}."
        )
    return Table(table.embeddings, bias)


def first_ids(shards: list[Any]) -> list[int]:
    """The id of each shard's first row."""
    return [0, *itertools.accumulate(int(shard.shape[0]) for shard in shards[:-1])]


def _count_rows(shards: list[Any]) -> int:
    return sum(int(shard.shape[0]) for shard in shards)


def _shards(name: str, value: Any, rank: int) -> list[Any]:
    value = unwrap_variable(value)
    if isinstance(value, list | tuple) and value and len(getattr(value[0], "shape", ())) == rank:
        parts = [unwrap_variable(part) for part in value]
    else:
        parts = shards_of(value)
    # Converting a variable would read all of it, and make its gradient dense.
    shards = [part if isinstance(part, tf.Variable) else as_tensor(name, part) for part in parts]
    for shard in shards:
        if shard.dtype.base_dtype not in FLOAT_TYPES or shard.dtype != shards[0].dtype:
            found = sorted({shard.dtype.name for shard in shards})
            raise TypeError(f"`{name}` must have one float type. Received: {', '.join(found)}.")
        fits = shard.shape.rank == rank and shard.shape[1:] == shards[0].shape[1:]
        if not fits or not shard.shape.is_fully_defined():
            raise ValueError(
                f"`{name}` must be {'[V, H]' if rank == 2 else '[V]'} with known sizes, or a list "
                f"of such blocks of rows. Received: {', '.join(str(s.shape) for s in shards)}."
            )
    return [shard for shard in shards if int(shard.shape[0])] or shards


def _lookup(shards: list[Any], ids: tf.Tensor) -> tf.Tensor:
    """Gathers from each shard on its own device, so that only the wanted rows travel."""
    shards = [local_copy(shard) for shard in shards]
    if len(shards) == 1:
        return tf.nn.embedding_lookup(shards[0], ids)
    found, places = [], []
    for shard, first in zip(shards, first_ids(shards), strict=True):
        inside = (ids >= first) & (ids < first + int(shard.shape[0]))
        if in_xla():
            # Sizes are static, so each shard answers for every id; foreign ids go to a spare row.
            found.append(tf.nn.embedding_lookup(shard, tf.where(inside, ids - first, 0)))
            places.append(tf.where(inside, tf.range(tf.size(ids)), tf.size(ids)))
        else:
            found.append(tf.nn.embedding_lookup(shard, ids[inside] - first))
            places.append(tf.range(tf.size(ids))[inside])
    shape = [tf.size(ids) + 1, *shards[0].shape.as_list()[1:]]
    return tf.scatter_nd(tf.concat(places, 0)[:, None], tf.concat(found, 0), shape)[:-1]
