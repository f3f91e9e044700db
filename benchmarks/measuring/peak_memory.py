"""How far a step raises the resident memory of a process, on Linux."""

import concurrent.futures
import multiprocessing
import pathlib
import re
from collections.abc import Callable
from typing import TypeVar

from measuring.timing import Contender

_Job = TypeVar("_Job")


def first_step_mib(build: Callable[[], Contender]) -> float:
    """The peak during the first call of `build()`'s result, over the memory just before it.

    It runs in a new process, where no earlier step has left memory to reuse. So `build` must be
    something that `pickle` can send.
    """
    return _in_new_process(_measure, build)


def whole_run_mib(run: Contender) -> float:
    """The peak of a new process that does nothing but call `run`."""
    return _in_new_process(_measure_whole, run)


def _in_new_process(measure: Callable[[_Job], float], job: _Job) -> float:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, job).result()


def _measure_whole(run: Contender) -> float:
    run()
    return _status_mib("VmHWM")


def _measure(build: Callable[[], Contender]) -> float:
    step = build()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the recorded peak.
    before = _status_mib("VmRSS")
    step()
    return _status_mib("VmHWM") - before


def _status_mib(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024
