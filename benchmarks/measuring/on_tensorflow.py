"""Runs comparisons on TensorFlow's devices, and prints a row for each."""

import gc
import platform
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from measuring import timing
from measuring.timing import Contender

# A title, a number of rounds, and a function that builds the two contenders. They are built only
# when their turn comes, since the tables of all rows would not fit in memory together.
Comparison = tuple[str, int, Callable[[], Sequence[Contender]]]


def wait() -> None:
    """On a GPU, TensorFlow's calls return before they are done."""
    if tf.config.list_logical_devices("GPU"):
        tf.test.experimental.sync_devices()


def report(comparisons: Iterable[Comparison]) -> None:
    """Runs and prints the comparisons that `--only` selects."""
    comparisons = list(comparisons)
    timing.check_only(title for title, _, _ in comparisons)
    for title, rounds, build in comparisons:
        if timing.is_selected(title):
            timing.show(title, timing.compare(build(), timing.scaled(rounds), wait))
            gc.collect()  # Traced functions hold their tables in cycles.


def describe_machine() -> str:
    """The versions and devices behind the figures."""
    devices = ", ".join(device.name for device in tf.config.list_logical_devices())
    return f"TensorFlow {tf.__version__}, Python {platform.python_version()}, {devices}"
