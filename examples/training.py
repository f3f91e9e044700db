"""What the text examples share: flags, batching, timing, and the loop that saves and resumes."""

import abc
import contextlib
import hashlib
import io
import json
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tqdm
from absl import app, flags, logging

import corpus
import sampled_seq_loss
from checkpoints import Checkpoint

TRAIN = flags.DEFINE_string("train", None, "The training file: UTF-8, gzipped if it ends in .gz.")
VALID = flags.DEFINE_string("valid", None, "The validation file. By default, a part of --train.")
TOKENIZED = flags.DEFINE_bool("tokenized", False, "Split the text at white space only.")
LOSS = flags.DEFINE_enum("loss", "sampled", ["sampled", "full"], "The training loss.")
NUM_SAMPLED = flags.DEFINE_integer("num_sampled", 1024, "Negatives in a step.", lower_bound=1)
HIDDEN_SIZE = flags.DEFINE_integer("hidden_size", 256, "The model's width.", 2, 8192)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Sequences in a step.", lower_bound=1)
OPTIMIZER = flags.DEFINE_enum("optimizer", "row_adam", ["row_adam", "adam"], "Ours, or Keras's.")
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-3, "The optimiser's rate.", 0, 1)
EPOCHS = flags.DEFINE_integer("epochs", 1, "Epochs in all, earlier runs included.", lower_bound=0)
STEPS = flags.DEFINE_integer("steps", None, "Stop sooner, at this step.", lower_bound=0)
SEED = flags.DEFINE_integer("seed", 0, "Seeds weights, batches and negatives.", 0, 2**31 - 1)
CHECKPOINT_DIR = flags.DEFINE_string(
    "checkpoint_dir", None, "Where to save and resume. By default, runs/PROGRAM-LOSS."
)

flags.register_validator(LEARNING_RATE, math.isfinite, "must be a number")

_SECONDS_BETWEEN_SAVES = 120
_UNTIMED_STEPS = 3  # They trace the step; `fit` does so again when it meets a second length.


class Trainer(abc.ABC):
    """Feeds batches to a subclass's steps, and times them."""

    def __init__(self, examples: Sequence[corpus.Example], loss: str, **clipping: Any) -> None:
        keras.utils.set_random_seed(SEED.value)
        self.examples, self.loss = examples, loss
        kind = sampled_seq_loss.RowAdam if OPTIMIZER.value == "row_adam" else keras.optimizers.Adam
        self.optimizer = kind(LEARNING_RATE.value, **clipping)
        self.steps_per_epoch = math.ceil(len(examples) / BATCH_SIZE.value)
        self.timed_tokens, self.timed_seconds = 0, 0.0
        self._steps_taken = 0

    @property
    @abc.abstractmethod
    def weights(self) -> list[keras.Variable]:
        """The model's variables, for the checkpoint."""

    @abc.abstractmethod
    def take_steps(self, batches: list[corpus.Batch], after_step: Callable[[float], bool]) -> None:
        """Trains on each batch and passes its loss to `after_step`, which returns True to stop."""

    @abc.abstractmethod
    def perplexity(self, batches: list[corpus.Batch]) -> float:
        """Exact and weighted by token. Words that training never saw are not scored."""

    @property
    def step(self) -> int:
        return int(self.optimizer.iterations.numpy())

    @property
    def tokens_per_second(self) -> float:
        """Real target tokens over the time of whole steps."""
        return self.timed_tokens / self.timed_seconds if self.timed_seconds else math.nan

    def validate(self, examples: Sequence[corpus.Example]) -> float:
        return self.perplexity(list(corpus.batches(examples, BATCH_SIZE.value, 0)))

    def train_epoch(self, after_step: Callable[[float], bool]) -> None:
        """Trains to the end of the current epoch, or until `after_step(loss)` returns True."""
        epoch, done = divmod(self.step, self.steps_per_epoch)
        batches = list(corpus.batches(self.examples, BATCH_SIZE.value, [SEED.value, epoch], done))
        sizes = (int(np.count_nonzero(batch[-1][:, 1:])) for batch in batches)
        start = time.perf_counter()

        def timed(loss: float) -> bool:
            nonlocal start
            tokens, self._steps_taken = next(sizes), self._steps_taken + 1
            if self._steps_taken > _UNTIMED_STEPS:
                self.timed_seconds += time.perf_counter() - start
                self.timed_tokens += tokens
            if not math.isfinite(loss):
                raise corpus.InputError(
                    f"The loss is {loss} at step {self.step}. Lower --learning_rate."
                )
            stop = after_step(loss)
            start = time.perf_counter()
            return stop

        self.take_steps(batches, timed)


def progress_bar(description: str, **options: Any) -> tqdm.tqdm:
    """In a log file the bar is redrawn seldom."""
    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm.tqdm(desc=description, mininterval=interval, maxinterval=interval, **options)


def show_step(bar: tqdm.tqdm, trainer: Trainer, loss: float) -> None:
    bar.set_postfix_str(f"{trainer.loss} loss {loss:.2f}{_speed(trainer)}", refresh=False)
    bar.update()


def _speed(trainer: Trainer) -> str:
    return f", {trainer.tokens_per_second:,.0f} tokens/s" if trainer.timed_tokens else ""


def read_splits(read: Callable[[str], list[Any]]) -> tuple[list[Any], list[Any]]:
    """The items of `--train`, and those of `--valid` or else a held-out part."""
    items = read(TRAIN.value)
    return (items, read(VALID.value)) if VALID.value else corpus.hold_out(items)


def describe(train: Sequence[corpus.Example], valid: Sequence[corpus.Example], types: int) -> None:
    """Prints the size of the data."""
    tokens = [sum(len(example[-1]) - 1 for example in part) for part in (train, valid)]
    unknown = sum(example[-1].count(corpus.UNKNOWN) for example in valid)
    print(f"Training: {len(train):,} sequences, {tokens[0]:,} target tokens, V={types:,}")
    print(f"Validation: {tokens[1]:,} tokens; {unknown:,} are unknown words, and not scored")
    if types <= NUM_SAMPLED.value:
        print(f"V is within --num_sampled={NUM_SAMPLED.value}, so the sampled loss is the full one")


def resume_and_train(
    program: str,
    trainer: Trainer,
    valid: Sequence[corpus.Example],
    vocabularies: Sequence[corpus.Vocabulary],
    data_flag: flags.FlagHolder,
) -> None:
    """Resumes, trains to `--epochs` or `--steps`, saves, and reports the perplexity.

    `data_flag` is the program's own flag that a resumed run must not change.
    """
    fixed = (HIDDEN_SIZE, BATCH_SIZE, OPTIMIZER, SEED, TOKENIZED, data_flag)
    directory = CHECKPOINT_DIR.value or f"runs/{program}-{trainer.loss}"
    settings = {
        **{f"--{flag.name}": flag.value for flag in fixed},
        "training text": hashlib.sha256(json.dumps(trainer.examples).encode()).hexdigest(),
        "vocabulary": [vocabulary.words for vocabulary in vocabularies],
    }
    variables = [*trainer.weights, *trainer.optimizer.variables]
    checkpoint = Checkpoint(directory, variables, settings)
    if checkpoint.restore():
        trainer.optimizer.learning_rate = LEARNING_RATE.value
        print(f"Resumed from {directory} at step {trainer.step}")

    last = EPOCHS.value * trainer.steps_per_epoch
    last = last if STEPS.value is None else min(last, STEPS.value)
    while True:
        epoch = trainer.step // trainer.steps_per_epoch + 1
        if trainer.step < last:
            _train_to(min(last, epoch * trainer.steps_per_epoch), epoch, trainer, checkpoint)
        result = f"exact validation perplexity {trainer.validate(valid):.2f}{_speed(trainer)}"
        print(f"Step {trainer.step}: {result}", flush=True)
        if trainer.step >= last:
            return


def _train_to(stop: int, epoch: int, trainer: Trainer, checkpoint: Checkpoint) -> None:
    checkpoint.check_writable()
    first, saved_at = (epoch - 1) * trainer.steps_per_epoch, time.monotonic()
    steps = {"total": stop - first, "initial": trainer.step - first}

    def after_step(loss: float) -> bool:
        nonlocal saved_at
        show_step(bar, trainer, loss)
        if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            checkpoint.save()
            saved_at = time.monotonic()
        return bool(received) or trainer.step >= stop

    with _deferred_signals() as received, progress_bar(f"Epoch {epoch}", **steps) as bar:
        trainer.train_epoch(after_step)
        checkpoint.save()
    if received:
        sys.exit(f"Interrupted and saved at step {trainer.step}. Rerun to resume.")


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and `kill`, so that neither cuts a step or a save short."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run(main: Callable[[], None]) -> None:
    """Parses the flags and runs `main`."""

    def guarded(arguments: list[str]) -> None:
        if arguments[1:]:
            raise app.UsageError(f"Unexpected argument {arguments[1]!r}. Pass files with --train.")
        logging.set_verbosity(logging.WARNING)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Samples may be in any script.
        try:
            main()
        except corpus.InputError as error:
            sys.exit(f"Error: {error}")
        except KeyboardInterrupt:
            sys.exit("Interrupted.")

    app.run(guarded)
