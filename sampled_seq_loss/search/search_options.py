"""The arguments of `decode` that steer the search, validated."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import (
    as_scalar,
    as_tensor,
    as_whole_numbers,
    is_number,
    require_bool,
    require_int,
    require_number,
)
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.private_apis import unwrap_variable
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.types import Flag, ScalarLike, Size, TensorLike

_MAX_LENGTH, _MAX_WIDTH, _MAX_NGRAM = 100_000, 4096, 100
_MAX_END_IDS, _MAX_PENALTY = 1024, 10


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """How the next id is chosen, as the caller passed it."""

    beam_width: int
    min_length: int
    sample: bool
    top_k: int | None
    no_repeat: bool
    no_repeat_ngram: int | None

    def __post_init__(self) -> None:
        require_int("beam_width", self.beam_width, 1, _MAX_WIDTH)
        require_int("min_length", self.min_length, 0, _MAX_LENGTH)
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


def read_end_ids(end_id: int | Sequence[int] | None, vocab_size: int) -> tuple[int, ...]:
    """The distinct end ids. In a list, -1 is filling."""
    if end_id is None:
        return ()
    if is_number(end_id):
        return (require_int("end_id", end_id, 0, vocab_size - 1),)
    if not isinstance(end_id, Sequence | np.ndarray):
        raise ValueError(f"`end_id` must be an int or a list of ints. Received: {end_id!r}.")
    if (count := end_id.size if isinstance(end_id, np.ndarray) else len(end_id)) > _MAX_END_IDS:
        raise ValueError(f"`end_id` must list at most {_MAX_END_IDS} ids. Received: {count}.")
    if np.ndim(end_id) > 1:
        raise ValueError(f"`end_id` must be one list for all rows. Received: {end_id!r}.")
    ids = {require_int("end_id", x, EMPTY, vocab_size - 1) for x in np.ravel(end_id).tolist()}
    return tuple(sorted(ids - {EMPTY}))


def read_max_length(
    max_length: Size | TensorLike, batch_size: Size
) -> tuple[tf.Tensor, Size, Flag]:
    """The `[B]` limits; the largest, which is T; and flags for invalid ones."""
    if is_number(max_length) or max_length is None:
        longest = require_int("max_length", max_length, 1, _MAX_LENGTH)
        return tf.fill([batch_size], longest), longest, False
    given = as_tensor("max_length", max_length)
    rule = f"`max_length` must be an int, or integers of shape [] or [B], from 1 to {_MAX_LENGTH}."
    if given.shape.rank > 1 or not given.dtype.is_integer:
        raise ValueError(f"{rule} Received: {given.dtype.name} of shape {given.shape}.")
    wide = tf.cast(given, tf.int64)
    bad = fail_if((wide < 1) | (wide > _MAX_LENGTH), rule + " Received: {value}.", value=wide)
    if given.shape.rank:
        message = rule + " Received: {actual} of them for {rows} rows."
        bad |= require_size(size_of(given, 0), [batch_size], message, rows=batch_size)
    with tf.control_dependencies([bad]):
        limits = tf.cast(tf.clip_by_value(wide, 1, _MAX_LENGTH), tf.int32)
    return tf.broadcast_to(limits, [batch_size]), tf.maximum(tf.reduce_max(limits), 1), bad


def read_length_penalty(length_penalty: ScalarLike) -> tuple[tf.Tensor, Flag]:
    """A float64 scalar, and a flag for an invalid one."""
    rule = f"from -{_MAX_PENALTY} to {_MAX_PENALTY}"
    if not tf.is_tensor(unwrap_variable(length_penalty)):
        require_number("length_penalty", length_penalty, rule, lambda x: abs(x) <= _MAX_PENALTY)
        return tf.constant(length_penalty, tf.float64), False
    value = as_scalar("length_penalty", length_penalty, tf.float64)
    message = f"`length_penalty` must be a finite number {rule}. Received: {{value}}."
    return value, fail_if(~(tf.abs(value) <= _MAX_PENALTY), message, value=value)
