"""Runs exported programs on JAX's XLA runtime, for a host without TensorFlow."""

import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend

from gpu_cases import Case


class JaxRuntime:
    def __init__(self, directory: pathlib.Path) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
        self._directory, self._device = directory, jax.devices()[0]
        self._executables: dict[Case, Any] = {}
        self.on_gpu = self._device.platform == "gpu"
        self.label = (
            f"TensorFlow's exported XLA programs, run by JAX {jax.__version__} on "
            f"{self._device.device_kind}"
        )

    def put(self, array: Any) -> jax.Array:
        return jax.device_put(array, self._device)

    def load(self, case: Case) -> Callable[..., list[Any]]:
        text = (self._directory / case.file_name).read_text("utf-8")
        options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
        executable = self._device.client.compile_and_load(text, [self._device], options)
        self._executables[case] = executable
        return lambda *inputs: executable.execute(inputs)

    def wait(self, results: list[Any]) -> None:
        jax.block_until_ready(results)

    def memory(self, case: Case, call: Callable[[], Any]) -> int | None:
        """What the compiler planned, which is what the runtime allocates."""
        plan = self._executables[case].get_compiled_memory_stats()
        return plan.temp_size_in_bytes + plan.output_size_in_bytes
