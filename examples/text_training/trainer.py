"""What a way of training must provide, and the batching and timing that it gets."""

import abc
import functools
import math
import time
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tqdm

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
        max_tokens: int | None,
        schedule: keras.optimizers.schedules.LearningRateSchedule | None = None,
        *,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        """Without `max_tokens` a batch has `--batch_size` rows."""
        keras.utils.set_random_seed(options.SEED.value)
        self.examples, self.loss, self.max_tokens = examples, loss, max_tokens
        self._schedule, self._epoch = schedule, functools.lru_cache(1)(self._batch_epoch)
        optimizers = {"row_adam": sampled_seq_loss.RowAdam, "adam": keras.optimizers.Adam}
        self.optimizer = optimizers[options.OPTIMIZER.value](
            schedule or options.LEARNING_RATE.value,
            clipnorm=clipnorm,
            global_clipnorm=global_clipnorm,
        )
        self.steps_per_epoch = len(self._epoch(0))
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
        return self.perplexity(self._batch(examples, 0))

    def reset_learning_rate(self) -> None:
        """A constant rate is among the optimiser's variables, which a checkpoint overwrites."""
        if self._schedule is None:
            self.optimizer.learning_rate = options.LEARNING_RATE.value

    def describe_speed(self) -> str:
        """The end of a line. It is empty until a step has been timed."""
        speed = f", {self.tokens_per_second:,.0f} tokens/s, {self.timed_seconds:.0f} s in steps"
        return speed if self.timed_tokens else ""

    def show_step(self, bar: tqdm.tqdm, loss: float) -> None:
        bar.set_postfix_str(f"{self.loss} loss {loss:.2f}{self.describe_speed()}", refresh=False)
        bar.update()

    def _batch(self, examples: Sequence[Example], seed: int | Sequence[int]) -> list[Batch]:
        if self.max_tokens is None:
            return list(batching.batches(examples, options.BATCH_SIZE.value, seed))
        return batching.batches_by_tokens(examples, self.max_tokens, seed)

    def _batch_epoch(self, epoch: int) -> list[Batch]:
        return self._batch(self.examples, [options.SEED.value, epoch])

    def train_epoch(self, after_step: AfterStep) -> None:
        """Trains to the end of the current epoch, or until `after_step(loss)` returns True."""
        epoch, done = divmod(self.step, self.steps_per_epoch)
        batches = self._epoch(epoch)[done:]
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
