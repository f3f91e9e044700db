"""A table that is made from other weights, and kept for as long as nothing else can change them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None


class KeptTable:
    """This one keeps nothing. To Keras it is a plain object, so what it holds is not saved."""

    serves_training = False

    def __init__(self) -> None:
        self.is_filled = self.is_read = self._is_keeping = False

    def _fill(self, strategy: tf.distribute.Strategy) -> None:
        """Makes the table from the weights."""

    def _empty(self) -> None:
        """Leaves the weights as the only truth."""

    def among(self, callbacks: Callbacks) -> Callbacks:
        """The user's callbacks, with any that the table needs between them."""
        return callbacks

    def fill(self, strategy: tf.distribute.Strategy) -> None:
        if not self.is_filled:
            self._fill(strategy)
            self.is_filled = True

    def release(self) -> None:
        if self.is_filled:
            self._empty()
            self.is_filled = False

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Around a whole `fit` or the like, whose steps then share one filling."""
        self.release()
        was_keeping, self._is_keeping = self._is_keeping, True
        try:
            yield
        finally:
            self._is_keeping = was_keeping
            self.release()

    @contextlib.contextmanager
    def reading(self, strategy: tf.distribute.Strategy) -> Iterator[None]:
        """Around one step. What runs or is traced inside reads the kept table."""
        self.fill(strategy)
        was_read, self.is_read = self.is_read, True
        try:
            yield
        finally:
            self.is_read = was_read
            if not self._is_keeping:
                self.release()
