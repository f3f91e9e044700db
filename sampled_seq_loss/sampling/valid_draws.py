"""The ids and expected counts from a sampler or from the caller, validated."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, as_whole_numbers
from sampled_seq_loss.base.guards import fail_if, require_size
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.types import Flag, RaggedLike, Size
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.sampling.groups import AXES, Groups
from sampled_seq_loss.sampling.request import Draw, Sampler, SampleRequest
from sampled_seq_loss.sampling.samplers import LogUniformSampler, UniformSampler, UnigramSampler

_PARTS = ("ids", "true_expected_count", "sampled_expected_count")
# Not their subclasses, which may answer anything.
_VALID_BY_DESIGN = (LogUniformSampler, UniformSampler, UnigramSampler)


class ValidDraw(NamedTuple):
    """A draw for the packed tokens, whose counts carry no gradient."""

    ids: tf.Tensor  # [G, S], int32; some may be EMPTY
    label_counts: tf.Tensor  # [L]
    counts: tf.Tensor  # [G, S]
    bad: Flag  # [N], the tokens whose draw was invalid
    is_full: bool = False  # Whether it is known that no id is EMPTY.


def from_sampler(
    sampler: Sampler, request: SampleRequest, tokens: Tokens, groups: Groups
) -> ValidDraw:
    """Calls `sampler` and checks its answer."""
    if type(sampler) in _VALID_BY_DESIGN:
        with tokens.runtime.on_host():
            ids, *in_float64 = sampler(request)
            label_counts, counts = (tf.cast(x, tokens.hidden.dtype) for x in in_float64)
        return ValidDraw(ids, label_counts, counts, bad=False, is_full=True)
    source = "the result of `sampler`"
    ids_shape = [groups.count, request.num_sampled]
    shapes = [ids_shape, [size_of(tokens.labels, 0)], ids_shape]
    draw, bad_shape = _read_draw(source, sampler(request), shapes, ["[G, S]", "[N]", "[G, S]"])
    with tf.control_dependencies([bad_shape]):
        ids = tf.ensure_shape(draw[0], [tf.get_static_value(groups.count), request.num_sampled])
        draw = ids, *draw[1:]
        return _validate(source, draw, bad_shape, tokens, groups, request.vocab_size)


def from_values(
    sampled_values: Sequence[RaggedLike],
    num_sampled: int,
    vocab_size: int,
    tokens: Tokens,
    groups: Groups,
) -> ValidDraw:
    """Picks the packed tokens' share of `sampled_values`."""
    source = "`sampled_values`"
    grid = [tokens.batch_size, tokens.num_steps]
    axes = [axis for axis in AXES[groups.negatives] if axis == 0 or not tokens.source.one_step]
    ids_shape = [*(grid[axis] for axis in axes), num_sampled]
    layout = "[" + "".join("BT"[axis] + ", " for axis in axes) + "S]"
    layouts = [f"{layout} for negatives={groups.negatives!r}", "[B, T]", layout]
    if tokens.several is not None:
        grid, layouts[1] = [*grid, tokens.several.width], "[B, T, K]"
    if isinstance(sampled_values, tuple | list) and len(sampled_values) == len(_PARTS):
        on_grid = tokens.as_grid(as_tensor(_PARTS[1], sampled_values[1], ragged=True))
        sampled_values = sampled_values[0], on_grid, sampled_values[2]
    draw, bad_shape = _read_draw(source, sampled_values, [ids_shape, grid, ids_shape], layouts)
    ids, label_counts, counts = draw
    with tf.control_dependencies([bad_shape]):
        flat_shape = [math.prod(ids_shape[:-1]), num_sampled]
        ids, counts = (tf.gather(tf.reshape(x, flat_shape), groups.cells) for x in (ids, counts))
        draw = ids, tokens.pick_labels(label_counts), counts
    return _validate(source, draw, bad_shape, tokens, groups, vocab_size)


def empty_draw(tokens: Tokens, groups: Groups) -> ValidDraw:
    """A draw of one empty place, which corrects no label."""
    ids, dtype = tf.fill([groups.count, 1], EMPTY), tokens.hidden.dtype
    label_counts, counts = (tf.ones_like(x, dtype) for x in (tokens.labels, ids))
    return ValidDraw(ids, label_counts, counts, bad=False)


def _read_draw(
    source: str, draw: object, shapes: list[list[Size]], layouts: list[str]
) -> tuple[Draw, tf.Tensor]:
    """The three parts as tensors, and a flag for wrong sizes."""
    if not isinstance(draw, tuple | list) or len(draw) != len(_PARTS):
        found = f"{len(draw)} items" if isinstance(draw, tuple | list) else type(draw).__name__
        raise TypeError(f"Expected ({', '.join(_PARTS)}) in {source}. Received: {found}.")
    ids, label_counts, counts = (as_tensor(n, part) for n, part in zip(_PARTS, draw, strict=True))
    bad_shape = tf.constant(False)
    for name, part, shape, layout in zip(
        _PARTS, (ids, label_counts, counts), shapes, layouts, strict=True
    ):
        rule = f"In {source}, {name} must be {layout}"
        if part.shape.rank != len(shape):
            raise ValueError(f"{rule}. Received: shape {part.shape}.")
        for axis, size in enumerate(shape):
            message = f"{rule}, with {{size}} on axis {axis}. Received: {{actual}}."
            bad_shape |= require_size(size_of(part, axis), [size], message, size=size)
    return (ids, label_counts, counts), bad_shape


def _validate(
    source: str,
    draw: Draw,
    bad_shape: tf.Tensor,
    tokens: Tokens,
    groups: Groups,
    vocab_size: int,
) -> ValidDraw:
    given_ids, label_counts, counts = draw
    ids, not_an_id = as_whole_numbers("ids", given_ids, vocab_size)
    counts, bad_counts = _usable(counts, tokens.hidden.dtype)
    usable_label_counts, bad_label_counts = _usable(label_counts, tokens.hidden.dtype)
    is_empty = is_ignored(given_ids, EMPTY)
    ids, invalid = tf.where(is_empty, EMPTY, ids), (not_an_id | bad_counts) & ~is_empty
    bad_groups = fail_if(
        invalid,
        f"In {source}, ids must be in [0, V) with V={vocab_size} and have positive, finite "
        "expected counts. Received: id {id} with count {count}, as sample {step} of draw {row}.",
        id=given_ids,
        count=draw[2],
        row=groups.cells[:, None],
    )
    bad_tokens = tokens.fail_if(
        bad_label_counts,
        f"In {source}, true_expected_count must be positive and finite. Received: {{count}} for "
        "id {id} at row {row}, step {step}.",
        id=tokens.labels,
        count=label_counts,
    )
    bad = bad_shape | bad_tokens | tf.gather(tf.reduce_any(bad_groups, 1), groups.of_token)
    return ValidDraw(ids, usable_label_counts, counts, bad)


def _usable(counts: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """Expected counts with 1 for each invalid one, which may be padding, and where those are."""
    counts = tf.stop_gradient(tf.cast(counts, dtype))
    valid = tf.math.is_finite(counts) & (counts > 0)
    return tf.where(valid, counts, 1), ~valid
