"""The negatives of one call, from a sampler or from the caller, validated."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from sampled_seq_loss._checks import as_tensor, as_whole_numbers, refuse, require_size, size_of
from sampled_seq_loss._groups import AXES, Groups
from sampled_seq_loss._indexing import distinct
from sampled_seq_loss._internals import in_xla
from sampled_seq_loss._packing import Tokens
from sampled_seq_loss._samplers import Draw, SampleRequest

_PARTS = ("ids", "true_expected_count", "sampled_expected_count")


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Drawn ids with their importance weights, which carry no gradient.

    Outside XLA the first copy of an id in a draw has the weight of all copies and the others have
    none, so a token has at most one hit to remove; a single draw has no later copies at all.
    Under XLA finding them would take a sort, so each keeps its own weight.
    """

    ids: tf.Tensor  # [G, S], int32
    weights: tf.Tensor  # [G, S], copies / expected count
    hits: Any  # [N], the column of the token's own label, or S; under XLA, None
    label_counts: tf.Tensor  # [N], expected counts
    bad: tf.Tensor  # [N], the tokens whose candidates are invalid


def from_sampler(
    sampler: Any, request: SampleRequest, tokens: Tokens, groups: Groups
) -> Candidates:
    """Calls `sampler` and checks its answer."""
    source = "the result of `sampler`"
    ids_shape = [groups.count, request.num_sampled]
    shapes = [ids_shape, [size_of(tokens.labels, 0)], ids_shape]
    draw, misfit = _read_draw(source, sampler(request), shapes, ["[G, S]", "[N]", "[G, S]"])
    with tf.control_dependencies([misfit]):
        ids = tf.ensure_shape(draw[0], [tf.get_static_value(groups.count), request.num_sampled])
        return _validate(source, (ids, *draw[1:]), misfit, tokens, groups, request.vocab_size)


def from_values(
    sampled_values: Any,
    negatives: str,
    num_sampled: int,
    vocab_size: int,
    tokens: Tokens,
    groups: Groups,
) -> Candidates:
    """Picks the packed tokens' share of `sampled_values`."""
    source = "`sampled_values`"
    grid = [tokens.batch_size, tokens.num_steps]
    axes = [axis for axis in AXES[negatives] if axis == 0 or not tokens.one_step]
    ids_shape = [*(grid[axis] for axis in axes), num_sampled]
    layout = "[" + "".join("BT"[axis] + ", " for axis in axes) + "S]"
    layouts = [f"{layout} for negatives={negatives!r}", "[B, T]", layout]
    if isinstance(sampled_values, tuple | list) and len(sampled_values) == len(_PARTS):
        ids, label_counts, counts = sampled_values
        label_counts = as_tensor(_PARTS[1], label_counts, ragged=True)
        sampled_values = ids, tokens.as_grid(label_counts), counts
    draw, misfit = _read_draw(source, sampled_values, [ids_shape, grid, ids_shape], layouts)
    ids, label_counts, counts = draw
    with tf.control_dependencies([misfit]):
        flat_shape = [math.prod(ids_shape[:-1]), num_sampled]
        ids, counts = (tf.gather(tf.reshape(x, flat_shape), groups.cells) for x in (ids, counts))
        draw = ids, tokens.pick(label_counts), counts
    return _validate(source, draw, misfit, tokens, groups, vocab_size)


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
    source: str, draw: Draw, misfit: tf.Tensor, tokens: Tokens, groups: Groups, vocab_size: int
) -> Candidates:
    given_ids, label_counts, counts = draw
    ids, not_an_id = as_whole_numbers("ids", given_ids, vocab_size)
    counts, bad_counts = _usable(counts, tokens.hidden.dtype)
    usable_label_counts, bad_label_counts = _usable(label_counts, tokens.hidden.dtype)
    bad_groups = refuse(
        not_an_id | bad_counts,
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
    if in_xla():
        return Candidates(ids, 1 / counts, None, usable_label_counts, bad & tokens.real)
    weights, hits = _merge_copies(ids, 1 / counts, tokens.labels, groups, vocab_size)
    if groups.slots is None:
        # With nothing to line up with, the later copies can go.
        is_first = weights[0] > 0
        hits = tf.gather(tf.cumsum(tf.pad(tf.cast(is_first, tf.int32), [[1, 0]])), hits)
        firsts = tf.where(is_first)[:, 0]
        ids, weights = tf.gather(ids[0], firsts)[None], tf.gather(weights[0], firsts)[None]
    return Candidates(ids, weights, hits, usable_label_counts, bad & tokens.real)


def _merge_copies(
    ids: tf.Tensor, weights: tf.Tensor, labels: tf.Tensor, groups: Groups, vocab_size: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `weights` and `hits` of `Candidates`."""
    num_sampled, shape = size_of(ids, 1), tf.shape(ids)
    drawn = tf.range(tf.size(ids))
    owners = tf.cast(tf.concat([drawn // num_sampled, groups.of_token], 0), tf.int64)
    keys = owners * vocab_size + tf.cast(tf.concat([tf.reshape(ids, [-1]), labels], 0), tf.int64)
    _, kinds = distinct(keys)
    drawn_kinds, label_kinds = tf.split(kinds, [tf.size(ids), tf.size(labels)])
    first = tf.math.unsorted_segment_min(drawn, drawn_kinds, tf.size(keys))
    merged = tf.scatter_nd(
        tf.gather(first, drawn_kinds)[:, None], tf.reshape(weights, [-1]), tf.shape(drawn)
    )
    # A label that was not drawn gets the minimum of nothing, which is the largest int32.
    hits = tf.minimum(tf.gather(first, label_kinds) - groups.of_token * num_sampled, num_sampled)
    return tf.ensure_shape(tf.reshape(merged, shape), ids.shape), hits


def _usable(counts: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """Expected counts with 1 for each invalid one, which may be padding, and where those are."""
    counts = tf.stop_gradient(tf.cast(counts, dtype))
    valid = tf.math.is_finite(counts) & (counts > 0)
    return tf.where(valid, counts, 1), ~valid
