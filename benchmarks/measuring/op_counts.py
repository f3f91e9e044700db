"""Counts the ops that one step runs, as they would fall on an accelerator and its host.

A second logical CPU stands in for the accelerator, and the library takes it for a GPU. It has every
kernel, so TensorFlow's list of kernels says which further ops a GPU would hand to the host.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import tensorflow as tf

from measuring import gpu_kernels
from sampled_seq_loss.base import devices

_DEVICE, _HOST = "/device:CPU:1", "/device:CPU:0"
# They compute nothing.
_FREE = {"Const", "NoOp", "Identity", "IdentityN", "StopGradient", "VarHandleOp", "Switch", "Merge"}
# The host must wait for the device to learn the size of their results.
_SIZED_BY_DATA = {"Where", "Unique", "UniqueV2", "DynamicPartition"}
# They only pass a tensor on, or tell its shape.
_CARRY = {"Enter", "Exit", "NextIteration", "Shape", "Size", "ShapeN"}
_FEW = 8  # The host has to work out shapes and counters in any case.


class OpCounts(NamedTuple):
    """The names of a step's ops, after TensorFlow has optimised its graph."""

    on_device: list[str]
    on_host: list[str]
    waits: list[str]
    to_host: list[str]  # The tensors that are copied, the results among them.
    to_device: list[str]  # The same, with the batch.
    stranded: list[str]  # In a loop, on more than a few numbers, and without a kernel on a GPU.


def count_ops(step: Callable[..., object], batch: Sequence[tf.Tensor]) -> OpCounts:
    """Runs `step`, which makes its own variables, on a `[B, T, ...]` batch with B and T unknown."""
    arrays = [tensor.numpy() for tensor in batch]
    with tf.Graph().as_default(), tf.device(_DEVICE):
        fed = [tf.compat.v1.placeholder(x.dtype, [None, None, *x.shape[2:]]) for x in batch]
        with mock.patch.object(devices, "current_device", lambda: "/device:GPU:0"):
            results = tf.nest.flatten(step(*fed), expand_composites=True)
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as run:
            run.run(tf.compat.v1.global_variables_initializer())
            options = tf.compat.v1.RunOptions(
                trace_level="FULL_TRACE", output_partition_graphs=True
            )
            record = tf.compat.v1.RunMetadata()
            run.run(results, dict(zip(fed, arrays, strict=True)), options, record)

    # A failed check's branch is in the graph, but does not run.
    ran = {
        node.node_name: max(
            (math.prod(x.size for x in y.tensor_description.shape.dim) for y in node.output),
            default=0,
        )
        for stats in record.step_stats.dev_stats
        for node in stats.node_stats
    }
    nodes = [node for graph in record.partition_graphs for node in graph.node]
    nodes = [node for node in nodes if node.name in ran or node.op == "_Recv"]

    def names(place: str, counts: Callable[[str], bool]) -> list[str]:
        return [node.name for node in nodes if node.device.endswith(place) and counts(node.op)]

    def computes(op: str) -> bool:
        return op not in _FREE and op not in ("_Arg", "_Retval", "_Send", "_Recv")

    def is_stranded(node: tf.compat.v1.NodeDef) -> bool:
        sources = [name.partition(":")[0] for name in node.input]
        is_large = max(ran.get(name, 0) for name in (node.name, *sources)) > _FEW
        is_fused = node.op.startswith("_")  # By TensorFlow, for the CPU.
        if "while" not in node.name or not is_large or is_fused or node.op in _FREE | _CARRY:
            return False
        return node.device.endswith(_HOST) or gpu_kernels.runs_on_host(node)

    return OpCounts(
        on_device=names(_DEVICE, computes),
        on_host=names(_HOST, computes),
        waits=names(_DEVICE, _SIZED_BY_DATA.__contains__),
        to_host=names(_HOST, "_Recv".__eq__),
        to_device=names(_DEVICE, "_Recv".__eq__),
        stranded=[f"{node.op} {node.name}" for node in nodes if is_stranded(node)],
    )
