"""A checkpoint that knows which run it belongs to."""

import contextlib
import json
import os
import pathlib
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np

from text_data import files
from text_data.errors import InputError

Settings = Mapping[str, object]  # Values that JSON can hold.

_FORMAT = 2
_NAME = "checkpoint.npz"
# What holds for a checkpoint that does not say, as those of 0.1.0 do not.
_IMPLIED: Settings = {"--model": "gru", "--vocabulary": "words"}


def read_settings(directory: str) -> Settings:
    """Those of the checkpoint in `directory`. Without one, they are empty."""
    path = pathlib.Path(directory).expanduser() / _NAME
    if not path.exists():
        return {}
    with _reading(path) as saved:
        return {**_IMPLIED, **json.loads(saved["settings"].item())}


def _arrays_in(saved: Mapping[str, np.ndarray], settings: Settings) -> list[np.ndarray]:
    """Format 1 also held a Transformer's transposed kernel and its fingerprints, before a seed."""
    arrays = [saved[f"arr_{index}"] for index in range(len(saved) - 1)]
    if settings["format"] == 1 and settings["--model"] == "transformer":
        seed = next(index for index, array in enumerate(arrays) if not array.ndim)
        del arrays[seed - 2 : seed]
    return arrays


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with np.load(path) as saved:
            yield saved
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error}") from None


class Checkpoint:
    """One file with a model's and an optimiser's variables, and the settings that they need."""

    def __init__(
        self, directory: str, variables: Callable[[], Sequence[keras.Variable]], settings: Settings
    ) -> None:
        self.path = pathlib.Path(directory).expanduser() / _NAME
        self._variables, self._settings = variables, {"format": _FORMAT, **settings}

    def check_writable(self) -> None:
        """Fails now, rather than after the training."""
        files.check_writable(self.path.parent, "--checkpoint_dir")

    def restore(self) -> bool:
        """Loads the checkpoint, if there is one."""
        if not self.path.exists():
            return False
        settings = read_settings(str(self.path.parent))
        self._check_settings(
            {**settings, "format": _FORMAT} if settings["format"] == 1 else settings
        )
        with _reading(self.path) as saved:
            arrays, variables = _arrays_in(saved, settings), self._variables()
            for variable, array in zip(variables, arrays[: len(variables)], strict=True):
                variable.assign(array)
        return True

    def save(self) -> None:
        """Replaces the checkpoint only with one that is finite and complete."""
        arrays = [variable.numpy() for variable in self._variables()]
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("The weights are not finite, and were not saved. See --learning_rate.")
        partial = self.path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                np.savez(file, *arrays, settings=json.dumps(self._settings).encode())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise InputError(f"Cannot save {self.path}: {error}") from None

    def _check_settings(self, saved: Settings) -> None:
        for name, value in self._settings.items():
            if saved.get(name) != value:
                values = f" ({saved.get(name)}, not {value})" if name.startswith("--") else ""
                raise InputError(
                    f"{self.path} was made with a different {name}{values}. Rerun with the same "
                    "files and flags, or choose another --checkpoint_dir."
                )
