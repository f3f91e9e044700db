"""Checks and times the compiled losses in bfloat16, forward and backward.

    python benchmarks/gpu.py                  # with TensorFlow on a GPU
    python benchmarks/gpu.py --export=DIR     # or write the XLA programs on any machine...
    python benchmarks/gpu.py --programs=DIR   # ...and run them on one with JAX and a GPU

If PyTorch is installed, its cross-entropy takes part.
"""

import functools
import importlib.util
import pathlib
import sys
from typing import Any

import numpy as np
from absl import app, flags, logging

import gpu_cases
import timing
from gpu_cases import Case, Shape

EXPORT = flags.DEFINE_string("export", None, "Write the programs to this folder, and stop.")
PROGRAMS = flags.DEFINE_string("programs", None, "Run the programs in this folder on JAX.")
SMALL = flags.DEFINE_bool("small", False, "Use shapes that a CPU can run, to check the values.")
TORCH = flags.DEFINE_bool("torch", True, "Compare with PyTorch, if it is installed.")
flags.mark_flags_as_mutual_exclusive([EXPORT, PROGRAMS])

_LARGE = Shape(793_471, 1024), Shape(256_000, 2304)
_SMALL = Shape(7001, 32, 256, 8, 16), Shape(40_003, 48, 256, 8, 16)
# bfloat16 keeps 8 bits, so one rounding is off by up to 0.4%.
_TOLERANCE = 0.02
_CALLS_IN_A_TURN, _TURNS = 5, 20  # Several calls at once hide the time to launch one.


class Contender:
    """A program with its inputs on the device, whose values have been checked."""

    def __init__(self, name: str, case: Case, runtime: Any) -> None:
        self._runtime, self._program = runtime, runtime.load(case)
        arrays = gpu_cases.make_inputs(case.shape)
        self._inputs = {key: runtime.put(arrays[key]) for key in case.input_names}
        runtime.wait(self._call())
        memory = runtime.memory(case, self._call)
        facts = [] if memory is None else [f"{memory / 2**20:,.0f} MiB beyond its inputs"]
        if case.program != "matmuls":
            facts.append(f"largest relative error {self._check(name, case):.4f}")
        print(f"  {name}: {', '.join(facts) or 'ready'}", flush=True)

    def _call(self, **replaced: Any) -> list[Any]:
        return self._program(*(self._inputs | replaced).values())

    def _check(self, name: str, case: Case) -> float:
        results = self._call(weights=self._runtime.put(gpu_cases.checked_weights(case.shape)))
        get = getattr(self._runtime, "get", np.asarray)
        errors = gpu_cases.errors(case, [get(result) for result in results])
        if not all(error <= _TOLERANCE for error in errors.values()):
            sys.exit(f"Error: {name} differs from float64 NumPy. Relative errors: {errors}.")
        return max(errors.values())

    def __call__(self) -> None:
        for _ in range(_CALLS_IN_A_TURN - 1):
            self._call()
        self._runtime.wait(self._call())


def comparisons() -> dict[Shape, list[tuple[str, str]]]:
    """For each shape, the pairs of contenders."""
    most_classes, widest = _SMALL if SMALL.value else _LARGE
    baselines = "dense", "torch eager", "torch.compile"
    return {
        most_classes: [("sampled", "matmuls")],
        widest: [*((x, "sampled") for x in baselines), *(("exact", x) for x in baselines)],
    }


def own_cases() -> list[Case]:
    names = {(x, shape) for shape, pairs in comparisons().items() for pair in pairs for x in pair}
    return [Case(name, shape) for name, shape in names if not name.startswith("torch")]


def start_runtime() -> Any:
    """The imports are here since a host has one framework or the other."""
    if PROGRAMS.value is None:
        import compiled_programs

        return compiled_programs.TensorFlowRuntime()
    directory = pathlib.Path(PROGRAMS.value)
    for path in sorted(directory / case.file_name for case in own_cases()):
        if not path.exists():
            sys.exit(f"Error: there is no {path}. Run --export first, with the same --small.")
    import jax_runtime

    return jax_runtime.JaxRuntime(directory)


def export(directory: pathlib.Path) -> None:
    import compiled_programs

    try:
        compiled_programs.export(own_cases(), directory)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: --export needs a writable folder and a recent TensorFlow: {error}")
    print(f"Wrote {len(own_cases())} programs to {directory}.")


def start_torch(on_gpu: bool) -> dict[str, Any]:
    """PyTorch's runtimes by the names of its contenders, if it can use the same device."""
    if TORCH.value and importlib.util.find_spec("torch"):
        import torch_runtime

        if torch_runtime.has_gpu() or not on_gpu:
            modes = {"torch eager": False, "torch.compile": True}
            runtimes = {x: torch_runtime.TorchRuntime(on_gpu, modes[x]) for x in modes}
            print(f"Baselines: {runtimes['torch eager'].label}")
            return runtimes
    print("Without PyTorch on this device, its comparisons are left out.")
    return {}


def run(shape: Shape, pairs: list[tuple[str, str]], runtime: Any, torch: dict[str, Any]) -> None:
    @functools.cache
    def contender(name: str) -> Contender:
        if name in torch:
            return Contender(name, Case("dense", shape), torch[name])
        return Contender(name, Case(name, shape), runtime)

    print(shape)
    for pair in pairs:
        title = " / ".join(pair)
        if timing.ONLY.value in title and (torch or "torch" not in title):
            *times, ratio = timing.compare(list(map(contender, pair)), timing.scaled(_TURNS))
            timing.show(title, [*(time / _CALLS_IN_A_TURN for time in times), ratio])


def main(arguments: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if arguments[1:]:
        raise app.UsageError(f"Unexpected argument {arguments[1]!r}. Use --export or --programs.")
    timing.check_only(" / ".join(pair) for pairs in comparisons().values() for pair in pairs)
    if not importlib.util.find_spec("tensorflow" if PROGRAMS.value is None else "jax"):
        sys.exit("Error: --programs needs JAX, and everything else needs TensorFlow.")
    if EXPORT.value:
        export(pathlib.Path(EXPORT.value))
        return
    runtime = start_runtime()
    if not (runtime.on_gpu or SMALL.value):
        sys.exit("Error: there is no GPU. Pass --small to check the programs on the CPU.")
    print(runtime.label)
    torch = start_torch(runtime.on_gpu)
    for shape, pairs in comparisons().items():
        run(shape, pairs, runtime, torch)


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
