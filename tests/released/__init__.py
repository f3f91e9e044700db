"""What each release saved and offered, in a folder named for its version.

Never edit a release's files: they stand for those that users already have.

`models`, `programs` and `signatures` say what is recorded, and `write` records a new release.
"""

import pathlib

FOLDER = pathlib.Path(__file__).parent
RELEASES = sorted(FOLDER.glob("[0-9]*"))


def name_of(path):
    """A test's id, such as `0.1.0-learned.keras`."""
    return "-".join(path.relative_to(FOLDER).parts)
