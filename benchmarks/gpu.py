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

from absl import app, flags, logging

from gpu_suite.cases import Case, Shape
from gpu_suite.checked_program import CALLS_IN_A_TURN, CheckedProgram
from gpu_suite.runtime import Runtime
from measuring import timing

EXPORT = flags.DEFINE_string("export", None, "Write the programs to this folder, and stop.")
PROGRAMS = flags.DEFINE_string("programs", None, "Run the programs in this folder on JAX.")
SMALL = flags.DEFINE_bool("small", False, "Use shapes that a CPU can run, to check the values.")
flags.mark_flags_as_mutual_exclusive([EXPORT, PROGRAMS])

_LARGE = Shape(793_471, 1024), Shape(256_000, 2304)
_SMALL = Shape(7001, 32, 256, 8, 16), Shape(40_003, 48, 256, 8, 16)
_TURNS = 20


def comparisons() -> dict[Shape, list[tuple[str, str]]]:
    """For each shape, the pairs of contenders."""
    most_classes, widest = _SMALL if SMALL.value else _LARGE
    baselines = "dense", "torch eager", "torch.compile"
    return {
        most_classes: [("sampled", "matmuls")],
        widest: [
            *((x, ours) for ours in ("sampled", "guided") for x in baselines),
            *(("exact", x) for x in baselines),
        ],
    }


def own_cases() -> list[Case]:
    names = {(x, shape) for shape, pairs in comparisons().items() for pair in pairs for x in pair}
    return [Case(name, shape) for name, shape in names if not name.startswith("torch")]


def start_runtime() -> Runtime:
    """The imports are here since a host has one framework or the other."""
    if PROGRAMS.value is None:
        from gpu_suite import tensorflow_runtime

        return tensorflow_runtime.TensorFlowRuntime()
    directory = pathlib.Path(PROGRAMS.value)
    for path in sorted(directory / case.file_name for case in own_cases()):
        if not path.exists():
            sys.exit(f"Error: there is no {path}. Run --export first, with the same --small.")
    from gpu_suite import jax_runtime

    return jax_runtime.JaxRuntime(directory)


def export(directory: pathlib.Path) -> None:
    from gpu_suite import programs

    try:
        programs.export(own_cases(), directory)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: --export needs a writable folder and a recent TensorFlow: {error}")
    print(f"Wrote {len(own_cases())} programs to {directory}.")


def start_torch(on_gpu: bool) -> dict[str, Runtime]:
    """PyTorch's runtimes by the names of its contenders, if it can use the same device."""
    if timing.with_torch():
        from gpu_suite import torch_runtime

        if torch_runtime.has_gpu() or not on_gpu:
            modes = {"torch eager": False, "torch.compile": True}
            runtimes: dict[str, Runtime] = {
                x: torch_runtime.TorchRuntime(on_gpu, modes[x]) for x in modes
            }
            print(f"Baselines: {runtimes['torch eager'].label}")
            return runtimes
    print("Without PyTorch on this device, its comparisons are left out.")
    return {}


def run(
    shape: Shape, pairs: list[tuple[str, str]], runtime: Runtime, torch: dict[str, Runtime]
) -> None:
    @functools.cache
    def contender(name: str) -> CheckedProgram:
        if name in torch:
            return CheckedProgram(name, Case("dense", shape), torch[name])
        return CheckedProgram(name, Case(name, shape), runtime)

    print(shape)
    for pair in pairs:
        title = " / ".join(pair)
        if timing.is_selected(title) and (torch or "torch" not in title):
            first, second, ratio = timing.compare(list(map(contender, pair)), timing.scaled(_TURNS))
            per_call = timing.Medians(first / CALLS_IN_A_TURN, second / CALLS_IN_A_TURN, ratio)
            timing.show(title, per_call)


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
