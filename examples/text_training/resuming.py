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
from text_training.checkpoints import Checkpoint, Settings, read_settings
from text_training.trainer import Trainer

_SECONDS_BETWEEN_SAVES = 120
# A resumed run must have the same values.
_FIXED_FLAGS: tuple[flags.FlagHolder, ...] = (
    options.HIDDEN_SIZE,
    options.OPTIMIZER,
    options.SEED,
    options.TOKENIZED,
)


def directory_of(program: str) -> str:
    return options.CHECKPOINT_DIR.value or f"runs/{program}-{options.LOSS.value}"


def max_tokens_of(program: str) -> int | None:
    """That of the run, whether it is new or resumed."""
    return options.max_tokens(read_settings(directory_of(program)))


def resume_and_train(
    program: str,
    trainer: Trainer,
    valid: Sequence[Example],
    vocabularies: Sequence[Vocabulary],
    own_settings: Settings,
) -> None:
    """Resumes, trains to `--epochs` or `--steps`, saves, and reports the perplexity.

    `own_settings` are the program's further ones, which a resumed run must not change.
    """
    directory = directory_of(program)
    checkpoint = Checkpoint(
        directory,
        lambda: [*trainer.weights, *trainer.optimizer.variables],
        _settings(trainer, vocabularies, own_settings),
    )
    if checkpoint.restore():
        trainer.reset_learning_rate()
        print(f"Resumed from {directory} at step {trainer.step}")

    last = options.EPOCHS.value * trainer.steps_per_epoch
    last = last if options.STEPS.value is None else min(last, options.STEPS.value)
    while True:
        epoch = trainer.step // trainer.steps_per_epoch + 1
        if trainer.step < last:
            _train_to(min(last, epoch * trainer.steps_per_epoch), epoch, trainer, checkpoint)
        result = f"exact validation perplexity {trainer.validate(valid):.2f}"
        print(f"Step {trainer.step}: {result}{trainer.describe_speed()}", flush=True)
        if trainer.step >= last:
            return


def _settings(trainer: Trainer, vocabularies: Sequence[Vocabulary], own: Settings) -> Settings:
    return {
        **own,
        **{f"--{flag.name}": flag.value for flag in _FIXED_FLAGS},
        "--batch_size": None if trainer.max_tokens else options.BATCH_SIZE.value,
        "--max_tokens": trainer.max_tokens,
        "training text": hashlib.sha256(json.dumps(trainer.examples).encode()).hexdigest(),
        "vocabulary": [vocabulary.words for vocabulary in vocabularies],
    }


def _train_to(stop: int, epoch: int, trainer: Trainer, checkpoint: Checkpoint) -> None:
    checkpoint.check_writable()
    first, saved_at = (epoch - 1) * trainer.steps_per_epoch, time.monotonic()

    def after_step(loss: float) -> bool:
        nonlocal saved_at
        trainer.show_step(bar, loss)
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
