"""Labels in every accepted form, and how they are packed beside their tokens."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_integer
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import DenseOrRagged, Flag, RaggedLike, Size
from sampled_seq_loss.batch.sequences import is_ragged, to_grid, with_time_axis
from sampled_seq_loss.batch.states import States


class Several(NamedTuple):
    """How L packed labels belong to N tokens that may have several."""

    owners: tf.Tensor  # [L], ascending: each label's token
    numbers: tf.Tensor  # [L], its place on the labels' last axis
    used: tf.Tensor  # [L]; false only under XLA, where each token keeps all K places
    width: Size  # K


@dataclasses.dataclass(frozen=True)
class Labels:
    """One true class for each step of a `[B, T]` grid."""

    values: tf.Tensor  # [B, T]
    lengths: tf.Tensor  # [B]
    num_steps: Size
    ragged: bool  # Whether the time axis was.
    filled: Flag = True  # Like `values`, or a scalar: false where they only fill up a grid.

    @property
    def batch_size(self) -> Size:
        return size_of(self.values, 0)

    def real_places(self, real: tf.Tensor, used: Flag) -> tf.Tensor:
        """Like `values`: the `used` places of the steps that are `real` in `[B, T]`."""
        return real

    def used_places(self) -> Flag:
        """Like `values`: the places that hold a label. True if every step has just one."""
        return True

    def per_step(self, flags: tf.Tensor) -> tf.Tensor:
        """`[B, T]`: whether any of a step's places is flagged."""
        return flags

    def places(self) -> dict[str, tf.Tensor]:
        """Each value's row and step for `fail_if`, unless those are its first two indices."""
        return {}

    def pack(
        self, ids: tf.Tensor, used: tf.Tensor, places: tf.Tensor, real: tf.Tensor, runtime: Runtime
    ) -> tuple[tf.Tensor, Several | None]:
        """The `[L]` labels of the tokens at `[N, 2]` places. `ids` and `used` are like `values`."""
        ids = tf.gather_nd(ids, places)
        return (tf.where(real, ids, 0) if runtime.compiled else ids), None


class _GridLabels(Labels):
    """K places for true classes at each step. `values` is `[B, T, K]`."""

    def real_places(self, real: tf.Tensor, used: Flag) -> tf.Tensor:
        return real[..., None] & used

    def used_places(self) -> Flag:
        return tf.broadcast_to(self.filled, tf.shape(self.values))

    def per_step(self, flags: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(flags, -1)

    def pack(
        self, ids: tf.Tensor, used: tf.Tensor, places: tf.Tensor, real: tf.Tensor, runtime: Runtime
    ) -> tuple[tf.Tensor, Several]:
        ids, used, width = tf.gather_nd(ids, places), tf.gather_nd(used, places), size_of(ids, 2)
        if not runtime.compiled:
            kept = tf.cast(tf.where(used), tf.int32)
            owners, numbers = tf.unstack(kept, axis=1)
            return tf.gather_nd(ids, kept), Several(owners, numbers, numbers >= 0, width)
        # An unused place repeats a true class of its token, so that it touches no other row.
        ids, used = tf.where(real[:, None] & used, ids, 0), used | ~real[:, None]
        ids = tf.reshape(tf.where(used, ids, tf.reduce_max(ids, 1, keepdims=True)), [-1])
        index = tf.range(tf.size(ids))
        return ids, Several(index // width, index % width, tf.reshape(used, [-1]), width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ListedLabels(Labels):
    """Ragged true classes in one list, so that a step with many costs the others nothing."""

    cells: tf.Tensor  # Like `values`: each one's flat position in [B, T].
    numbers: tf.Tensor  # Its place among those of its step.

    @property
    def batch_size(self) -> Size:
        return size_of(self.lengths, 0)

    def real_places(self, real: tf.Tensor, used: Flag) -> tf.Tensor:
        return self._per_place(real) & used

    def used_places(self) -> Flag:
        return tf.ones_like(self.values, tf.bool)

    def _per_place(self, grid: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(grid, [-1]), self.cells)

    def per_step(self, flags: tf.Tensor) -> tf.Tensor:
        shape = [self.batch_size, self.num_steps]
        counts = tf.math.unsorted_segment_sum(
            tf.cast(flags, tf.int32), self.cells, shape[0] * shape[1]
        )
        return tf.reshape(counts > 0, shape)

    def places(self) -> dict[str, tf.Tensor]:
        return {"row": self.cells // self.num_steps, "step": self.cells % self.num_steps}

    def pack(
        self, ids: tf.Tensor, used: tf.Tensor, places: tf.Tensor, real: tf.Tensor, runtime: Runtime
    ) -> tuple[tf.Tensor, Several]:
        tokens = tf.scatter_nd(
            places, tf.range(tf.size(real)) + 1, [self.batch_size, self.num_steps]
        )
        owners = self._per_place(tokens) - 1
        kept = tf.where(used & (owners >= 0))[:, 0]
        ids, owners, numbers = (tf.gather(x, kept) for x in (ids, owners, self.numbers))
        return ids, Several(
            owners, numbers, numbers >= 0, tf.maximum(tf.reduce_max(self.numbers), 0) + 1
        )


def read_labels(
    given: RaggedLike,
    states: States,
    vocab_size: Size,
    several: bool,
    names: ArgumentNames,
    runtime: Runtime,
) -> tuple[Labels, tf.Tensor]:
    """The labels, and a flag for a last axis that is too long. It may exceed 1 if `several`."""
    labels = as_tensor(names.labels, given, ragged=True)
    rank, bad = states.values.shape.rank, tf.constant(False)
    rule = f"{names.labels} must hold one id for each {names.state}"
    if labels.shape.rank == rank:
        width = labels.shape.as_list()[-1]
        if width == 1:
            labels = tf.squeeze(labels, [rank - 1])
        elif several:
            is_listed = _has_ragged_steps(labels, states.one_step) and not runtime.compiled
            read = _read_listed if is_listed else read_several
            return read(labels, states.one_step), _check_not_hot(labels, vocab_size, rule)
        elif width is None and not is_ragged(labels):
            bad = require_size(size_of(labels, -1), [1], rule + ". Received: {actual} for each.")
            with tf.control_dependencies([bad]):
                labels = labels[..., 0]
    if labels.shape.rank != rank - 1:
        last = "K" if several else "1"
        raise ValueError(
            f"{rule}: [B, T] or [B, T, {last}] with {names.hidden} [B, T, H], or [N] or "
            f"[N, {last}] with [N, H]. Received: labels {labels.shape} and {names.bare_hidden} "
            f"{states.values.shape}."
        )
    grid, lengths = to_grid(with_time_axis(labels, states.one_step))
    return Labels(grid, lengths, size_of(grid, 1), is_ragged(labels)), bad


def _check_not_hot(labels: DenseOrRagged, vocab_size: Size, rule: str) -> tf.Tensor:
    """Fails if the last axis has a place for every class."""
    rule += f", or fewer than V={vocab_size} of them; not one-hot or multi-hot rows."
    width = labels.shape.as_list()[-1]
    if is_integer(width) and width >= vocab_size:
        raise ValueError(f"{rule} Received: shape {labels.shape}.")
    if width is not None or is_ragged(labels):
        return tf.constant(False)
    found = size_of(labels, -1)
    message = rule + " Received: {actual} for each."
    return fail_if(found >= max(vocab_size, 2), message, actual=found)


def read_several(values: DenseOrRagged, one_step: bool) -> Labels:
    """`[B, T, K]`, or with `one_step` `[N, K]`, ragged in any axis. K becomes at least 1."""
    ragged = is_ragged(values) and not one_step and values.uniform_row_length is None
    steps = values.values if is_ragged(values) and not one_step else values
    sizes = None
    if is_ragged(steps):
        steps, sizes = to_grid(steps)

    def on_grid(per_step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if one_step:
            return to_grid(per_step[:, None])
        return to_grid(values.with_values(per_step) if is_ragged(values) else per_step)

    grid, lengths = on_grid(steps)
    width = size_of(grid, 2)
    if not (is_integer(width) and width):
        grid = tf.pad(grid, [[0, 0], [0, 0], [0, tf.maximum(1 - width, 0)]])
    filled = tf.range(size_of(grid, 2)) < (width if sizes is None else on_grid(sizes)[0][..., None])
    return _GridLabels(grid, lengths, size_of(grid, 1), ragged, filled)


def _has_ragged_steps(values: DenseOrRagged, one_step: bool) -> bool:
    return is_ragged(values) and (one_step or is_ragged(values.values))


def _read_listed(values: tf.RaggedTensor, one_step: bool) -> Labels:
    """`[B, T, (K)]`, or with `one_step` `[N, (K)]`."""
    values = values.with_row_splits_dtype(tf.int32)
    steps = values if one_step else values.values
    cells = tf.range(size_of(steps.row_splits, 0) - 1)
    if one_step:
        lengths, num_steps, ragged = tf.ones_like(cells), 1, False
    else:
        lengths, ragged = values.row_lengths(), values.uniform_row_length is None
        num_steps, rows = tf.maximum(tf.reduce_max(lengths), 0), values.value_rowids()
        cells += rows * num_steps - tf.gather(values.row_splits, rows)
    step_of_label = steps.value_rowids()
    numbers = tf.range(tf.size(step_of_label)) - tf.gather(steps.row_splits, step_of_label)
    cells = tf.gather(cells, step_of_label)
    return _ListedLabels(steps.values, lengths, num_steps, ragged, cells=cells, numbers=numbers)
