"""Runs a program so that a fault in its input, or Ctrl-C, ends it without a traceback."""

import io
import sys
from collections.abc import Callable

from absl import app, logging

from text_data.errors import InputError


def run(main: Callable[[], None]) -> None:
    """Parses the flags and runs `main`."""

    def guarded(arguments: list[str]) -> None:
        if arguments[1:]:
            raise app.UsageError(f"Unexpected argument {arguments[1]!r}. Pass files with --train.")
        logging.set_verbosity(logging.WARNING)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Samples may be in any script.
        try:
            main()
        except InputError as error:
            sys.exit(f"Error: {error}")
        except KeyboardInterrupt:
            sys.exit("Interrupted.")

    app.run(guarded)
