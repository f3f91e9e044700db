"""Checkpoints that know which run they belong to."""

import json
from typing import Any

import tensorflow as tf

from corpus import InputError

_FORMAT = 1
_SETTINGS_KEY = "settings/.ATTRIBUTES/VARIABLE_VALUE"


class Checkpoints:
    """Saves a model and its optimiser, with the settings and vocabularies that they need.

    TensorFlow points to a new checkpoint only when it is complete, so an interrupted save leaves
    the previous one in use.
    """

    def __init__(self, directory: str, variables: list[Any], settings: dict[str, Any]) -> None:
        self._settings = {"format": _FORMAT, **settings}
        self._directory = directory
        self._checkpoint = tf.train.Checkpoint(
            variables=[variable.value for variable in variables],
            settings=tf.Variable(json.dumps(self._settings)),
        )
        try:
            tf.io.gfile.makedirs(directory)
        except tf.errors.OpError as error:
            raise InputError(f"Cannot use --checkpoint_dir={directory}: {error.message}") from None
        self._manager = tf.train.CheckpointManager(self._checkpoint, directory, max_to_keep=1)

    def restore(self) -> bool:
        """Loads the latest checkpoint, if there is one."""
        path = self._manager.latest_checkpoint
        if path is None:
            return False
        try:
            self._check_settings(json.loads(tf.train.load_variable(path, _SETTINGS_KEY)))
            self._checkpoint.restore(path).assert_consumed()
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"Cannot read the checkpoint {path}: {error}") from None
        return True

    def save(self) -> None:
        self._manager.save()

    def _check_settings(self, saved: dict[str, Any]) -> None:
        for name, value in self._settings.items():
            if saved.get(name) != value:
                values = f" ({saved.get(name)}, not {value})" if isinstance(value, int) else ""
                raise InputError(
                    f"The checkpoint in {self._directory} was made with a different {name}{values}."
                    " Rerun with the same files and flags, or choose another --checkpoint_dir."
                )
