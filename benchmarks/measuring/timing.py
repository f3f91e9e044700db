"""Times contenders in turns, so that a change in the machine's load hits them all."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from absl import app, flags

ONLY = flags.DEFINE_string("only", "", "Run just the comparisons whose title contains this.")
ROUNDS = flags.DEFINE_float("rounds", 1.0, "Scales the number of timed rounds.", lower_bound=0)
TORCH = flags.DEFINE_bool("torch", True, "Run PyTorch's contenders, if it is installed.")

Contender = Callable[[], object]  # One call is one turn.
# A contender that cannot be called step by step, such as `fit`. It takes a number of steps, and a
# function to call after each.
Loop = Callable[[int, Callable[[], None]], object]


class Medians(NamedTuple):
    """The result of a comparison. `ratio` is the median of each round's `first / second`."""

    first_ms: float
    second_ms: float
    ratio: float


class _Stopwatch:
    """Books the milliseconds since the last lap to one of several contenders."""

    def __init__(self, num_contenders: int) -> None:
        self.times: list[list[float]] = [[] for _ in range(num_contenders)]
        self._last = time.perf_counter()

    def lap(self, contender: int) -> None:
        now = time.perf_counter()
        self.times[contender].append((now - self._last) * 1000)
        self._last = now


def check_only(titles: Iterable[str]) -> None:
    """Rejects an `--only` that would run nothing."""
    known = list(titles)
    if not any(map(is_selected, known)):
        raise app.UsageError(f"--only must be part of one of {known}. Received: {ONLY.value!r}.")


def is_selected(title: str) -> bool:
    return ONLY.value in title


def with_torch() -> bool:
    return TORCH.value and importlib.util.find_spec("torch") is not None


def scaled(rounds: int) -> int:
    """A number of rounds, times `--rounds`."""
    return max(1, round(rounds * ROUNDS.value))


def take_turns(
    contenders: Sequence[Contender], rounds: int, wait: Callable[[], None] | None = None
) -> list[list[float]]:
    """Each contender's milliseconds in each round. `wait` returns when the device is idle."""
    stopwatch = _Stopwatch(len(contenders))
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            contender()
            if wait:
                wait()
            stopwatch.lap(index)
    return stopwatch.times


def compare(
    pair: Sequence[Contender], rounds: int, wait: Callable[[], None] | None = None
) -> Medians:
    """Times two contenders for `rounds` rounds, after one that warms up."""
    return _medians(*take_turns(pair, rounds + 1, wait))


def compare_loop(first: Loop, second: Contender, rounds: int) -> Medians:
    """As `compare`. `second` runs between the loop's steps; all other time counts for the loop."""
    stopwatch = _Stopwatch(2)

    def after_step() -> None:
        stopwatch.lap(0)
        second()
        stopwatch.lap(1)

    first(rounds + 1, after_step)
    return _medians(*stopwatch.times)


def _medians(first_ms: list[float], second_ms: list[float]) -> Medians:
    first_ms, second_ms = first_ms[1:], second_ms[1:]  # The first round warms up.
    ratios = [a / b for a, b in zip(first_ms, second_ms, strict=True)]
    return Medians(*(statistics.median(values) for values in (first_ms, second_ms, ratios)))


def show(title: str, medians: Medians) -> None:
    first, second, ratio = medians
    print(f"{title:48}{first:10.2f} ms /{second:9.2f} ms {ratio:8.2f}x", flush=True)
