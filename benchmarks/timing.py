"""Interleaved timing. It imports no framework."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from absl import app, flags

ONLY = flags.DEFINE_string("only", "", "Run just the comparisons whose title contains this.")
ROUNDS = flags.DEFINE_float("rounds", 1.0, "Scales the number of timed rounds.", lower_bound=0)


def check_only(titles: Iterable[str]) -> None:
    """Refuses an `--only` that would run nothing."""
    known = list(titles)
    if not any(ONLY.value in title for title in known):
        raise app.UsageError(f"--only must be part of one of {known}. Received: {ONLY.value!r}.")


def scaled(rounds: int) -> int:
    return max(1, round(rounds * ROUNDS.value))


def take_turns(
    contenders: Sequence[Callable[[], Any]], rounds: int, wait: Callable[[], Any] | None = None
) -> list[list[float]]:
    """Each one's milliseconds in each round. A change in the machine's load hits them all."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, record in zip(contenders, times, strict=True):
            start = time.perf_counter()
            contender()
            if wait:
                wait()
            record.append((time.perf_counter() - start) * 1000)
    return times


def compare(
    pair: Sequence[Callable[[], Any]], rounds: int, wait: Callable[[], Any] | None = None
) -> tuple[float, ...]:
    """The median milliseconds of each, and the median of `first / second` over the rounds."""
    return medians(*take_turns(pair, rounds + 1, wait))


def medians(*times: list[float]) -> tuple[float, ...]:
    """The result of `compare`, from the two contenders' times in each round."""
    first_ms, second_ms = (record[1:] for record in times)  # The first round warms up.
    ratios = [a / b for a, b in zip(first_ms, second_ms, strict=True)]
    return tuple(statistics.median(values) for values in (first_ms, second_ms, ratios))


def show(title: str, figures: Sequence[float]) -> None:
    first, second, ratio = figures
    print(f"{title:48}{first:10.2f} ms /{second:9.2f} ms {ratio:8.2f}x", flush=True)
