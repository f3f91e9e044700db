"""The source of Python's standard library: a text with a large vocabulary that everyone has."""

import pathlib
import sysconfig
import tokenize

from text_data import files
from text_data.files import Words

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_VALID_LINES = 1000


def read_splits() -> tuple[list[Words], list[Words]]:
    """Training lines, and validation lines from other files."""
    root, modules = pathlib.Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        if _SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                modules.append([words for line in file if (words := files.tokenize(line))])
    train, valid = ([line for lines in part for line in lines] for part in files.hold_out(modules))
    return train, valid[:: len(valid) // _VALID_LINES + 1]
