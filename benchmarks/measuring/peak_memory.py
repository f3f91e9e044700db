"""How far a step raises the resident memory of a process, on Linux."""

import concurrent.futures
import multiprocessing
import pathlib
import re
from collections.abc import Callable

from measuring.timing import Contender


def first_step_mib(build: Callable[[], Contender]) -> float:
    """The peak during the first call of `build()`'s result, over the memory just before it.

    It runs in a new process, where no earlier step has left memory to reuse. So `build` must be
    something that `pickle` can send.
    """
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, build).result()


def _measure(build: Callable[[], Contender]) -> float:
    step = build()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the recorded peak.
    before = _status_mib("VmRSS")
    step()
    return _status_mib("VmHWM") - before


def _status_mib(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024
