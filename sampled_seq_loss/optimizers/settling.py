"""Before a dense update, a variable pays the decay that its rows owe for sparse ones.

Few variables ever get both kinds, and a model has hundreds. So one branch serves them all, and
they share the function in it.
"""

import collections
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from sampled_seq_loss.base.devices import on_device
from sampled_seq_loss.base.private_apis import never_inlined
from sampled_seq_loss.base.replicas import own_copies
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import type_of_sums
from sampled_seq_loss.optimizers.adam_rule import State, for_rows
from sampled_seq_loss.optimizers.rounding import HALF_TYPES, round_stochastically
from sampled_seq_loss.optimizers.updating import Whole

_Debtor = tuple[tf.Variable, State, bool]  # The flag says whether the weights decay.
_HANDLE = tf.TensorSpec([], tf.resource)


def settle(debtors: Sequence[_Debtor], betas: tuple[float, float]) -> None:
    """Brings variables and their states up to date."""
    by_device = collections.defaultdict(list)
    for whole, whole_state, decays in debtors:
        for variable, *state in zip(*map(own_copies, (whole, *whole_state)), strict=True):
            by_device[variable.device].append((variable, State(*state), decays))
    for device, copies in by_device.items():
        with on_device(device):
            _settle_on_one_device(copies, betas)


def _settle_on_one_device(debtors: Sequence[_Debtor], betas: tuple[float, float]) -> None:
    handles = [[x.handle for x in (variable, *state)] for variable, state, _ in debtors]

    def pay_all(handles: list[list[tf.Tensor]]) -> None:
        rates = tf.constant(betas, tf.float64)
        for (variable, _, decays), own in zip(debtors, handles, strict=True):
            _payment(variable.shape.rank, variable.dtype, decays)(rates, *own)

    if current_runtime().compiled:  # It fuses this into the update, and would copy for a branch.
        pay_all(handles)
        return
    counts = tf.stack([Whole().read(state.clock) for _, state, _ in debtors])[:, 0]
    settled = tf.stack([Whole().read(state.momentum_stamp) for _, state, _ in debtors])
    owes = tf.reduce_any(tf.not_equal(counts, settled))
    if tf.executing_eagerly():
        tf.cond(owes, lambda: pay_all(handles), lambda: None)
        return
    # `tf.cond` would become an op for each handle, which runs at every step.
    specs = tf.nest.map_structure(lambda _: _HANDLE, handles)
    pay, skip = (
        tf.function(branch, autograph=False).get_concrete_function(specs)
        for branch in (pay_all, lambda handles: None)
    )
    tf.raw_ops.If(
        cond=owes, input=tf.nest.flatten(handles), Tout=[], then_branch=pay, else_branch=skip
    )


@functools.cache
def _payment(rank: int, dtype: tf.DType, decays: bool) -> Callable[..., object]:
    """It takes handles, whose one trace serves all shapes."""
    of_sums = type_of_sums(dtype)

    def read(handle: tf.Tensor, dtype: tf.DType = tf.float64) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)

    def write(handle: tf.Tensor, values: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=handle, value=values)

    def scaled(handle: tf.Tensor, shares: tf.Tensor, stored: tf.DType = of_sums) -> tf.Tensor:
        return tf.cast(read(handle, stored), of_sums) * for_rows(shares, rank, of_sums)

    def pay(betas: tf.Tensor, variable: tf.Tensor, *handles: tf.Tensor) -> None:
        state = State(*handles)
        clock, stamps = read(state.clock), read(state.stamps)
        updates, log_weight = tf.unstack(clock - stamps, 2, axis=-1)
        since = tf.nn.relu(clock[0] - read(state.momentum_stamp))
        write(state.momentum, scaled(state.momentum, betas[0] ** since))
        write(state.velocity, scaled(state.velocity, betas[1] ** tf.nn.relu(updates)))
        if decays:
            weights = scaled(variable, tf.exp(log_weight), dtype)
            if dtype in HALF_TYPES:
                weights = round_stochastically(weights, dtype, [tf.cast(clock[0], tf.int64), -1])
            write(variable, weights)
        write(state.momentum_stamp, clock[0])
        write(state.stamps, tf.broadcast_to(clock, tf.shape(stamps)))

    handles = [_HANDLE] * (1 + len(State._fields))
    return never_inlined(pay, [tf.TensorSpec([2], tf.float64), *handles])
