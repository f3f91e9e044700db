"""Which ops a GPU leaves to its host. TensorFlow's Linux wheel knows, even without a GPU."""

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.kernels import get_registered_kernels_for_op


def knows_gpu_kernels() -> bool:
    """False for a build without CUDA, such as `tensorflow-cpu`."""
    return tf.test.is_built_with_cuda()


def runs_on_host(node: tf.compat.v1.NodeDef) -> bool:
    """Whether no GPU kernel takes the node's types, or the one that does works in host memory."""
    for device in ("GPU", "DEFAULT"):
        for kernel in get_registered_kernels_for_op(node.op).kernel:
            fits = all(
                node.attr[rule.name].type in rule.allowed_values.list.type
                for rule in kernel.constraint
                if rule.allowed_values.list.type
            )
            if kernel.device_type == device and fits and not kernel.label:
                return _keeps_results_on_host(node.op, set(kernel.host_memory_arg))
    return True


def _keeps_results_on_host(op: str, on_host: set[str]) -> bool:
    results = op_def_registry.get(op).output_arg
    return bool(results) and all(result.name in on_host for result in results)
