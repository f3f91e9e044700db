"""Trains the next-token model with the full and with the sampled softmax, and compares them."""

import math

from text_data.batching import Example
from text_data.vocabulary import Vocabulary
from text_training import options, progress
from text_training.keras_loop import KerasLoop
from text_training.trainer import Trainer


def compare_losses(
    train: list[Example], valid: list[Example], vocabulary: Vocabulary, seconds: float
) -> None:
    """Gives each loss the same time, from the same weights and on the same batches."""
    full = KerasLoop(train, vocabulary, "full", options.max_tokens({}))
    _train(full, "full softmax", seconds)
    rows = [_row(full, "full softmax", valid)]

    sampled = KerasLoop(train, vocabulary, "sampled", options.max_tokens({}))
    _train(sampled, "sampled, same steps", seconds, last_step=full.step)
    if sampled.step >= full.step:  # With a small vocabulary, its time may run out first.
        rows.append(_row(sampled, "sampled, same steps", valid))
    _train(sampled, "sampled, same time", seconds)
    rows.append(_row(sampled, "sampled, same time", valid))

    print(f"\n{'':22}{'steps':>6}{'seconds':>9}{'tokens/s':>10}{'exact perplexity':>18}")
    print("\n".join(rows))


def _train(trainer: Trainer, title: str, seconds: float, last_step: float = math.inf) -> None:
    """Trains until the trainer has used `seconds` in all, or has reached `last_step`."""

    def is_done() -> bool:
        return trainer.step >= last_step or trainer.timed_seconds > seconds

    def after_step(loss: float) -> bool:
        trainer.show_step(bar, loss)
        return is_done()

    with progress.progress_bar(title, initial=trainer.step) as bar:
        while not is_done():
            trainer.train_epoch(after_step)


def _row(trainer: Trainer, title: str, valid: list[Example]) -> str:
    return (
        f"{title:22}{trainer.step:6}{trainer.timed_seconds:9.0f}"
        f"{trainer.tokens_per_second:10,.0f}{trainer.validate(valid):18.1f}"
    )
