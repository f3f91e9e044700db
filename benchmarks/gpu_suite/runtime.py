"""What `gpu.py` needs from a framework."""

import abc
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from gpu_suite.cases import Case

Array = TypeVar("Array")  # The framework's own type, for values on the device.


class Runtime(abc.ABC, Generic[Array]):
    """Runs programs on one device."""

    on_gpu: bool
    label: str  # Names the framework in the output.

    @abc.abstractmethod
    def put(self, array: np.ndarray) -> Array:
        """Copies an input to the device."""

    def get(self, result: Array) -> np.ndarray:
        """Copies a result from the device."""
        return np.asarray(result)

    @abc.abstractmethod
    def load(self, case: Case) -> Callable[..., list[Array]]:
        """The program, which takes its inputs in the order of `case.input_names`."""

    @abc.abstractmethod
    def wait(self, results: list[Array]) -> None:
        """Returns when the device has computed the results."""

    @abc.abstractmethod
    def memory(self, case: Case, call: Callable[[], list[Array]]) -> int | None:
        """The bytes that `call` needs beyond its inputs, or None if the device cannot tell."""
