"""A text file as windows of a pretrained model's ids."""

import itertools
import pathlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import keras_hub
import numpy as np

from text_data import files
from text_data.batching import Ids
from text_data.errors import InputError

Tokenize = Callable[[list[str]], Sequence[Sequence[int]]]
Loaded = TypeVar("Loaded")

_LINES_AT_A_TIME = 1000
_HELD_OUT_SHARE = 0.02


def load_preset(from_preset: Callable[[str], Loaded], name: str) -> Loaded:
    try:
        return from_preset(str(pathlib.Path(name).expanduser()) if name.startswith("~") else name)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load --model={name}: {error}") from None


def load_tokenizer(model: str) -> Tokenize:
    return load_preset(keras_hub.tokenizers.Tokenizer.from_preset, model)


def read_windows(train: str, valid: str | None, tokenize: Tokenize, size: int) -> tuple[Ids, Ids]:
    """Training and validation rows of `size + 1` ids. They overlap by one, and have no padding."""
    windows = _read(train, tokenize, size)
    if valid:
        return windows, _read(valid, tokenize, size)
    if len(windows) < 2:
        raise InputError("--train has one window, too few to hold some out. Add text, or --valid.")
    held_out = max(round(len(windows) * _HELD_OUT_SHARE), 1)
    return windows[:-held_out], windows[-held_out:]


def _read(path: str, tokenize: Tokenize, size: int) -> Ids:
    lines, parts = (f"{line}\n" for _, line in files.read_lines(path)), [np.zeros(0, np.int32)]
    while some := list(itertools.islice(lines, _LINES_AT_A_TIME)):
        parts += [np.asarray(ids, np.int32) for ids in tokenize(some)]
    ids = np.concatenate(parts)
    if len(ids) <= size:
        raise InputError(f"{path} must have over --window={size} tokens, but has {len(ids)}.")
    return np.lib.stride_tricks.sliding_window_view(ids, size + 1)[::size].copy()
