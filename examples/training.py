"""The examples' flags, training step, evaluation and main loop."""

import contextlib
import hashlib
import io
import itertools
import json
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tqdm
from absl import app, flags, logging

import corpus
import sampled_seq_loss
from checkpoints import Checkpoint
from decoder import Decoder

TRAIN = flags.DEFINE_string("train", None, "The training file: UTF-8, gzipped if it ends in .gz.")
VALID = flags.DEFINE_string("valid", None, "The validation file. By default, a part of --train.")
TOKENIZED = flags.DEFINE_bool("tokenized", False, "Split the text at white space only.")
LOSS = flags.DEFINE_enum("loss", "sampled", ["sampled", "full"], "The training loss.")
NUM_SAMPLED = flags.DEFINE_integer("num_sampled", 1024, "Negatives in a step.", lower_bound=1)
HIDDEN_SIZE = flags.DEFINE_integer("hidden_size", 256, "The model's width.", 2, 8192)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Sequences in a step.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-3, "Adam's rate.", 0, 1)
EPOCHS = flags.DEFINE_integer("epochs", 1, "Epochs in all, earlier runs included.", lower_bound=0)
STEPS = flags.DEFINE_integer("steps", None, "Stop sooner, at this step.", lower_bound=0)
SEED = flags.DEFINE_integer("seed", 0, "Seeds weights, batches and negatives.", 0, 2**31 - 1)
CHECKPOINT_DIR = flags.DEFINE_string(
    "checkpoint_dir", None, "Where to save and resume. By default, runs/PROGRAM-LOSS."
)

flags.register_validator(LEARNING_RATE, math.isfinite, "must be a number")

_SECONDS_BETWEEN_SAVES = 120


class Trainer:
    """Trains a new model with the sampled or the full loss."""

    def __init__(
        self, make_model: Callable[[], Decoder], examples: Sequence[corpus.Example], loss: str
    ) -> None:
        keras.utils.set_random_seed(SEED.value)
        self.model, self.examples, self.loss = make_model(), examples, loss
        self.model(tuple(map(tf.constant, corpus.pad(examples[:1]))))
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE.value)
        self.optimizer.build(self.model.trainable_variables)
        self.steps_per_epoch = math.ceil(len(examples) / BATCH_SIZE.value)
        self.timed_tokens, self.timed_seconds = 0, 0.0
        self._warm = False
        # With B and T unknown, one trace serves every batch.
        signature = [tf.TensorSpec([None, None], tf.int32)] * len(examples[0])
        self._step = tf.function(self._step_graph, input_signature=signature)
        self._score = tf.function(self._score_graph, input_signature=signature)

    @property
    def step(self) -> int:
        return int(self.optimizer.iterations.numpy())

    @property
    def tokens_per_second(self) -> float:
        """Real target tokens over the time of whole steps; the first, which traces, is left out."""
        return self.timed_tokens / self.timed_seconds if self.timed_seconds else math.nan

    def _step_graph(self, *batch: tf.Tensor) -> tf.Tensor:
        *context, target = batch
        variables = self.model.trainable_variables
        with tf.GradientTape() as tape:
            loss = sampled_seq_loss.sampled_softmax_loss(
                target[:, 1:],
                self.model((*context, target[:, :-1])),
                self.model.table,
                self.model.bias,
                num_sampled=NUM_SAMPLED.value,
                ignore_class=corpus.PAD,
                # A seed from the step makes a resumed run draw what an unbroken one would.
                seed=tf.stack([SEED.value, tf.cast(self.optimizer.iterations, tf.int32)]),
                training=self.loss == "sampled",  # False gives the full softmax.
            )
        # The table is also the input embedding, whose gradient repeats rows.
        gradients = sampled_seq_loss.merge_rows(tape.gradient(loss, variables))
        self.optimizer.apply(tf.clip_by_global_norm(gradients, 1.0)[0], variables)
        return loss

    def _score_graph(self, *batch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        *context, target = batch
        labels, hidden = target[:, 1:], self.model((*context, target[:, :-1]))
        known = (labels != corpus.PAD) & (labels != corpus.UNKNOWN)
        total = sampled_seq_loss.full_softmax_loss(
            labels, hidden, self.model.table, self.model.bias, weights=known, reduction="sum"
        )
        return total, tf.math.count_nonzero(known)

    def train(self) -> Iterator[float]:
        """Takes steps from the current one on, for ever, and yields each one's loss."""
        for epoch in itertools.count(self.step // self.steps_per_epoch):
            done = self.step % self.steps_per_epoch
            for batch in corpus.batches(self.examples, BATCH_SIZE.value, [SEED.value, epoch], done):
                start = time.perf_counter()
                loss = float(self._step(*batch))
                if self._warm:
                    self.timed_seconds += time.perf_counter() - start
                    self.timed_tokens += int(np.count_nonzero(batch[-1][:, 1:]))
                self._warm = True
                if not math.isfinite(loss):
                    raise corpus.InputError(
                        f"The loss is {loss} at step {self.step}. Lower --learning_rate."
                    )
                yield loss

    def perplexity(self, examples: Sequence[corpus.Example]) -> float:
        """Exact and weighted by token. Words that training never saw are not scored."""
        scores = [self._score(*batch) for batch in corpus.batches(examples, BATCH_SIZE.value, 0)]
        total, count = np.array(scores, np.float64).sum(0)
        return float(np.exp(total / count))


def progress_bar(description: str, **options: Any) -> tqdm.tqdm:
    """In a log file the bar is redrawn seldom."""
    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm.tqdm(desc=description, mininterval=interval, maxinterval=interval, **options)


def show_speed(bar: tqdm.tqdm, trainer: Trainer, loss: float) -> None:
    bar.set_postfix_str(f"{trainer.loss} loss {loss:.2f}{_speed(trainer)}", refresh=False)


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


def fit(
    program: str,
    trainer: Trainer,
    valid: Sequence[corpus.Example],
    vocabularies: Sequence[corpus.Vocabulary],
    data_flag: flags.FlagHolder,
) -> None:
    """Resumes, trains to `--epochs` or `--steps`, saves, and reports the perplexity.

    `data_flag` is the program's own flag that a resumed run must not change.
    """
    fixed = (HIDDEN_SIZE, BATCH_SIZE, SEED, TOKENIZED, data_flag)
    directory = CHECKPOINT_DIR.value or f"runs/{program}-{trainer.loss}"
    settings = {
        **{f"--{flag.name}": flag.value for flag in fixed},
        "training text": hashlib.sha256(json.dumps(trainer.examples).encode()).hexdigest(),
        "vocabulary": [vocabulary.words for vocabulary in vocabularies],
    }
    variables = [*trainer.model.trainable_variables, *trainer.optimizer.variables]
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
        result = f"exact validation perplexity {trainer.perplexity(valid):.2f}{_speed(trainer)}"
        print(f"Step {trainer.step}: {result}", flush=True)
        if trainer.step >= last:
            return


def _train_to(stop: int, epoch: int, trainer: Trainer, checkpoint: Checkpoint) -> None:
    checkpoint.check_writable()
    first, saved_at = (epoch - 1) * trainer.steps_per_epoch, time.monotonic()
    steps = {"total": stop - first, "initial": trainer.step - first}
    with _deferred_signals() as received, progress_bar(f"Epoch {epoch}", **steps) as bar:
        for loss in itertools.islice(trainer.train(), stop - trainer.step):
            show_speed(bar, trainer, loss)
            bar.update()
            if received:
                break
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                checkpoint.save()
                saved_at = time.monotonic()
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
