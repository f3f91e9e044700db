"""A Keras weights file that also says which run it belongs to."""

import contextlib
import hashlib
import json
import pathlib
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import keras
import numpy as np

from common import folders
from common.batches import Example
from common.program import InputError

Settings = dict[str, Any]  # As JSON gives them.


def digest(examples: Sequence[Example]) -> str:
    rows = [[np.asarray(ids).tolist() for ids in example] for example in examples]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


class Checkpoint:
    """`saved` has the settings of the folder's checkpoint, and is empty if there is none."""

    def __init__(self, folder: str | pathlib.Path) -> None:
        self.folder = pathlib.Path(folder).expanduser()
        self.path, self.saved = self.folder / "checkpoint.weights.h5", Settings()
        self._older = self.folder / "checkpoint.npz"
        self.is_older = self._older.exists() and not self.path.exists()
        with self._reading():
            if self.is_older:  # 0.1.0 had only the GRU on whole words.
                settings = json.loads(np.load(self._older)["settings"].item())
                self.saved = {"--model": "gru", "--vocabulary": "words"} | settings
            elif self.path.exists():
                with h5py.File(self.path) as file:
                    self.saved = json.loads(file["settings"][()])

    def require(self, settings: Settings) -> None:
        """Refuses to go on with a run that had other settings."""
        for name, value in settings.items():
            if (before := self.saved.get(name, value)) != value:
                values = f" ({before}, not {value})" if name.startswith("--") else ""
                raise InputError(
                    f"The checkpoint in {self.folder} was made with a different {name}{values}. "
                    "Rerun with the same files and flags, or choose another folder."
                )

    def load(self, model: keras.Model) -> None:
        """With the optimiser, if the model is compiled."""
        with self._reading():
            if self.is_older:
                return self._migrate(model)
            model.load_weights(self.path)
            with h5py.File(self.path) as file:
                for seed, state in zip(_seeds_of(model), file["seeds"][()], strict=True):
                    seed.assign(state)

    def save(self, model: keras.Model, settings: Settings) -> None:
        if not all(np.isfinite(weight).all() for weight in model.weights):
            raise InputError("The weights are not finite, and were not saved. See --learning_rate.")
        with folders.publishing(self.folder) as new:
            model.save_weights(new / self.path.name)
            with h5py.File(new / self.path.name, "a") as file:
                file["settings"] = json.dumps({"format": 2} | settings)
                file["seeds"] = [seed.numpy() for seed in _seeds_of(model)]

    def _migrate(self, model: keras.Model) -> None:
        """0.1.0 and 0.2.0 listed the model's variables, and then the optimiser's."""
        with np.load(self._older) as file:
            arrays, variables = [file[f"arr_{i}"] for i in range(len(file) - 1)], model.weights
        if (
            self.saved["--model"] == "transformer"
        ):  # A copy of its kernel and a hash precede a seed.
            seed = next(index for index, array in enumerate(arrays) if not array.ndim)
            arrays, variables = arrays[: seed - 2] + arrays[seed:], model.variables
        variables = [*variables, *(model.optimizer.variables if model.compiled else [])]
        for variable, array in zip(variables, arrays[: len(variables)], strict=True):
            variable.assign(array)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read the checkpoint in {self.folder}: {error}") from None


def _seeds_of(model: keras.Model) -> list[keras.Variable]:
    """Keras leaves out the state of dropout, without which a resumed run would differ."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]
