"""The best classes of each query, or a draw from its softmax, in one pass over the blocks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.indexing import count_true
from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.seeds import other_seed, uniform
from sampled_seq_loss.base.tensors import EMPTY
from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.search.choices import Choices, count_queries, is_many

# Selection is slow for each number, and a maximum fast. So it looks into the best chunks only.
_CHUNK = 32


class Picks(NamedTuple):
    """K classes for each of N queries, and the sum over all classes that they were picked from."""

    logits: tf.Tensor  # [N, K], minus infinity where the classes have run out
    ids: tf.Tensor  # [N, K], EMPTY there; int64 during a pass, and then int32
    total: LogSumExp  # Its result is NaN if any logit is.


def best(choices: Choices, hidden: tf.Tensor, k: int, with_total: bool) -> Picks:
    """The `k` highest logits of each query. Without `with_total`, the total only shows a NaN."""
    runtime = choices.projection.runtime

    def visit(block: Block, picks: Picks) -> Picks:
        if is_many(k):  # Nearly every chunk has some of them.
            values, chunks, peaks = block.logits, None, tf.reduce_max(block.logits, 1)
        else:
            values, chunks, peaks = _contenders(block.logits, picks.logits[:, -1:], k, runtime)
        logits, places = tf.math.top_k(tf.concat([picks.logits, values], 1), k)
        places = tf.cast(places, tf.int64)
        new = tf.maximum(places - k, 0)
        if chunks is not None:
            new += (tf.gather(chunks, new // _CHUNK, batch_dims=1) - new // _CHUNK) * _CHUNK
            new = tf.minimum(new, block.stop - block.first - 1)
        new = block.ids_of(new)
        old = tf.gather(picks.ids, tf.minimum(places, k - 1), batch_dims=1)
        ids = tf.where(places < k, old, new)
        if with_total:
            with tf.control_dependencies([values]):  # So that the logits can be overwritten.
                return Picks(logits, ids, picks.total.add(block.logits, peaks))
        peak, mass = picks.total
        if runtime.compiled:  # There a maximum may lose a NaN.
            mass = nan_where(mass, tf.reduce_any(tf.math.is_nan(block.logits), 1))
        return Picks(logits, ids, LogSumExp(tf.maximum(peak, peaks), mass))

    parts = [x.fold(hidden, visit, _no_picks(choices, hidden, k), k) for x in choices.by_device()]
    if len(parts) == 1:
        return _finished(parts[0])
    all_logits, all_ids, totals = zip(*parts, strict=True)
    logits, places = tf.math.top_k(tf.concat(all_logits, 1), k)
    ids = tf.gather(tf.concat(all_ids, 1), places, batch_dims=1)
    return _finished(Picks(logits, ids, LogSumExp.merged(totals)))


def drawn(choices: Choices, hidden: tf.Tensor, k: int | None, seed: tf.Tensor) -> Picks:
    """One draw for each query from the softmax of its logits, or of the best `k` of them."""
    start = _no_picks(choices, hidden, 1)
    if k is not None:
        top = best(choices, hidden, k, with_total=True)
        ids = tf.cast(top.ids, tf.int64)
        picks = _draw(top.logits, lambda at: tf.gather(ids, at, batch_dims=1), start, seed)
        return _finished(picks._replace(total=top.total))

    def visit(block: Block, sums: tuple[Picks, tf.Tensor]) -> tuple[Picks, tf.Tensor]:
        picks, seed = sums
        return _draw(block.logits, block.ids_of, picks, seed), other_seed(seed)

    return _finished(choices.fold(hidden, visit, (start, seed))[0])


def _contenders(
    logits: tf.Tensor, to_beat: tf.Tensor, k: int, runtime: Runtime
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Chunks of each row's logits, with its best `k` above `to_beat`; their numbers; its peak."""
    size, width = tf.unstack(tf.shape(logits))
    count = (width - 1) // _CHUNK + 1
    whole = tf.pad(logits, [[0, 0], [0, count * _CHUNK - width]], constant_values=-math.inf)
    chunks = tf.reshape(whole, [size, count, _CHUNK])
    peaks, wanted = tf.reduce_max(chunks, 2), tf.minimum(k, count)
    if not runtime.prefers_large_ops:
        promising = tf.reduce_sum(tf.cast(peaks > to_beat, tf.int32), 1)
        wanted = tf.clip_by_value(tf.reduce_max(promising), 1, wanted)
    # Ascending, for the order of ties. As floats they sort on any device.
    chosen = tf.cast(tf.sort(tf.cast(tf.math.top_k(peaks, wanted).indices, tf.float32)), tf.int64)
    values = tf.reshape(tf.gather(chunks, chosen, batch_dims=1), [size, wanted * _CHUNK])
    return values, chosen, tf.reduce_max(peaks, 1)


def _draw(
    logits: tf.Tensor, ids_of: Callable[[tf.Tensor], tf.Tensor], earlier: Picks, seed: tf.Tensor
) -> Picks:
    """Draws from the blocks so far, with the earlier ones' draw standing for all their mass."""
    before, masses = earlier.total.rescaled(logits)
    # In float32 the sum would swallow the rare classes.
    earlier_mass = tf.cast(before.mass, tf.float64)[:, None]
    sums = tf.cumsum(tf.cast(masses, tf.float64), 1)
    mass = earlier_mass + sums[:, -1:]
    target = uniform(tf.shape(mass), seed) * mass - earlier_mass
    column = count_true(sums[:, :-1] < target)[:, None]
    return Picks(
        logits=tf.where(target > 0, tf.gather(logits, column, batch_dims=1), earlier.logits),
        ids=tf.where(target > 0, ids_of(column), earlier.ids),
        total=before._replace(mass=tf.cast(mass[:, 0], masses.dtype)),
    )


def _no_picks(choices: Choices, hidden: tf.Tensor, k: int) -> Picks:
    size, dtype = count_queries(hidden), choices.projection.scorer.dtype
    logits = tf.fill([size, k], tf.constant(-math.inf, dtype))
    return Picks(
        logits, tf.fill([size, k], tf.constant(EMPTY, tf.int64)), LogSumExp.empty(size, dtype)
    )


def _finished(picks: Picks) -> Picks:
    return picks._replace(
        ids=tf.cast(tf.where(picks.logits > -math.inf, picks.ids, EMPTY), tf.int32)
    )
