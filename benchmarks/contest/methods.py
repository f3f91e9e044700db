"""The ways to train that `quality.py` compares."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np

import sampled_seq_loss

_EVERY_CLASS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to train. With nothing but a title, it is the library's default."""

    title: str
    num_sampled: int | None = None
    sampler: Callable[[np.ndarray], sampled_seq_loss.Sampler] | None = None  # From the counts.
    translations: int = 0  # For each source word, as `likely` classes.
    max_classes: int | None = None  # In a part of the corpus.
    optimizer: Callable[..., keras.Optimizer] = sampled_seq_loss.RowAdam
    stretch: float = 1.0  # Its number of steps, over that of the task.
    is_dense: bool = False  # A plain full softmax, without the library.
    by_rows: bool = False  # Gives the output layer's dense gradient `RowAdam`'s rule for rows.

    @property
    def is_full(self) -> bool:
        return self.is_dense or self.num_sampled == _EVERY_CLASS


def _by_rank(_: np.ndarray) -> sampled_seq_loss.Sampler:
    return sampled_seq_loss.LogUniformSampler()


def _guided(_: np.ndarray) -> sampled_seq_loss.Sampler:
    return sampled_seq_loss.GuidedSampler()


_ADAM = keras.optimizers.Adam
_FULL = Method("Full softmax, Adam", optimizer=_ADAM, is_dense=True)
_STATIC = [Method(f"S={size:,}", size, _by_rank) for size in (1024, 2048, 4096)]
_LONGER = Method("S=1,024, 1.5 times the steps", 1024, _by_rank, stretch=1.5)
_LIKELY = Method("S=1,024 + 16 translations", 1024, _by_rank, translations=16)
_WITH_ADAM = Method("S=4,096, Adam", 4096, _by_rank, optimizer=_ADAM)
# The same model as from `_FULL`, but sooner: a sample of every class is the exact loss.
_EXACT = Method("Full softmax in blocks, Adam", _EVERY_CLASS, optimizer=_ADAM)
_EXACT_BY_ROWS = Method("Full softmax in blocks, RowAdam", _EVERY_CLASS, by_rows=True)
_PARTS = Method("Parts of 4,096 words", 0, max_classes=4096)

DEFAULT = [
    _EXACT_BY_ROWS,
    Method("Default"),
    Method("True counts", sampler=sampled_seq_loss.UnigramSampler),
]
GUIDED = [
    _EXACT_BY_ROWS,
    Method("Guided, S=256, RowAdam", 256, _guided),
    _EXACT,
    Method("Guided, S=256, Adam", 256, _guided, optimizer=_ADAM),
]
SIZES_FOR_TEXT = [_EXACT, *_STATIC[::2], _WITH_ADAM]
SIZES_FOR_PAIRS = [_FULL, *_STATIC, _WITH_ADAM, _LONGER, _LIKELY, _PARTS]
PLOTTED = (_FULL, *_STATIC[::2], _LONGER, _EXACT)
DIAGNOSED = (*_STATIC, _LIKELY)  # These end with a `sampling_report`.
