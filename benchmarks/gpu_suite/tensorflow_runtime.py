"""Runs the programs on TensorFlow itself."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gpu_suite import programs
from gpu_suite.cases import Case
from gpu_suite.runtime import Runtime


class TensorFlowRuntime(Runtime[tf.Tensor]):
    """Runs the programs as `tf.function`s."""

    def __init__(self) -> None:
        self._gpus = tf.config.list_physical_devices("GPU")
        for gpu in self._gpus:
            tf.config.experimental.set_memory_growth(gpu, True)  # PyTorch needs room too.
        self.on_gpu = bool(self._gpus)
        details = tf.config.experimental.get_device_details(self._gpus[0]) if self.on_gpu else {}
        self.label = f"TensorFlow {tf.__version__} on {details.get('device_name', 'the CPU')}"

    def put(self, array: np.ndarray) -> tf.Tensor:
        return tf.identity(array)

    def load(self, case: Case) -> Callable[..., list[tf.Tensor]]:
        return programs.compiled(case)

    def wait(self, results: list[tf.Tensor]) -> None:
        tf.test.experimental.sync_devices()

    def memory(self, case: Case, call: Callable[[], list[tf.Tensor]]) -> int | None:
        if not self.on_gpu:
            return None
        tf.config.experimental.reset_memory_stats("GPU:0")
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        self.wait(call())
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] - before
