"""Counts the ops that one step runs, as they would fall on an accelerator and its host.

A second logical CPU stands in for the accelerator. It has every kernel, so an op runs on the host
only if the code puts it there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

_DEVICE, _HOST = "/device:CPU:1", "/device:CPU:0"
# They compute nothing.
_FREE = {"Const", "NoOp", "Identity", "IdentityN", "StopGradient", "VarHandleOp", "Switch", "Merge"}
# The host must wait for the device to learn the size of their results.
_SIZED_BY_DATA = {"Where", "Unique", "UniqueV2", "DynamicPartition"}


class OpCounts(NamedTuple):
    """The names of a step's ops, after TensorFlow has optimised its graph."""

    on_device: list[str]
    on_host: list[str]
    waits: list[str]
    to_host: list[str]  # The tensors that are copied, the results among them.
    to_device: list[str]  # The same, with the batch.


def count_ops(step: Callable[..., object], batch: Sequence[tf.Tensor]) -> OpCounts:
    """Runs `step`, which makes its own variables, on a `[B, T, ...]` batch with B and T unknown."""
    arrays = [tensor.numpy() for tensor in batch]
    with tf.Graph().as_default(), tf.device(_DEVICE):
        fed = [tf.compat.v1.placeholder(x.dtype, [None, None, *x.shape[2:]]) for x in batch]
        results = tf.nest.flatten(step(*fed), expand_composites=True)
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as run:
            run.run(tf.compat.v1.global_variables_initializer())
            options = tf.compat.v1.RunOptions(
                trace_level="FULL_TRACE", output_partition_graphs=True
            )
            record = tf.compat.v1.RunMetadata()
            run.run(results, dict(zip(fed, arrays, strict=True)), options, record)

    # A failed check's branch is in the graph, but does not run.
    ran = {node.node_name for stats in record.step_stats.dev_stats for node in stats.node_stats}
    nodes = [node for graph in record.partition_graphs for node in graph.node]
    nodes = [node for node in nodes if node.name in ran or node.op == "_Recv"]

    def names(place: str, counts: Callable[[str], bool]) -> list[str]:
        return [node.name for node in nodes if node.device.endswith(place) and counts(node.op)]

    def computes(op: str) -> bool:
        return op not in _FREE and op not in ("_Arg", "_Retval", "_Send", "_Recv")

    return OpCounts(
        on_device=names(_DEVICE, computes),
        on_host=names(_HOST, computes),
        waits=names(_DEVICE, _SIZED_BY_DATA.__contains__),
        to_host=names(_HOST, "_Recv".__eq__),
        to_device=names(_DEVICE, "_Recv".__eq__),
    )
