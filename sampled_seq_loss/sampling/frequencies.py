"""Label counts as an argument: how they are validated, smoothed and saved."""

import base64
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from sampled_seq_loss.base.types import Config

Floats: TypeAlias = npt.NDArray[np.float64]


def read_counts(counts: npt.ArrayLike) -> Floats:
    """Validated counts, as float64."""
    try:
        values = np.array(counts, np.float64)
    except (TypeError, ValueError, NotImplementedError):
        raise TypeError(
            "`counts` must be an array of numbers, indexed by id and known before tracing. "
            f"Received: a {type(counts).__name__}."
        ) from None
    if values.ndim != 1:
        raise ValueError(f"`counts` must be [V]. Received: shape {values.shape}.")
    invalid = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if invalid.size:
        raise ValueError(
            "`counts` must be finite and not negative. "
            f"Received: {values[invalid[0]]} for id {invalid[0]}."
        )
    if not values.any():
        raise ValueError(f"`counts` must have a positive entry. Received: {values.size} zeros.")
    values.flags.writeable = False
    return values


def require_classes(counts: Floats, vocab_size: int) -> None:
    """Requires a count for each class."""
    if len(counts) != vocab_size:
        raise ValueError(
            f"`counts` must have an entry for each of the V={vocab_size} classes. "
            f"Received: {len(counts)}."
        )


def without_zeros(counts: Floats) -> Floats:
    """A zero becomes half of the smallest positive count, and at most 0.5."""
    return np.maximum(counts, min(counts[counts > 0].min(), 1) / 2)


def extend_counts(counts: Floats, size: int) -> Floats:
    """With the median of the positive counts for each further class."""
    typical = np.median(counts[counts > 0]) if counts.any() else 0.0
    return np.pad(counts, [0, size - len(counts)], constant_values=typical)


def encode_counts(counts: Floats) -> str:
    """For a config. As a list, millions of counts would take Keras long to walk."""
    return base64.b64encode(counts.astype("<f8").tobytes()).decode()


def decode_counts(config: Config) -> Config:
    """`config` with its `counts` as an array again."""
    return config | {"counts": np.frombuffer(base64.b64decode(config["counts"]), "<f8")}
