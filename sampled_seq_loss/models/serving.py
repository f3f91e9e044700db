"""Predicting, saving and exporting, for the library's Keras models."""

import contextlib
import inspect
import io
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from sampled_seq_loss.base.files import PathLike, replacing
from sampled_seq_loss.base.private_apis import SignatureHook
from sampled_seq_loss.base.types import Nested
from sampled_seq_loss.layers.kept_table import KeptTable
from sampled_seq_loss.models.model_inputs import Specs

_Result = TypeVar("_Result")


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

    def _keeping_table(self, method: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
        """Calls one of Keras's methods that run steps."""
        call = inspect.signature(method).bind(*args, **kwargs)
        if "callbacks" in call.signature.parameters:
            call.arguments["callbacks"] = self._kept_table.among(call.arguments.get("callbacks"))
        with self._kept_table.keeping():
            return method(*call.args, **call.kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Nested:
        return self._keeping_table(super().predict, *args, **kwargs)

    def predict_on_batch(self, x: Nested) -> Nested:
        return self._keeping_table(super().predict_on_batch, x)

    def make_predict_function(self, force: bool = False) -> None:
        if force or self.predict_function is None:
            super().make_predict_function(True)
            function = self.predict_function

            def run(data: Nested) -> Nested:
                with self._reading_table():
                    return function(data)

            self.predict_function = run

    def rematerialized_call(self, call: _Result, *args: Any, **kwargs: Any) -> _Result:
        """A `RematScope` applies to the user's layers. Around this model it would lose masks."""
        return call

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Saves the model as Keras does. If that fails, an earlier file stays as it was."""
        self._write(super().save, *args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        """Saves the weights as Keras does. If that fails, an earlier file stays as it was."""
        self._write(super().save_weights, *args, **kwargs)

    def _write(
        self,
        write: Callable[..., None],
        filepath: PathLike,
        overwrite: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._kept_table.release()  # One of Keras's callbacks may ask between two steps.
        with replacing(filepath, not overwrite and os.path.exists(filepath)) as partial:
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
