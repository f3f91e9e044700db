"""A checkpoint that knows which run it belongs to."""

import json
import os
import pathlib
import tempfile
import zipfile
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from text_data.errors import InputError

Settings = Mapping[str, object]  # Values that JSON can hold.

_FORMAT = 1


class Checkpoint:
    """One file with a model's and an optimiser's variables, and the settings that they need."""

    def __init__(
        self, directory: str, variables: Sequence[keras.Variable], settings: Settings
    ) -> None:
        self.path = pathlib.Path(directory).expanduser() / "checkpoint.npz"
        self._variables, self._settings = variables, {"format": _FORMAT, **settings}

    def check_writable(self) -> None:
        """Fails now, rather than after the training."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise InputError(f"Cannot write to --checkpoint_dir: {error}") from None

    def restore(self) -> bool:
        """Loads the checkpoint, if there is one."""
        if not self.path.exists():
            return False
        try:
            with np.load(self.path) as saved:
                self._check_settings(json.loads(saved["settings"].item()))
                for index, variable in enumerate(self._variables):
                    variable.assign(saved[f"arr_{index}"])
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read the checkpoint {self.path}: {error}") from None
        return True

    def save(self) -> None:
        """Replaces the checkpoint only with one that is finite and complete."""
        arrays = [variable.numpy() for variable in self._variables]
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
