"""The progress bar of a training run."""

import sys

import tqdm

from text_training.trainer import Trainer


def progress_bar(description: str, total: int | None = None, initial: int = 0) -> tqdm.tqdm:
    """In a log file the bar is redrawn seldom."""
    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm.tqdm(
        desc=description, mininterval=interval, maxinterval=interval, total=total, initial=initial
    )


def show_step(bar: tqdm.tqdm, trainer: Trainer, loss: float) -> None:
    bar.set_postfix_str(f"{trainer.loss} loss {loss:.2f}{speed_suffix(trainer)}", refresh=False)
    bar.update()


def speed_suffix(trainer: Trainer) -> str:
    """Empty until a step has been timed."""
    return f", {trainer.tokens_per_second:,.0f} tokens/s" if trainer.timed_tokens else ""
