"""Folders for results. Each has one writer, and a write that fails leaves what was there."""

import contextlib
import functools
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

import filelock
import tensorflow as tf

from common.program import InputError, deferred_signals


def claim(name: str | pathlib.Path) -> pathlib.Path:
    """Makes the folder and keeps other runs out. This fails now, and not after the training."""
    _lock(folder := pathlib.Path(name).expanduser().resolve())
    return folder


@functools.cache  # Which also holds the lock until the program ends.
def _lock(folder: pathlib.Path) -> filelock.BaseFileLock:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (lock := filelock.FileLock(folder / ".lock", timeout=0)).acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is using {folder}. Choose another folder.") from None
    for abandoned in folder.glob(".partial-*"):
        shutil.rmtree(abandoned)
    tempfile.TemporaryFile(dir=folder).close()
    return lock


@contextlib.contextmanager
def publishing(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives an empty folder to fill. Only then do its files replace their namesakes."""
    try:
        # Inside `folder`, since no rename leaves a mount point.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            yield (new := pathlib.Path(name))
            places = {path: folder / path.relative_to(new) for path in sorted(new.rglob("*"))}
            for path in list(places):
                if path.is_dir():
                    places.pop(path).mkdir(exist_ok=True)
                else:
                    with path.open("ab") as file:
                        os.fsync(file.fileno())
            with deferred_signals():
                for path, place in places.items():
                    path.replace(place)
    except (OSError, RuntimeError, tf.errors.OpError) as error:
        raise InputError(f"Cannot save to {folder}: {error}") from None
