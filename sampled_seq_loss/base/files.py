"""Writing over files that must survive a failure."""

import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike, placeholder: bool = False) -> Iterator[str]:
    """Gives another path to write to. Only if the block succeeds do its files move to `path`.

    The block may write a file, a folder, or several files side by side. Whatever else is in those
    places stays. A `placeholder` is an empty file there, for a writer that asks before it replaces.
    """
    if "://" in str(path):  # A remote store takes each file whole or not at all.
        yield str(path)
        return
    target = pathlib.Path(path).absolute()
    # A rename cannot leave its file system, and a folder may be the root of one.
    beside = next(x for x in (target.resolve(), *target.resolve().parents) if x.is_dir())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as folder:
        partial = pathlib.Path(folder, target.name)
        if placeholder:
            partial.touch()
        yield str(partial)
        if placeholder and not partial.stat().st_size:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        for written in sorted(pathlib.Path(folder).rglob("*")):
            place = (target.parent / written.relative_to(folder)).resolve()
            if written.is_dir():
                place.mkdir(exist_ok=True)
                continue
            if place.exists():
                shutil.copymode(place, written)
            written.replace(place)
