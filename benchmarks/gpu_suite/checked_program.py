"""A contender of `gpu.py`."""

import sys
from typing import Generic

from gpu_suite import reference
from gpu_suite.cases import Case, make_inputs
from gpu_suite.runtime import Array, Runtime

CALLS_IN_A_TURN = 5  # Several calls at once hide the time to launch one.

# bfloat16 keeps 8 bits, so one rounding is off by up to 0.4%.
_TOLERANCE = 0.02


class CheckedProgram(Generic[Array]):
    """A program with its inputs on the device, whose values have been checked."""

    def __init__(self, name: str, case: Case, runtime: Runtime[Array]) -> None:
        self._runtime, self._program = runtime, runtime.load(case)
        arrays = make_inputs(case.shape)
        self._inputs = {key: runtime.put(arrays[key]) for key in case.input_names}
        runtime.wait(self._call())
        memory = runtime.memory(case, self._call)
        facts = [] if memory is None else [f"{memory / 2**20:,.0f} MiB beyond its inputs"]
        if case.program != "matmuls":
            facts.append(f"largest relative error {self._check(name, case):.4f}")
        print(f"  {name}: {', '.join(facts) or 'ready'}", flush=True)

    def __call__(self) -> None:
        """Takes one turn, and returns when the device has finished it."""
        for _ in range(CALLS_IN_A_TURN - 1):
            self._call()
        self._runtime.wait(self._call())

    def _call(self, **replaced: Array) -> list[Array]:
        return self._program(*(self._inputs | replaced).values())

    def _check(self, name: str, case: Case) -> float:
        results = self._call(weights=self._runtime.put(reference.checked_weights(case.shape)))
        errors = reference.errors(case, [self._runtime.get(result) for result in results])
        if not all(error <= _TOLERANCE for error in errors.values()):
            sys.exit(f"Error: {name} differs from float64 NumPy. Relative errors: {errors}.")
        return max(errors.values())
