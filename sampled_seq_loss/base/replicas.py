"""Sums across the replicas of a `tf.distribute` strategy. Without one, nothing changes."""

from collections.abc import Callable

import keras
import tensorflow as tf

from sampled_seq_loss.base.private_apis import in_update
from sampled_seq_loss.base.types import Shape, Size, Structure, TensorLike


def count_replicas() -> int:
    """How many replicas run the calling code in step."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def replica_id() -> Size:
    """The calling replica's number, an int or a scalar tensor."""
    context = tf.distribute.get_replica_context()
    return 0 if context is None else context.replica_id_in_sync_group


def local_copy(variable: tf.Variable) -> tf.Variable:
    """The calling replica's copy of a mirrored variable, whose own gather reads all its rows."""
    kinds = tf.Variable, tf.distribute.DistributedValues
    if not (tf.distribute.has_strategy() and all(isinstance(variable, kind) for kind in kinds)):
        return variable
    if tf.distribute.in_cross_replica_context() and not in_update():
        return variable
    copies = tf.distribute.get_strategy().experimental_local_results(variable)
    return next((copy for copy in copies if copy.handle is variable.handle), variable)


def own_copies(variable: tf.Variable) -> list[tf.Variable]:
    """The copies that the caller must write: its replica's, or outside a replica all of them."""
    own = local_copy(variable)
    if not isinstance(own, tf.distribute.DistributedValues):
        return [own]
    return list(own.distribute_strategy.experimental_local_results(own))


def sum_over_replicas(values: Structure) -> Structure:
    """The sum of each tensor in a structure. `None` stays, and sparse rows are concatenated."""
    present = [value for value in tf.nest.flatten(values) if value is not None]
    if count_replicas() == 1 or not present:
        return values
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
    return tf.nest.map_structure(lambda value: None if value is None else next(sums), values)


def share_of_replica(size: tf.Tensor) -> float | tf.Tensor:
    """The factor that turns a replica's mean over `size` into its part of the mean over all."""
    if count_replicas() == 1:
        return 1.0
    return tf.math.divide_no_nan(size, sum_over_replicas(size))


def call_unless(
    condition: tf.Tensor, function: Callable[[Structure], None], argument: Structure
) -> None:
    """Calls `function` unless `condition` holds on any replica, in a branch that all share."""

    def call(argument: Structure) -> None:
        function(argument)

    def decide(strategy: tf.distribute.Strategy, flag: tf.Tensor, argument: Structure) -> None:
        def call_all() -> None:
            strategy.extended.call_for_each_replica(call, args=(argument,))

        tf.cond(strategy.experimental_local_results(flag)[0] > 0, lambda: None, call_all)

    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        tf.cond(condition, lambda: None, lambda: call(argument))
        return
    flag = sum_over_replicas(tf.cast(condition, tf.float32))
    tf.distribute.get_replica_context().merge_call(decide, args=(flag, argument))


def logs_of_all_replicas(metrics: list[keras.Metric]) -> dict[str, tf.Tensor]:
    """The results of Keras metrics, for a step to return. Keras would average local results."""

    def read(strategy: tf.distribute.Strategy) -> dict[str, tf.Tensor]:
        logs = {}
        for metric in metrics:
            result = metric.result()
            logs.update(result if isinstance(result, dict) else {metric.name: result})
        if replicas > 1 and replicas > len(strategy.extended.worker_devices):
            # Across workers Keras averages along a first axis, which a scalar lacks.
            return {name: value[None] for name, value in logs.items()}
        return logs

    context, replicas = tf.distribute.get_replica_context(), count_replicas()
    return context.merge_call(read) if replicas > 1 else read(context.strategy)


def variable_of_each_replica(
    start: TensorLike | Callable[[], tf.Tensor],
    strategy: tf.distribute.Strategy,
    shape: Shape | None = None,
) -> tuple[tf.Variable, tuple[tf.Variable, ...]]:
    """A variable that each replica writes on its own, and its copies, for the host."""
    with tf.init_scope(), strategy.scope():
        on_read = tf.VariableSynchronization.ON_READ
        variable = tf.Variable(start, False, shape=shape, synchronization=on_read)
        return variable, strategy.experimental_local_results(variable)
