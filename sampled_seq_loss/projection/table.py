"""The classes' rows: `[V, H]` embeddings and a `[V]` bias."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, require_positive_int
from sampled_seq_loss.base.devices import on_device
from sampled_seq_loss.base.indexing import row_numbers, with_dense_gradient
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.private_apis import shards_of, unwrap_variable
from sampled_seq_loss.base.replicas import local_copy
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import FLOAT_TYPES
from sampled_seq_loss.base.types import TableLike

MAX_VOCAB_SIZE = 2**31 - 1  # Ids are int32.

Shard: TypeAlias = tf.Tensor | tf.Variable


class Table(Protocol):
    """All that the library asks of a table. It is stored, or else `computed`."""

    @property
    def vocab_size(self) -> int:
        """V."""

    @property
    def hidden_size(self) -> int:
        """H."""

    @property
    def dtype(self) -> tf.DType:
        """The type of the rows."""

    @property
    def is_stored(self) -> bool:
        """Whether a row costs no more than reading it."""

    @property
    def bias(self) -> "Bias":
        """The classes' biases."""

    @property
    def shards(self) -> Sequence[Shard]:
        """All rows, in consecutive blocks of known sizes, for a pass over every class."""

    @property
    def devices(self) -> Sequence[str]:
        """Where such a pass scores each shard. An empty name leaves that to the caller."""

    def read(self, ids: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        """The rows and biases of a vector of ids, at a cost that does not depend on V."""

    def glance(self, ids: tf.Tensor | None, dtype: tf.DType) -> tuple[list[tf.Tensor], tf.Tensor]:
        """`read` with the rows in blocks, and with no gradient or other effect. None reads all."""

    def with_dense_gradients(self) -> "Table":
        """The same table, whose `read` gives dense gradients."""

    def in_tensors(self) -> "Table":
        """The same table, read once, for a caller that needs both `shards` and `read`."""


@dataclasses.dataclass(frozen=True)
class Bias:
    """A number for each of V classes, whole or in shards."""

    shards: list[Shard]  # Empty for zeros.
    devices: list[str]
    size: int
    runtime: Runtime

    def read(self, ids: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        found = _look_up(self.shards, ids, self.runtime) if self.shards else tf.zeros_like(ids)
        return tf.cast(found, dtype)

    def whole(self, dtype: tf.DType) -> tf.Tensor:
        if not self.shards:
            return tf.zeros([self.size], dtype)
        return tf.cast(tf.concat(self.shards, 0), dtype)


@dataclasses.dataclass(frozen=True)
class StoredTable:
    """A `Table` held in tensors or variables, whole or in shards."""

    shards: list[Shard]
    devices: list[str]
    bias: Bias
    is_stored = True

    @property
    def vocab_size(self) -> int:
        return self.bias.size

    @property
    def hidden_size(self) -> int:
        return int(self.shards[0].shape[1])

    @property
    def dtype(self) -> tf.DType:
        return self.shards[0].dtype.base_dtype  # TensorFlow 1's variables have `_ref` types.

    def read(self, ids: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        runtime = self.bias.runtime
        rows = tf.cast(_look_up(self.shards, ids, runtime), dtype)
        for shard in self.shards:
            runtime.allow_shared_reads(local_copy(shard))
        return rows, self.bias.read(ids, dtype)

    def glance(self, ids: tf.Tensor | None, dtype: tf.DType) -> tuple[list[tf.Tensor], tf.Tensor]:
        if ids is not None:
            rows, bias = self.read(ids, dtype)
            return [tf.stop_gradient(rows)], tf.stop_gradient(bias)
        shards = [local_copy(shard) for shard in self.shards]
        for shard in shards:
            self.bias.runtime.allow_shared_reads(shard)
        return [*map(tf.stop_gradient, shards)], tf.stop_gradient(self.bias.whole(dtype))

    def with_dense_gradients(self) -> "StoredTable":
        return self.in_tensors()._map(with_dense_gradient)

    def in_tensors(self) -> "StoredTable":
        return self._map(tf.convert_to_tensor)

    def _map(self, function: Callable[[Shard], tf.Tensor]) -> "StoredTable":
        def mapped(shard: Shard, device: str) -> tf.Tensor:
            with on_device(device):
                return function(shard)

        rows, bias = ([*map(mapped, x.shards, x.devices)] for x in (self, self.bias))
        return StoredTable(rows, self.devices, dataclasses.replace(self.bias, shards=bias))


def pieces(owner: Table | Bias, first: int, size: int) -> list[tf.Tensor]:
    """The rows of `size` ids from `first` on, each cut out where it lives. No bias has none."""
    found = []
    for shard, device, start in zip(
        owner.shards, owner.devices, first_ids(owner.shards), strict=False
    ):
        count = int(shard.shape[0])
        low, high = max(first - start, 0), min(first + size - start, count)
        if low < high:
            with on_device(device):
                whole = tf.convert_to_tensor(shard)
                found.append(whole if high - low == count else whole[low:high])
    return found


def rows_at(shard: Shard, places: tf.Tensor) -> tf.Tensor:
    """Some rows of one shard, with a sparse gradient."""
    return tf.nn.embedding_lookup(shard, row_numbers(places, shard))


def _look_up(shards: list[Shard], ids: tf.Tensor, runtime: Runtime) -> tf.Tensor:
    """Gathers from each shard on its own device, so that only the wanted rows travel."""
    shards = [local_copy(shard) for shard in shards]
    if len(shards) == 1:
        return rows_at(shards[0], ids)
    found, places = [], []
    for shard, first in zip(shards, first_ids(shards), strict=True):
        inside = (ids >= first) & (ids < first + int(shard.shape[0]))
        if runtime.compiled:
            # Sizes are static, so a shard answers for every id. Foreign ones get a spare row.
            found.append(rows_at(shard, tf.where(inside, ids - first, 0)))
            places.append(tf.where(inside, tf.range(tf.size(ids)), tf.size(ids)))
        else:
            found.append(rows_at(shard, ids[inside] - first))
            places.append(tf.range(tf.size(ids))[inside])
    shape = [tf.size(ids) + 1, *shards[0].shape.as_list()[1:]]
    return tf.scatter_nd(tf.concat(places, 0)[:, None], tf.concat(found, 0), shape)[:-1]


def read_stored_table(
    embeddings: TableLike,
    bias: TableLike | None,
    hidden_shape: tf.TensorShape,
    runtime: Runtime,
    names: ArgumentNames,
) -> Table:
    """Validates the table, against the hidden states too, without reading its values."""
    shards, devices = _read_shards("embeddings", embeddings, 2, runtime)
    shape = _count_rows(shards), int(shards[0].shape[1])
    _check_width(shape, hidden_shape, names)
    if not 0 < shape[0] <= MAX_VOCAB_SIZE:
        raise ValueError(
            f"`embeddings` must have 1 to {MAX_VOCAB_SIZE} rows. Received: {shape[0]}."
        )
    return StoredTable(shards, devices, read_bias(bias, shape, runtime))


def read_bias(bias: TableLike | None, table_shape: tuple[int, int], runtime: Runtime) -> Bias:
    """Validates the bias of a `[V, H]` table."""
    shards, devices = ([], []) if bias is None else _read_shards("bias", bias, 1, runtime)
    if shards and (size := _count_rows(shards)) != table_shape[0]:
        raise ValueError(
            f"`bias` must be [V], with `embeddings` laid out [V, H]. Received: bias ({size},) and "
            f"embeddings {table_shape}."
        )
    return Bias(shards, devices, table_shape[0], runtime)


def check_vocab_size(vocab_size: int) -> None:
    """Requires a number of classes whose ids fit their type, before anything is allocated."""
    require_positive_int("vocab_size", vocab_size)
    if vocab_size > MAX_VOCAB_SIZE:
        raise ValueError(f"`vocab_size` must be at most {MAX_VOCAB_SIZE}. Received: {vocab_size}.")


def first_ids(shards: Sequence[Shard]) -> list[int]:
    """The id of each shard's first row."""
    return [0, *itertools.accumulate(int(shard.shape[0]) for shard in shards[:-1])]


def _count_rows(shards: list[Shard]) -> int:
    return sum(int(shard.shape[0]) for shard in shards)


def _check_width(
    shape: tuple[int, int], hidden_shape: tf.TensorShape, names: ArgumentNames
) -> None:
    """Explains the usual reasons why the hidden states and the table do not fit."""
    width = hidden_shape.as_list()[-1]
    if width is None or width == shape[1]:
        return
    message = (
        f"The last axis of {names.hidden} must be H, with `embeddings` laid out [V, H]. Received: "
        f"{names.bare_hidden} {hidden_shape} and embeddings {shape}."
    )
    if width == shape[0]:
        hints = [
            f" If {names.hidden} holds logits, pass the projection's input instead.",
            " If `embeddings` is an [H, V] kernel, store its transpose.",
        ]
        message += "".join(hints if width > shape[1] else reversed(hints))
    raise ValueError(message)


def _device_of(part: object, is_whole: bool, runtime: Runtime) -> str:
    """A whole table on this machine comes to the states, as a GPU would outrun the CPU anyway."""
    is_mirrored = isinstance(part, tf.distribute.DistributedValues)
    if runtime.compiled or is_mirrored or not isinstance(part, tf.Tensor | tf.Variable):
        return ""
    is_local = tf.DeviceSpec.from_string(part.device).job in (None, "localhost")
    return "" if is_whole and is_local else part.device


def _read_shards(
    name: str, given: TableLike, rank: int, runtime: Runtime
) -> tuple[list[Shard], list[str]]:
    value = unwrap_variable(given)
    if isinstance(value, list | tuple) and value and len(getattr(value[0], "shape", ())) == rank:
        parts: list[object] = [unwrap_variable(part) for part in value]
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
    used = [number for number, shard in enumerate(shards) if int(shard.shape[0])] or [0]
    devices = [_device_of(parts[number], len(parts) == 1, runtime) for number in used]
    return [shards[number] for number in used], devices
