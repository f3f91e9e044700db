"""The ways to train that `quality.py` compares."""

import dataclasses
import functools
from collections.abc import Callable

import keras

import sampled_seq_loss
from contest import proposals
from contest.transformer import Transformer

_EVERY_CLASS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to train. Without `num_sampled` it is a plain full softmax."""

    title: str
    num_sampled: int | None = None
    translations: int = 0  # For each source word, as `likely` classes.
    proposal: Callable[[Transformer], proposals.Proposal] | None = None
    max_classes: int | None = None  # In a part of the corpus.
    optimizer: Callable[..., keras.Optimizer] = sampled_seq_loss.RowAdam
    stretch: float = 1.0  # Its number of steps, over that of the task.
    sampler: sampled_seq_loss.Sampler | None = None
    by_rows: bool = False  # Gives the output layer's dense gradient `RowAdam`'s rule for rows.

    @property
    def is_full(self) -> bool:
        return self.num_sampled in (None, _EVERY_CLASS)


_FULL = Method("Full softmax, Adam", optimizer=keras.optimizers.Adam)
_STATIC = [Method(f"S={size:,}", size) for size in (1024, 2048, 4096)]
_LONGER = Method("S=1,024, 1.5 times the steps", 1024, stretch=1.5)
_LIKELY = Method("S=1,024 + 16 translations", 1024, translations=16)
_TWO_PASS = Method(
    "S=1,280 + 768 by two passes", 1280, proposal=functools.partial(proposals.TwoPass, size=768)
)
_WITH_ADAM = Method("S=4,096, Adam", 4096, optimizer=keras.optimizers.Adam)
# The same model as from `_FULL`, but sooner: a sample of every class is the exact loss.
_EXACT = Method("Full softmax in blocks, Adam", _EVERY_CLASS, optimizer=keras.optimizers.Adam)
FOR_TEXT = [_EXACT, *_STATIC[::2], _WITH_ADAM]
FOR_PAIRS = [
    _FULL,
    *_STATIC,
    _WITH_ADAM,
    _LONGER,
    _TWO_PASS,
    Method(
        "S=1,280 + 768 by quantising",
        1280,
        proposal=functools.partial(proposals.Quantised, size=768),
    ),
    _LIKELY,
    Method("Parts of 4,096 words", 0, max_classes=4096),
]
_GUIDED = sampled_seq_loss.GuidedSampler()
# These run with several seeds.
REPEATED_FOR_TEXT = [
    Method("Full softmax in blocks, RowAdam", _EVERY_CLASS, by_rows=True),
    Method("Guided, S=256, RowAdam", 256, sampler=_GUIDED),
    _EXACT,
    Method("Guided, S=256, Adam", 256, optimizer=keras.optimizers.Adam, sampler=_GUIDED),
]
REPEATED_FOR_PAIRS = [*REPEATED_FOR_TEXT, Method("Static, S=2,048, RowAdam", 2048)]
PLOTTED = (_FULL, *_STATIC[::2], _LONGER, _EXACT)
DIAGNOSED = (*_STATIC, _LIKELY)  # These end with a `sampling_report`.
