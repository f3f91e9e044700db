"""Predicting, saving and exporting, for the library's Keras models."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import keras

from sampled_seq_loss.base.private_apis import SignatureHook
from sampled_seq_loss.base.types import Nested
from sampled_seq_loss.models.findings import Logs, StepFunction
from sampled_seq_loss.models.model_inputs import Specs
from sampled_seq_loss.models.tower import Tower


class Serving(SignatureHook, keras.Model):
    """A model that runs its tower over all ids once for a whole pass, and not for each batch."""

    predict_function: StepFunction

    @property
    def _tower(self) -> Tower | None:
        raise NotImplementedError

    def _serving_signature(self) -> list[Specs]:
        raise NotImplementedError

    def _catch_up(self, quickly: bool = False) -> None:
        """Takes over weights that were written elsewhere, before they are used."""

    def predict_on_batch(self, x: Nested) -> Nested:
        self._catch_up(quickly=True)
        return super().predict_on_batch(x)

    def predict(self, *args: Any, **kwargs: Any) -> Nested:
        self._catch_up()
        with self._keeping_rows():
            return super().predict(*args, **kwargs)

    def make_predict_function(self, force: bool = False) -> None:
        if force or self.predict_function is None:
            super().make_predict_function(True)
            self.predict_function = self._on_kept_rows(self.predict_function)

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Saves the model as Keras does. One that cannot be saved leaves an old file intact."""
        # Keras empties the old file before it finds out that, say, a sampler has no config.
        keras.saving.serialize_keras_object(self)
        return super().save(*args, **kwargs)

    def export(
        self,
        filepath: str | os.PathLike[str],
        *args: Any,
        input_signature: Sequence[Specs] | None = None,
        **kwargs: Any,
    ) -> None:
        """Exports as Keras does. The default signature has the inputs' types, and any length."""
        signature = self._serving_signature() if input_signature is None else input_signature
        self._catch_up()
        with self._reading_rows():
            return super().export(filepath, *args, input_signature=signature, **kwargs)

    def _keeping_rows(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._tower is None else self._tower.keeping()

    def _reading_rows(self) -> contextlib.AbstractContextManager[None]:
        if self._tower is None or not self.built:
            return contextlib.nullcontext()
        return self._tower.reading(self.distribute_strategy)

    def _on_kept_rows(self, function: StepFunction) -> StepFunction:
        """The rows are computed at the first step, when callbacks have swapped their weights in."""

        def run(*args: object) -> Logs:
            with self._reading_rows():
                return function(*args)

        return function if self._tower is None else run
