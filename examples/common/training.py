"""The callback that shows, times and saves a training, and knows the batches still to come."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from common import program
from common.batches import Epochs, as_dataset
from common.checkpoints import Checkpoint, Settings

# For `compile`. Keras then traces once for all shapes, and calls back only after this many steps.
STEPS_PER_EXECUTION = 8
_SECONDS_BETWEEN_SAVES = 120


class Training(keras.callbacks.Callback):
    """Call `fit` on each dataset of `until`, with this callback."""

    def __init__(self, model: keras.Model, epochs: Epochs) -> None:
        super().__init__()
        self.set_model(model)
        self.epochs, self.settings = epochs, Settings()
        self.checkpoint: Checkpoint | None = None
        self.tokens, self.seconds, self.most_seconds = 0, 0.0, math.inf
        self._is_warm = False

    @property
    def step(self) -> int:
        return int(self.model.optimizer.iterations.numpy())

    def resume(self, checkpoint: Checkpoint, settings: Settings) -> None:
        """Loads the checkpoint if there is one, and from now on saves to it."""
        checkpoint.require(settings)
        self.model.optimizer.build(self.model.trainable_variables)
        if checkpoint.saved:
            checkpoint.load(self.model)
            print(f"Resumed from {checkpoint.folder} at step {self.step}")
        self.epochs.steps = checkpoint.saved.get("steps") or self.epochs.steps
        self.checkpoint, self.settings = checkpoint, settings | {"steps": self.epochs.steps}

    def save(self) -> None:
        if self.checkpoint:
            self.checkpoint.save(self.model, self.settings)
        self._saved_at = time.monotonic()

    def until(self, last_step: int) -> Iterator[tf.data.Dataset]:
        """Each is the rest of an epoch, or in a large corpus of its part."""
        while self.step < last_step and self.seconds < self.most_seconds:
            batches = self.epochs.rest_of_part(self.step)[: last_step - self.step]
            self._sizes = [int(np.count_nonzero(batch[-1][:, 1:])) for batch in batches]
            yield as_dataset(batches)

    def on_train_begin(self, logs: object = None) -> None:
        self._first, self._done, self._exits = self.step, 0, contextlib.ExitStack()
        self._signals = self._exits.enter_context(program.deferred_signals())
        title = f"Epoch {self.step // sum(self.epochs.steps) + 1}"
        self._bar = self._exits.enter_context(program.progress_bar(title, len(self._sizes)))
        self._saved_at = self._start = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        sizes = self._sizes[self._done : self.step - self._first]
        if self._is_warm:  # The first steps are traced and optimised.
            self.tokens += sum(sizes)
            self.seconds += time.monotonic() - self._start
        if not (sizes and math.isfinite(logs["loss"])):
            raise program.InputError(f"The loss diverged at step {self.step}. See --learning_rate.")
        self._done, self._is_warm = self._done + len(sizes), True
        self._bar.set_postfix_str(f"loss {logs['loss']:.2f}{self._speed()}", refresh=False)
        self._bar.update(len(sizes))
        ends = self._signals or self._done == len(self._sizes) or self.seconds > self.most_seconds
        if ends or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()
        if self._signals:
            sys.exit(f"Interrupted{' and saved' * bool(self.checkpoint)} at step {self.step}.")
        if ends:
            self._exits.close()
        self.model.stop_training, self._start = bool(ends), time.monotonic()

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if "val_perplexity" in logs:
            self.report(logs["val_perplexity"])

    def report(self, perplexity: float) -> None:
        print(f"Step {self.step}: exact validation perplexity {perplexity:.2f}{self._speed()}")

    def _speed(self) -> str:
        if not self.seconds:
            return ""
        return f", {self.tokens / self.seconds:,.0f} tokens/s, {self.seconds:.0f} s in steps"
