"""What a way of training must provide, and the batching and timing that it gets."""

import abc
import math
import time
from collections.abc import Callable, Sequence

import keras
import numpy as np

import sampled_seq_loss
from text_data import batching
from text_data.batching import Batch, Example
from text_data.errors import InputError
from text_training import options
from text_training.options import LossName

AfterStep = Callable[[float], bool]  # Takes a step's loss, and returns True to stop.

_UNTIMED_STEPS = 3  # They trace and optimise the step, and warm up the caches.


class Trainer(abc.ABC):
    """Feeds batches to a subclass's steps, and times them."""

    def __init__(
        self,
        examples: Sequence[Example],
        loss: LossName,
        *,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        keras.utils.set_random_seed(options.SEED.value)
        self.examples, self.loss = examples, loss
        optimizers = {"row_adam": sampled_seq_loss.RowAdam, "adam": keras.optimizers.Adam}
        self.optimizer = optimizers[options.OPTIMIZER.value](
            options.LEARNING_RATE.value, clipnorm=clipnorm, global_clipnorm=global_clipnorm
        )
        self.steps_per_epoch = math.ceil(len(examples) / options.BATCH_SIZE.value)
        self.timed_tokens, self.timed_seconds = 0, 0.0
        self._steps_taken = 0

    @property
    @abc.abstractmethod
    def weights(self) -> list[keras.Variable]:
        """The model's variables, for the checkpoint."""

    @abc.abstractmethod
    def take_steps(self, batches: list[Batch], after_step: AfterStep) -> None:
        """Trains on each batch and passes its loss to `after_step`, until that returns True."""

    @abc.abstractmethod
    def perplexity(self, batches: list[Batch]) -> float:
        """Exact and weighted by token. Words that training never saw are not scored."""

    @property
    def step(self) -> int:
        return int(self.optimizer.iterations.numpy())

    @property
    def tokens_per_second(self) -> float:
        """Real target tokens over the time of whole steps."""
        return self.timed_tokens / self.timed_seconds if self.timed_seconds else math.nan

    def validate(self, examples: Sequence[Example]) -> float:
        return self.perplexity(list(batching.batches(examples, options.BATCH_SIZE.value, 0)))

    def train_epoch(self, after_step: AfterStep) -> None:
        """Trains to the end of the current epoch, or until `after_step(loss)` returns True."""
        epoch, done = divmod(self.step, self.steps_per_epoch)
        seed = [options.SEED.value, epoch]
        batches = list(batching.batches(self.examples, options.BATCH_SIZE.value, seed, skip=done))
        sizes = (int(np.count_nonzero(batch[-1][:, 1:])) for batch in batches)
        start = time.perf_counter()

        def timed(loss: float) -> bool:
            nonlocal start
            tokens, self._steps_taken = next(sizes), self._steps_taken + 1
            if self._steps_taken > _UNTIMED_STEPS:
                self.timed_seconds += time.perf_counter() - start
                self.timed_tokens += tokens
            if not math.isfinite(loss):
                raise InputError(f"The loss is {loss} at step {self.step}. Lower --learning_rate.")
            stop = after_step(loss)
            start = time.perf_counter()
            return stop

        self.take_steps(batches, timed)
