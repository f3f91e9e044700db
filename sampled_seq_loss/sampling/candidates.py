"""The negatives of one call, from a sampler or from the caller, validated."""

import dataclasses
import math
from typing import Any, NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, as_whole_numbers, refuse, require_size, size_of
from sampled_seq_loss.base.indexing import first_columns
from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.batch.packing import Tokens
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.sampling.groups import AXES, Groups
from sampled_seq_loss.sampling.mixing import EMPTY, join
from sampled_seq_loss.sampling.samplers import Draw, SampleRequest

_PARTS = ("ids", "true_expected_count", "sampled_expected_count")


class _Checked(NamedTuple):
    """A valid draw, whose counts carry no gradient."""

    ids: tf.Tensor  # [G, S], int32; some may be EMPTY
    label_counts: tf.Tensor  # [L]
    counts: tf.Tensor  # [G, S]
    bad: tf.Tensor  # [N], the tokens whose draw was invalid


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Drawn ids with their importance weights.

    Outside XLA the first copy of an id in a draw stands for all copies and the others for none,
    so a label has at most one hit to remove; a single draw has no later copies at all. Under XLA
    finding them would take a sort, so each stands for itself.
    """

    ids: tf.Tensor  # [G, S], int32
    copies: tf.Tensor  # [G, S], how many drawn ids each stands for
    weights: tf.Tensor  # [G, S], copies / expected count
    hits: Any  # [L], the column of each label, or S; under XLA, None
    label_counts: tf.Tensor  # [L], expected counts
    bad: tf.Tensor  # [N], the tokens whose candidates are invalid


def from_sampler(sampler: Any, request: SampleRequest, tokens: Tokens, groups: Groups) -> _Checked:
    """Calls `sampler` and checks its answer."""
    source = "the result of `sampler`"
    ids_shape = [groups.count, request.num_sampled]
    shapes = [ids_shape, [size_of(tokens.labels, 0)], ids_shape]
    draw, misfit = _read_draw(source, sampler(request), shapes, ["[G, S]", "[N]", "[G, S]"])
    with tf.control_dependencies([misfit]):
        ids = tf.ensure_shape(draw[0], [tf.get_static_value(groups.count), request.num_sampled])
        draw = ids, *draw[1:]
        return _validate(source, draw, misfit, tokens, groups, request.vocab_size, EMPTY)


def from_values(
    sampled_values: Any,
    negatives: str,
    num_sampled: int,
    vocab_size: int,
    tokens: Tokens,
    groups: Groups,
) -> _Checked:
    """Picks the packed tokens' share of `sampled_values`."""
    source = "`sampled_values`"
    grid = [tokens.batch_size, tokens.num_steps]
    axes = [axis for axis in AXES[negatives] if axis == 0 or not tokens.one_step]
    ids_shape = [*(grid[axis] for axis in axes), num_sampled]
    layout = "[" + "".join("BT"[axis] + ", " for axis in axes) + "S]"
    layouts = [f"{layout} for negatives={negatives!r}", "[B, T]", layout]
    if tokens.shares is not None:
        grid, layouts[1] = [*grid, size_of(tokens.shares, 1)], "[B, T, K]"
    if isinstance(sampled_values, tuple | list) and len(sampled_values) == len(_PARTS):
        ids, label_counts, counts = sampled_values
        label_counts = as_tensor(_PARTS[1], label_counts, ragged=True)
        sampled_values = ids, tokens.as_grid(label_counts), counts
    draw, misfit = _read_draw(source, sampled_values, [ids_shape, grid, ids_shape], layouts)
    ids, label_counts, counts = draw
    with tf.control_dependencies([misfit]):
        flat_shape = [math.prod(ids_shape[:-1]), num_sampled]
        ids, counts = (tf.gather(tf.reshape(x, flat_shape), groups.cells) for x in (ids, counts))
        draw = ids, tf.reshape(tokens.pick(label_counts), [-1]), counts
    return _validate(source, draw, misfit, tokens, groups, vocab_size, None)


def nothing(tokens: Tokens, groups: Groups) -> _Checked:
    """A draw of one empty place, which corrects no label."""
    ids, dtype = tf.fill([groups.count, 1], EMPTY), tokens.hidden.dtype
    label_counts, counts = (tf.ones_like(x, dtype) for x in (tokens.labels, ids))
    return _Checked(ids, label_counts, counts, tf.zeros_like(tokens.real))


def with_certain(
    draw: _Checked, certain: tf.Tensor, bad: tf.Tensor, tokens: Tokens, groups: Groups
) -> _Checked:
    """Adds the `[G, K]` `certain` ids to the draw, each with a count of 1."""
    ids, is_certain = join(certain, draw.ids, tokens.labels, tokens.per_label(groups.of_token))
    counts = tf.concat([tf.ones_like(certain, draw.counts.dtype), draw.counts], 1)
    return _Checked(ids, tf.where(~is_certain, draw.label_counts, 1), counts, draw.bad | bad)


def merge_copies(draw: _Checked, tokens: Tokens, groups: Groups) -> Candidates:
    """The draw in the form that is scored."""
    copies = tf.cast(tf.not_equal(draw.ids, EMPTY), draw.counts.dtype)
    weights, hits = copies / draw.counts, None
    # An empty place repeats an id of its draw, so that it touches no other row.
    ids = tf.where(copies > 0, draw.ids, tf.maximum(tf.reduce_max(draw.ids, 1, keepdims=True), 0))
    if not in_xla():
        firsts, hits = first_columns(ids, tokens.labels, tokens.per_label(groups.of_token))
        width = size_of(ids, 1)
        targets = firsts + tf.range(groups.count)[:, None] * width
        copies, weights = (
            tf.reshape(tf.math.unsorted_segment_sum(x, targets, tf.size(ids)), tf.shape(ids))
            for x in (copies, weights)
        )
        if groups.slots is None:
            # With nothing to line up with, the later copies can go.
            is_first = tf.equal(firsts[0], tf.range(width))
            hits = tf.gather(tf.cumsum(tf.pad(tf.cast(is_first, tf.int32), [[1, 0]])), hits)
            kept = tf.where(is_first)[:, 0]
            ids, copies, weights = (tf.gather(x[0], kept)[None] for x in (ids, copies, weights))
    return Candidates(ids, copies, weights, hits, draw.label_counts, draw.bad & tokens.real)


def _read_draw(
    source: str, draw: Any, shapes: list[list[Any]], layouts: list[str]
) -> tuple[Draw, tf.Tensor]:
    """The three parts as tensors, and a flag for wrong sizes."""
    if not isinstance(draw, tuple | list) or len(draw) != len(_PARTS):
        found = f"{len(draw)} items" if isinstance(draw, tuple | list) else type(draw).__name__
        raise TypeError(f"Expected ({', '.join(_PARTS)}) in {source}. Received: {found}.")
    ids, label_counts, counts = (as_tensor(n, part) for n, part in zip(_PARTS, draw, strict=True))
    misfit = tf.constant(False)
    for name, part, shape, layout in zip(
        _PARTS, (ids, label_counts, counts), shapes, layouts, strict=True
    ):
        rule = f"In {source}, {name} must be {layout}"
        if part.shape.rank != len(shape):
            raise ValueError(f"{rule}. Received: shape {part.shape}.")
        for axis, size in enumerate(shape):
            message = f"{rule}, with {{size}} on axis {axis}. Received: {{actual}}."
            misfit |= require_size(size_of(part, axis), [size], message, size=size)
    return (ids, label_counts, counts), misfit


def _validate(
    source: str,
    draw: Draw,
    misfit: tf.Tensor,
    tokens: Tokens,
    groups: Groups,
    vocab_size: int,
    empty: int | None,
) -> _Checked:
    given_ids, label_counts, counts = draw
    ids, not_an_id = as_whole_numbers("ids", given_ids, vocab_size)
    counts, bad_counts = _usable(counts, tokens.hidden.dtype)
    usable_label_counts, bad_label_counts = _usable(label_counts, tokens.hidden.dtype)
    invalid = not_an_id | bad_counts
    if empty is not None:
        is_empty = is_ignored(given_ids, empty)
        ids, invalid = tf.where(is_empty, EMPTY, ids), invalid & ~is_empty
    bad_groups = refuse(
        invalid,
        f"In {source}, ids must be in [0, V) with V={vocab_size} and have positive, finite "
        "expected counts. Received: id {id} with count {count}, as sample {step} of draw {row}.",
        id=given_ids,
        count=draw[2],
        row=groups.cells[:, None],
    )
    bad_tokens = tokens.refuse(
        bad_label_counts,
        f"In {source}, true_expected_count must be positive and finite. Received: {{count}} for "
        "id {id} at row {row}, step {step}.",
        id=tokens.labels,
        count=label_counts,
    )
    bad = misfit | bad_tokens | tf.gather(tf.reduce_any(bad_groups, 1), groups.of_token)
    return _Checked(ids, usable_label_counts, counts, bad)


def _usable(counts: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """Expected counts with 1 for each invalid one, which may be padding, and where those are."""
    counts = tf.stop_gradient(tf.cast(counts, dtype))
    valid = tf.math.is_finite(counts) & (counts > 0)
    return tf.where(valid, counts, 1), ~valid
