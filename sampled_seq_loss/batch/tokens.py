"""A batch as a flat list of tokens, and the way back to `[B, T]`."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.guards import fail_if, nan_where
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import DenseOrRagged, Size
from sampled_seq_loss.batch.labels import Several, read_several
from sampled_seq_loss.batch.sequences import is_ragged, to_grid, with_time_axis


@dataclasses.dataclass(frozen=True)
class Source:
    """How the batch arrived, for the form of results and the words of errors."""

    dtype: tf.DType  # That of `hidden`.
    one_step: bool  # It had no time axis.
    ragged_lengths: tf.Tensor | None  # [B], if a result should be ragged
    ignore_class: int | None
    names: ArgumentNames


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The N packed tokens of a batch, in row-major order.

    Outside XLA they are the real tokens. Under XLA sizes are static, so positions of padding fill
    them up to `max_tokens` or `B * packed_steps`, each with a zero hidden state and label 0.

    They have L labels, which is N unless a step may have several.
    """

    hidden: tf.Tensor  # [N, H], in the type of the sums
    labels: tf.Tensor  # [L], int32
    several: Several | None  # None for one label each
    rows: tf.Tensor  # [N]
    steps: tf.Tensor  # [N]
    real: tf.Tensor  # [N], bool
    weights: tf.Tensor  # [B, T], zero at padding; under XLA, NaN at bad input
    packed_steps: Size  # The shorter of the two time axes.
    runtime: Runtime
    source: Source

    @property
    def batch_size(self) -> Size:
        return size_of(self.weights, 0)

    @property
    def num_steps(self) -> Size:
        return size_of(self.weights, 1)

    def per_label(self, values: tf.Tensor) -> tf.Tensor:
        """`[N, ...]` as `[L, ...]`."""
        return values if self.several is None else tf.gather(values, self.several.owners)

    def owners(self) -> tf.Tensor:
        """`[L]`, each label's token."""
        return tf.range(tf.size(self.rows)) if self.several is None else self.several.owners

    def owners_of(self, labels: tf.Tensor) -> tf.Tensor:
        """The tokens of the labels with these numbers."""
        return labels if self.several is None else tf.gather(self.several.owners, labels)

    def real_labels(self) -> tf.Tensor:
        """`[L]` flags."""
        return self.real if self.several is None else self.per_label(self.real) & self.several.used

    def sum_over_labels(self, values: tf.Tensor) -> tf.Tensor:
        """`[L]` as `[N]`."""
        if self.several is None:
            return values
        used = tf.where(self.several.used, values, tf.zeros([], values.dtype))
        return tf.math.unsorted_segment_sum(used, self.several.owners, size_of(self.rows, 0))

    def any_label(self, flags: tf.Tensor) -> tf.Tensor:
        """`[L]` flags as `[N]`."""
        return flags if self.several is None else self.sum_over_labels(tf.cast(flags, tf.int32)) > 0

    def count_labels(self) -> tf.Tensor:
        """How many true classes each token has: `[N]` floats, or a scalar 1."""
        if self.several is None:
            return tf.ones([], self.hidden.dtype)
        return self.sum_over_labels(tf.ones_like(self.labels, self.hidden.dtype))

    def mean_over_labels(self, values: tf.Tensor) -> tf.Tensor:
        """`[L]` as `[N]`."""
        return (
            values if self.several is None else self.sum_over_labels(values) / self.count_labels()
        )

    def share_among_labels(self, weights: tf.Tensor) -> tf.Tensor:
        """`[N]` weights as `[L]`, in equal shares."""
        if self.several is None:
            return weights
        return tf.where(self.several.used, self.per_label(weights / self.count_labels()), 0)

    def unweighted(self) -> "Tokens":
        """The same tokens with weight 1. The sign keeps the NaN that marks bad input under XLA."""
        return dataclasses.replace(self, weights=tf.sign(tf.abs(self.weights)))

    def any_invalid(self) -> tf.Tensor:
        """Whether any token is marked invalid."""
        return tf.reduce_any(tf.math.is_nan(self.weights))

    def pick(self, grid: tf.Tensor) -> tf.Tensor:
        """Each token's entry of a `[B, T, ...]` tensor."""
        return tf.gather_nd(grid, tf.stack([self.rows, self.steps], 1))

    def pick_labels(self, grid: tf.Tensor) -> tf.Tensor:
        """Each label's entry of a tensor from `as_grid`."""
        if self.several is None:
            return self.pick(grid)
        places = [self.per_label(self.rows), self.per_label(self.steps), self.several.numbers]
        return tf.gather_nd(grid, tf.stack(places, 1))

    def unpack(self, values: tf.Tensor) -> tf.Tensor:
        """Weighted per-token `values` as `[B, T]`, with zero at padding."""
        places = tf.stack([self.rows, self.steps], 1)
        grid = tf.scatter_nd(places, tf.where(self.real, values, 0), tf.shape(self.weights))
        if self.runtime.compiled:
            # A bad token may not be among the packed ones, and its NaN must reach the gradient.
            grid += tf.where(tf.math.is_nan(self.weights), tf.reduce_sum(values), 0)
        return grid * self.weights

    def weighted_sum(self, values: tf.Tensor) -> tf.Tensor:
        """The sum of `unpack`."""
        if self.runtime.compiled:
            return tf.reduce_sum(self.unpack(values))
        with self.runtime.on_host():
            weights = self.pick(self.weights)
        return tf.reduce_sum(values * weights)

    def like_input(self, grid: tf.Tensor) -> DenseOrRagged:
        """A `[B, T]` result in the form of the input: dense, ragged, or without time."""
        if self.source.ragged_lengths is not None:
            return tf.RaggedTensor.from_tensor(grid, self.source.ragged_lengths)
        return grid[:, 0] if self.source.one_step else grid

    def as_grid(self, values: DenseOrRagged) -> tf.Tensor:
        """Per-label `values` in any form that the labels may have, on their grid filled with 0."""
        if self.several is not None and values.shape.rank == (2 if self.source.one_step else 3):
            return read_several(values, self.source.one_step).values
        values = with_time_axis(values, self.source.one_step)
        grid = to_grid(values)[0] if is_ragged(values) else values
        return grid if self.several is None else grid[..., None]

    def fail_if(self, bad: tf.Tensor, message: str, **values: Size) -> tf.Tensor:
        """Fails for the real labels that are `bad`, and returns `[N]` flags for their tokens.

        `message` may use `{row}` and `{step}`.
        """
        rows, steps = self.per_label(self.rows), self.per_label(self.steps)
        return self.any_label(
            fail_if(bad & self.real_labels(), message, row=rows, step=steps, **values)
        )

    def mark_invalid(self, bad: tf.Tensor) -> "Tokens":
        """Makes the loss NaN for the real tokens that are `bad`, a scalar or `[N]`."""
        places = tf.stack([self.rows, self.steps], 1)
        marks = tf.scatter_nd(places, tf.cast(bad & self.real, tf.int32), tf.shape(self.weights))
        return dataclasses.replace(self, weights=nan_where(self.weights, marks > 0))
