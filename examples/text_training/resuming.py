"""The loop over epochs, which saves as it goes and continues where an earlier run stopped."""

import contextlib
import hashlib
import json
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from absl import flags

from text_data.batching import Example
from text_data.vocabulary import Vocabulary
from text_training import options, progress
from text_training.checkpoints import Checkpoint, Settings
from text_training.trainer import Trainer

_SECONDS_BETWEEN_SAVES = 120
# A resumed run must have the same values.
_FIXED_FLAGS: tuple[flags.FlagHolder, ...] = (
    options.HIDDEN_SIZE,
    options.BATCH_SIZE,
    options.OPTIMIZER,
    options.SEED,
    options.TOKENIZED,
)


def resume_and_train(
    program: str,
    trainer: Trainer,
    valid: Sequence[Example],
    vocabularies: Sequence[Vocabulary],
    data_flag: flags.FlagHolder,
) -> None:
    """Resumes, trains to `--epochs` or `--steps`, saves, and reports the perplexity.

    `data_flag` is the program's own flag that a resumed run must not change.
    """
    directory = options.CHECKPOINT_DIR.value or f"runs/{program}-{trainer.loss}"
    variables = [*trainer.weights, *trainer.optimizer.variables]
    checkpoint = Checkpoint(directory, variables, _settings(trainer, vocabularies, data_flag))
    if checkpoint.restore():
        trainer.optimizer.learning_rate = options.LEARNING_RATE.value
        print(f"Resumed from {directory} at step {trainer.step}")

    last = options.EPOCHS.value * trainer.steps_per_epoch
    last = last if options.STEPS.value is None else min(last, options.STEPS.value)
    while True:
        epoch = trainer.step // trainer.steps_per_epoch + 1
        if trainer.step < last:
            _train_to(min(last, epoch * trainer.steps_per_epoch), epoch, trainer, checkpoint)
        result = f"exact validation perplexity {trainer.validate(valid):.2f}"
        print(f"Step {trainer.step}: {result}{progress.speed_suffix(trainer)}", flush=True)
        if trainer.step >= last:
            return


def _settings(
    trainer: Trainer, vocabularies: Sequence[Vocabulary], data_flag: flags.FlagHolder
) -> Settings:
    return {
        **{f"--{flag.name}": flag.value for flag in (*_FIXED_FLAGS, data_flag)},
        "training text": hashlib.sha256(json.dumps(trainer.examples).encode()).hexdigest(),
        "vocabulary": [vocabulary.words for vocabulary in vocabularies],
    }


def _train_to(stop: int, epoch: int, trainer: Trainer, checkpoint: Checkpoint) -> None:
    checkpoint.check_writable()
    first, saved_at = (epoch - 1) * trainer.steps_per_epoch, time.monotonic()

    def after_step(loss: float) -> bool:
        nonlocal saved_at
        progress.show_step(bar, trainer, loss)
        if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            checkpoint.save()
            saved_at = time.monotonic()
        return bool(received) or trainer.step >= stop

    with (
        _deferred_signals() as received,
        progress.progress_bar(f"Epoch {epoch}", stop - first, trainer.step - first) as bar,
    ):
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
