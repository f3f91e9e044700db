"""The arithmetic of `RowAdam` for one variable: for some of its rows, or for all of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.types import ScalarLike, Variable
from sampled_seq_loss.optimizers.rounding import HALF_TYPES, round_stochastically
from sampled_seq_loss.optimizers.updating import Rows, Whole

# A schedule may ask for all of the weights to decay, which has no logarithm.
_MOST_DECAY = 1 - 2**-40


class State(NamedTuple):
    """What the optimiser keeps for one variable.

    A row owes the decay of the sparse updates that left it out. That is `clock - stamps[row]`.
    """

    momentum: Variable  # This and the next are None for a variable in `sparse_only`.
    momentum_stamp: Variable  # The clock's count at the last dense update
    velocity: Variable
    clock: Variable  # [2]: a count of sparse updates, and their sum of log(1 - rate * weight_decay)
    stamps: Variable  # [rows, 2]: the clock at each row's last update


class Rates(NamedTuple):
    """The scalars of one step."""

    betas: tuple[tf.Tensor, tf.Tensor]
    dense: tuple[tf.Tensor, tf.Tensor]  # The step's size, and epsilon.
    sparse: tuple[tf.Tensor, tf.Tensor]
    zero: tf.Tensor
    lost: tf.Tensor  # The share of the weights that decays.
    # These go with the clock, and are float64.
    beta_2: tf.Tensor
    log_weight: tf.Tensor

    @classmethod
    def of(
        cls,
        learning_rate: ScalarLike,
        iterations: ScalarLike,
        betas: tuple[float, float],
        epsilon: float,
        weight_decay: float,
        dtype: tf.DType,
    ) -> "Rates":
        def exact(value: ScalarLike) -> tf.Tensor:
            return tf.convert_to_tensor(value, tf.float64)

        def pair(first: ScalarLike, second: ScalarLike) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.cast(exact(first), dtype), tf.cast(exact(second), dtype)

        rate, step = tf.cast(learning_rate, tf.float64), tf.cast(iterations, tf.float64) + 1
        root, lost = tf.sqrt(1 - betas[1] ** step), tf.minimum(rate * weight_decay, _MOST_DECAY)
        # The dense update takes `1 - beta` after rounding beta, so its correction must too.
        most = 1 - np.finfo(dtype.as_numpy_dtype).epsneg
        beta_1, beta_2 = (float(min(dtype.as_numpy_dtype(beta), most)) for beta in betas)
        return cls(
            betas=pair(beta_1, beta_2),
            # Keras's Adam adds epsilon before it corrects the second moment.
            dense=pair(rate * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step), epsilon),
            sparse=pair(rate * root, epsilon * root),
            zero=tf.zeros([], dtype),
            lost=tf.cast(lost, dtype),
            beta_2=exact(betas[1]),
            log_weight=tf.math.log1p(-lost),
        )


def update_rows(
    gradient: tf.IndexedSlices,
    variable: tf.Variable,
    state: State,
    rates: Rates,
    decays: bool,
    seed: Callable[[], tf.Tensor],
) -> None:
    """The rule in `RowAdam`'s docstring."""
    part, dtype, rank = Rows(gradient, variable), state.velocity.dtype, variable.shape.rank
    tick = tf.stack([1.0, rates.log_weight * float(decays)])
    clock, stamps = tf.convert_to_tensor(state.clock.assign_add(tick)), part.read(state.stamps)
    elapsed = clock - stamps
    # This is the clock. XLA would copy all stamps if the write did not depend on the read.
    part.write(state.stamps, stamps + elapsed)
    updates, log_weight = tf.unstack(elapsed, 2, axis=-1)
    # With parameter servers, another worker may have stamped the row with a later clock.
    kept = for_rows(rates.beta_2 ** tf.maximum(updates, 1), rank, dtype)
    values, (size, epsilon) = tf.cast(gradient.values, dtype), rates.sparse
    squares = tf.square(values) * tf.cast(1 - rates.beta_2, dtype)
    velocity = kept * part.read(state.velocity) + squares
    part.write(state.velocity, velocity)
    change = values * size / (tf.sqrt(velocity) + epsilon)
    if decays:
        lost = for_rows(-tf.math.expm1(log_weight), rank, dtype)
        change += lost * tf.cast(part.read(variable), dtype)
    _subtract(part, variable, change, seed)


def update_whole(
    gradient: tf.Tensor,
    variable: tf.Variable,
    state: State,
    rates: Rates,
    decays: bool,
    seed: Callable[[], tf.Tensor],
) -> None:
    """Keras's Adam, for a variable that owes nothing. No row stays behind, so no clock moves."""
    part, dtype = Whole(), state.velocity.dtype
    values, (size, epsilon), (beta_1, beta_2) = tf.cast(gradient, dtype), rates.dense, rates.betas
    decay = rates.lost * tf.cast(part.read(variable), dtype) if decays else None
    if variable.dtype in HALF_TYPES:
        momentum = beta_1 * part.read(state.momentum) + (1 - beta_1) * values
        velocity = beta_2 * part.read(state.velocity) + (1 - beta_2) * tf.square(values)
        part.write(state.momentum, momentum)
        part.write(state.velocity, velocity)
        change = momentum * size / (tf.sqrt(velocity) + epsilon)
        _subtract(part, variable, change if decay is None else change + decay, seed)
        return
    if decay is not None:
        part.subtract(variable, decay)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=state.momentum.handle,
        v=state.velocity.handle,
        beta1_power=rates.zero,
        beta2_power=rates.zero,
        lr=size,
        beta1=beta_1,
        beta2=beta_2,
        epsilon=epsilon,
        grad=values,
    )


def for_rows(shares: tf.Tensor, rank: int, dtype: tf.DType) -> tf.Tensor:
    """A number for each row, so that they broadcast to a variable of this rank."""
    return tf.reshape(tf.cast(shares, dtype), [-1, *[1] * (rank - 1)] if rank else [])


def _subtract(
    part: Rows | Whole, variable: tf.Variable, change: tf.Tensor, seed: Callable[[], tf.Tensor]
) -> None:
    if variable.dtype not in HALF_TYPES:
        part.subtract(variable, change)
        return
    exact = tf.cast(part.read(variable), change.dtype) - change
    part.replace(variable, round_stochastically(exact, variable.dtype, seed()))
