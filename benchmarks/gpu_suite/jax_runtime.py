"""Runs exported programs on JAX's XLA runtime, for a host without TensorFlow."""

import os
import pathlib
from collections.abc import Callable

import jax
import jax.extend
import numpy as np

from gpu_suite.cases import Case
from gpu_suite.runtime import Runtime


class JaxRuntime(Runtime[jax.Array]):
    """Loads the programs that `programs.export` wrote to `directory`."""

    def __init__(self, directory: pathlib.Path) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
        self._directory, self._device = directory, jax.devices()[0]
        self._planned_bytes: dict[Case, int] = {}
        self.on_gpu = self._device.platform == "gpu"
        self.label = (
            f"TensorFlow's exported XLA programs, run by JAX {jax.__version__} on "
            f"{self._device.device_kind}"
        )

    def put(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(array, self._device)

    def load(self, case: Case) -> Callable[..., list[jax.Array]]:
        text = (self._directory / case.file_name).read_text("utf-8")
        options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
        executable = self._device.client.compile_and_load(text, [self._device], options)
        plan = executable.get_compiled_memory_stats()
        self._planned_bytes[case] = plan.temp_size_in_bytes + plan.output_size_in_bytes
        return lambda *inputs: executable.execute(inputs)

    def wait(self, results: list[jax.Array]) -> None:
        jax.block_until_ready(results)

    def memory(self, case: Case, call: Callable[[], list[jax.Array]]) -> int | None:
        """What the compiler planned, which is what the runtime allocates."""
        return self._planned_bytes[case]
