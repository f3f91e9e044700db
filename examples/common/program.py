"""How a program starts, stops and talks to its user."""

import contextlib
import io
import signal
import sys
from collections.abc import Callable, Iterator

import tensorflow as tf
import tqdm
from absl import app, logging


class InputError(Exception):
    """A fault in the user's files or flags."""


def run(main: Callable[[], None]) -> None:
    """Parses the flags and runs `main`. Bad input, or Ctrl-C, ends it without a traceback."""

    def guarded(arguments: list[str]) -> None:
        if arguments[1:]:
            raise app.UsageError(f"Unexpected argument {arguments[1]!r}. See --help.")
        logging.set_verbosity(logging.WARNING)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="\n", line_buffering=True)
        try:
            main()
        except (InputError, OSError, tf.errors.InvalidArgumentError) as error:
            sys.exit(f"Error: {error}")
        except KeyboardInterrupt:
            sys.exit("Interrupted.")

    app.run(guarded)


def note(message: str) -> None:
    """Says something that is no part of the results."""
    print(message, file=sys.stderr)


def progress_bar(title: str, total: int | None = None) -> tqdm.tqdm:
    """It leaves no trace on a terminal, and a line every half minute in a log."""
    pause = 0.5 if sys.stderr.isatty() else 30
    return tqdm.tqdm(None, title, total, False, mininterval=pause, maxinterval=pause, delay=pause)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and `kill`, and acts on them only when the block has ended."""
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    previous = {x: signal.signal(x, lambda number, _: received.append(number)) for x in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
