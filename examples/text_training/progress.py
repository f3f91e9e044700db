"""The progress bar of a long run."""

import sys
from typing import Any

import tqdm


def progress_bar(
    description: str, total: int | None = None, initial: int = 0, **options: Any
) -> tqdm.tqdm:
    """In a log file the bar is redrawn seldom. `options` are tqdm's."""
    interval = 0.5 if sys.stderr.isatty() else 30
    intervals = {"mininterval": interval, "maxinterval": interval}
    return tqdm.tqdm(desc=description, total=total, initial=initial, **intervals | options)
