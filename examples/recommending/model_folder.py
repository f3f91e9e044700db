"""A trained recommender on disk: the Keras model, its export, and the items' names."""

import json
import pathlib
import tempfile
import zipfile

import keras

from recommending import sasrec  # noqa: F401  It registers the layers that a file names.
from recommending.catalogue import Catalogue
from sampled_seq_loss import SequenceModel
from text_data import files
from text_data.errors import InputError

_MODEL, _EXPORT, _ITEMS = "model.keras", "served", "items.json"


def check_replaceable(folder: pathlib.Path) -> None:
    """Fails now, rather than after the training, unless `save` may take the folder's place."""
    files.check_writable(folder.parent, "--model_dir")
    files.check_writable(folder, "--model_dir")
    if others := sorted({x.name for x in folder.iterdir()} - {_MODEL, _EXPORT, _ITEMS}):
        raise InputError(f"--model_dir must be new or hold only a model. {folder} has {others[0]}.")


def save(folder: pathlib.Path, model: SequenceModel, catalogue: Catalogue, k: int) -> None:
    """Replaces an earlier model only with a complete one. The optimiser's state is left out."""
    model = SequenceModel(model.body, model.head, seen=model.seen)
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            (new := pathlib.Path(work, "new")).mkdir()
            model.save(new / _MODEL)
            model.recommender(k).export(new / _EXPORT, verbose=False)
            (new / _ITEMS).write_text(json.dumps([None, *catalogue.names]))
            check_replaceable(folder)
            folder.rename(pathlib.Path(work, "old"))
            new.rename(folder)
    except OSError as error:
        raise InputError(f"Cannot save to {folder}: {error}") from None


def load(folder: pathlib.Path) -> tuple[SequenceModel, Catalogue]:
    try:
        names = json.loads((folder / _ITEMS).read_text())[1:]
        return keras.saving.load_model(folder / _MODEL), Catalogue(names)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read a model in {folder}: {error}. Make one with --train."
        ) from None
