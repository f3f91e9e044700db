"""Predicting, saving and exporting, for the library's Keras models."""

import contextlib
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras

from sampled_seq_loss.base.files import PathLike, replacing
from sampled_seq_loss.base.private_apis import SignatureHook
from sampled_seq_loss.base.types import Nested
from sampled_seq_loss.layers.kept_table import Callbacks, KeptTable
from sampled_seq_loss.models.model_inputs import Specs


class ServedModel(SignatureHook, keras.Model):
    """A model with a head, whose table it makes once for a whole pass and not for each batch."""

    predict_function: Callable[..., Nested]

    @property
    def _kept_table(self) -> KeptTable:
        raise NotImplementedError

    def _serving_signature(self) -> list[Specs]:
        raise NotImplementedError

    def _reading_table(self) -> contextlib.AbstractContextManager[None]:
        """Around a call that `predict` or `export` makes."""
        if not self.built:
            return contextlib.nullcontext()
        return self._kept_table.reading(self.distribute_strategy)

    def predict(
        self,
        x: Nested,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Nested:
        with self._kept_table.keeping():
            return super().predict(x, batch_size, verbose, steps, self._kept_table.among(callbacks))

    def predict_on_batch(self, x: Nested) -> Nested:
        with self._kept_table.keeping():
            return super().predict_on_batch(x)

    def make_predict_function(self, force: bool = False) -> None:
        if force or self.predict_function is None:
            super().make_predict_function(True)
            function = self.predict_function

            def run(data: Nested) -> Nested:
                with self._reading_table():
                    return function(data)

            self.predict_function = run

    def save(self, filepath: PathLike, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """Saves the model as Keras does. If that fails, an earlier file stays as it was."""
        self._write(super().save, filepath, overwrite, *args, **kwargs)

    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves the weights as Keras does. If that fails, an earlier file stays as it was."""
        self._write(super().save_weights, filepath, overwrite, *args, **kwargs)

    def _write(
        self, write: Callable[..., None], path: PathLike, overwrite: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._kept_table.release()  # One of Keras's callbacks may ask between two steps.
        with replacing(path, placeholder=not overwrite and os.path.exists(path)) as partial:
            write(partial, overwrite, *args, **kwargs)

    def export(
        self,
        filepath: PathLike,
        *args: Any,
        input_signature: Sequence[Specs] | None = None,
        **kwargs: Any,
    ) -> None:
        """Exports as Keras does. The default signature has the inputs' types, and any length.

        If that fails, an earlier export stays as it was.
        """
        signature = self._serving_signature() if input_signature is None else input_signature
        with (
            self._kept_table.keeping(),
            self._reading_table(),
            replacing(filepath) as partial,
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            super().export(partial, *args, input_signature=signature, **kwargs)
        print(printed.getvalue().replace(partial, str(filepath)), end="")
