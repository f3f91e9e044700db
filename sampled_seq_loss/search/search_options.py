"""The arguments of `decode` that steer the search, validated."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.checks import (
    as_tensor,
    as_whole_numbers,
    is_number,
    require_bool,
    require_int,
    require_number,
)
from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.types import Flag, Size, TensorLike

_MAX_LENGTH, _MAX_WIDTH, _MAX_NGRAM = 100_000, 4096, 100


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """How the next id is chosen, as the caller passed it."""

    beam_width: int
    length_penalty: float
    sample: bool
    top_k: int | None
    no_repeat: bool
    no_repeat_ngram: int | None

    def __post_init__(self) -> None:
        require_int("beam_width", self.beam_width, 1, _MAX_WIDTH)
        penalty = self.length_penalty
        require_number("length_penalty", penalty, "from -10 to 10", lambda x: abs(x) <= 10)
        require_bool("sample", self.sample)
        if self.sample and self.beam_width > 1:
            raise ValueError(
                f"With sample=True, `beam_width` must be 1. Received: {self.beam_width}. For "
                "several samples, repeat the rows."
            )
        if self.top_k is not None:
            require_int("top_k", self.top_k, 1, tf.int32.max)
            if not self.sample:
                raise ValueError(
                    f"`top_k` needs sample=True. Received: top_k={self.top_k} without it."
                )
        require_bool("no_repeat", self.no_repeat)
        if self.no_repeat_ngram is not None:
            require_int("no_repeat_ngram", self.no_repeat_ngram, 1, _MAX_NGRAM)
            if self.no_repeat:
                raise ValueError("Pass either `no_repeat` or `no_repeat_ngram`. Received: both.")

    @property
    def width(self) -> int:
        """W, as a Python int."""
        return int(self.beam_width)

    @property
    def ngram(self) -> int:
        """The length of the shortest run that must not repeat, or 0."""
        return 1 if self.no_repeat else int(self.no_repeat_ngram or 0)


def read_start_ids(start_ids: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[B]` int32 ids, and flags for the invalid ones."""
    given = as_tensor("start_ids", start_ids)
    if given.shape.rank != 1:
        raise ValueError(
            f"`start_ids` must be [B]. Received: shape {given.shape}. To continue a prompt, pass "
            "its last id, with the state from the ids before it."
        )
    ids, invalid = as_whole_numbers("start_ids", given, tf.constant(tf.int32.max))
    message = "`start_ids` must be whole numbers, 0 or more. Received: {id} at row {row}."
    return ids, fail_if(invalid, message, id=given)


def read_max_length(max_length: Size) -> tuple[Size, Flag]:
    """T, and a flag for an invalid one."""
    if is_number(max_length) or max_length is None:
        return require_int("max_length", max_length, 1, _MAX_LENGTH), False
    given = as_tensor("max_length", max_length)
    rule = f"`max_length` must be an int or a scalar integer tensor, from 1 to {_MAX_LENGTH}."
    if given.shape.rank or not given.dtype.is_integer:
        raise ValueError(f"{rule} Received: {given.dtype.name} of shape {given.shape}.")
    wide = tf.cast(given, tf.int64)
    bad = fail_if((wide < 1) | (wide > _MAX_LENGTH), rule + " Received: {value}.", value=wide)
    return tf.cast(tf.clip_by_value(wide, 1, _MAX_LENGTH), tf.int32), bad
