"""The best classes of each query, or a draw from its softmax, in one pass over the blocks."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, poison, require_positive_int, size_of
from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.base.seeds import other_seed, uniform
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.packing import read_hidden
from sampled_seq_loss.batch.sequences import is_ragged, to_grid
from sampled_seq_loss.projection.logits import exponentiate, read_scoring
from sampled_seq_loss.projection.table import read_table
from sampled_seq_loss.sampling.mixing import EMPTY
from sampled_seq_loss.search.choices import Block, Choices, read_choices

# Selection is slow for each number, and a maximum fast. So it looks into the best chunks only.
_CHUNK = 32


class TopK(NamedTuple):
    """As the result of `tf.math.top_k`."""

    values: Any
    indices: Any


class Found(NamedTuple):
    """`[N, K]` picks, with minus infinity and the id -1 where the classes have run out."""

    logits: tf.Tensor
    ids: tf.Tensor
    log_total: tf.Tensor  # [N], or just the peak if that was not wanted; NaN if any logit is


@without_autograph
def top_k(
    hidden: Any,
    embeddings: Any,
    bias: Any = None,
    *,
    k: int,
    exclude: Any = None,
    shortlist: Any = None,
    num_frequent: int = 0,
    similarity: str = "dot",
) -> TopK:
    """The `k` classes with the highest `similarity(hidden, embeddings[c]) + bias[c]`, exactly.

    The classes are visited in blocks, so the `[N, V]` logits never exist.

    Args:
        hidden: `[B, H]`, or `[B, T, H]`, dense or ragged.
        embeddings: `[V, H]`, as for the losses.
        bias: `[V]`, or None.
        k: How many classes, from 1 to V.
        exclude: `[K]` or `[B, K]` ids to leave out, ragged or filled up with -1.
        shortlist: `[K]`, `[B, K]` or `[B, J, K]` ids to choose from, in the same forms.
        num_frequent: The ids below this are on every shortlist, at less cost than listing them.
        similarity: `"dot"` or `"cosine"`.

    Returns:
        `(values, indices)`, each `[B, k]` or `[B, T, k]`, best first and without a gradient. Of
        equal values the lower id comes first. Where the classes run out, they are minus infinity
        and -1. If any logit of a query is NaN, all are NaN and -1.

    >>> table = [[0.1], [0.7], [0.4], [0.9]]
    >>> top_k(tf.ones([2, 1]), table, k=2, exclude=[[3], [-1]]).indices.numpy().tolist()
    [[1, 2], [3, 1]]
    """
    require_positive_int("k", k)
    hidden = read_hidden(hidden)[0]
    table = read_table(embeddings, bias, hidden)
    if k > table.vocab_size:
        raise ValueError(f"`k` must be at most V={table.vocab_size}. Received: {k}.")
    scoring = read_scoring(hidden.dtype, table.dtype, similarity, 1.0)
    if shortlist is not None and hidden.shape.rank == 3:
        shape = as_tensor("shortlist", shortlist, ragged=True).shape
        if shape.rank == 3:
            raise ValueError(
                "With `hidden` of [B, T, H], `shortlist` must be [K] or [B, K], for all steps. "
                f"Received: shape {shape}. For a list at each step, flatten both to B * T rows."
            )
    states, lengths = to_grid(hidden[:, None] if hidden.shape.rank == 2 else hidden)
    lists = {"exclude": exclude, "shortlist": shortlist, "num_frequent": num_frequent}
    choices = read_choices(table, scoring, states, **lists)
    found = best(choices, states, None, int(k), with_total=False)

    shape = [size_of(states, 0), size_of(states, 1), int(k)]
    bad = tf.reshape(tf.math.is_nan(found.log_total), [*shape[:2], 1]) | choices.bad[:, None, None]
    values = poison(tf.reshape(found.logits, shape), bad)
    results = values, tf.where(bad, EMPTY, tf.reshape(found.ids, shape))
    if is_ragged(hidden):
        return TopK(*(tf.RaggedTensor.from_tensor(x, lengths) for x in results))
    return TopK(*(x[:, 0] if hidden.shape.rank == 2 else x for x in results))


def best(choices: Choices, hidden: tf.Tensor, banned: Any, k: int, with_total: bool) -> Found:
    """The `k` highest logits of each query. See `Choices.fold` for the arguments."""

    def visit(block: Block, logits: Any, ids: Any, peak: Any, mass: Any) -> tuple[Any, ...]:
        values, columns, block_peak = _contenders(block.logits, logits[:, -1:], k)
        logits, places = tf.math.top_k(tf.concat([logits, values], 1), k)
        ids = tf.gather(tf.concat([ids, block.ids_of(columns)], 1), places, batch_dims=1)
        new_peak = tf.maximum(peak, block_peak)
        if with_total:
            with tf.control_dependencies([values]):  # So that the logits can be overwritten.
                masses = tf.exp(block.logits - new_peak[:, None])
            mass = mass * tf.exp(peak - new_peak) + tf.reduce_sum(masses, 1)
        elif in_xla():  # There a maximum may lose a NaN.
            mass = poison(mass, tf.reduce_any(tf.math.is_nan(block.logits), 1))
        return logits, ids, new_peak, mass

    return _found(*choices.fold(hidden, banned, visit, *_nothing(choices, hidden, k)))


def _contenders(logits: tf.Tensor, to_beat: tf.Tensor, k: int) -> tuple[Any, Any, Any]:
    """Some of each row's logits, with its best `k` above `to_beat`; their columns; and its peak."""
    size, width = tf.unstack(tf.shape(logits))
    count = (width - 1) // _CHUNK + 1
    whole = tf.pad(logits, [[0, 0], [0, count * _CHUNK - width]], constant_values=-math.inf)
    chunks = tf.reshape(whole, [size, count, _CHUNK])
    peaks, wanted = tf.reduce_max(chunks, 2), tf.minimum(k, count)
    if not in_xla():
        promising = tf.reduce_sum(tf.cast(peaks > to_beat, tf.int32), 1)
        wanted = tf.clip_by_value(tf.reduce_max(promising), 1, wanted)
    chosen = tf.sort(tf.math.top_k(peaks, wanted).indices)  # Ascending, for the order of ties.
    columns = tf.minimum(chosen[..., None] * _CHUNK + tf.range(_CHUNK), width - 1)
    values, shape = tf.gather(chunks, chosen, batch_dims=1), [size, wanted * _CHUNK]
    return tf.reshape(values, shape), tf.reshape(columns, shape), tf.reduce_max(peaks, 1)


def drawn(choices: Choices, hidden: tf.Tensor, banned: Any, k: int | None, seed: Any) -> Found:
    """One draw for each query from the softmax of its logits, or of the best `k` of them."""
    start = _nothing(choices, hidden, 1)
    if k is not None:
        found = best(choices, hidden, banned, k, with_total=True)
        block = Block(found.logits, lambda columns: tf.gather(found.ids, columns, batch_dims=1))
        return _found(*_draw(block, seed, *start)[1:])._replace(log_total=found.log_total)
    return _found(*choices.fold(hidden, banned, _draw, seed, *start)[1:])


def _draw(block: Block, seed: Any, logit: Any, id_: Any, peak: Any, mass: Any) -> tuple[Any, ...]:
    """Draws from the blocks so far, with the earlier ones' draw standing for all their mass."""
    masses, new_peak = exponentiate(block.logits, at_least=peak)
    earlier = tf.cast(mass * tf.exp(peak - new_peak), tf.float64)[:, None]
    # In float32 the sum would swallow the rare classes.
    sums = tf.cumsum(tf.cast(masses, tf.float64), 1)
    total = earlier + sums[:, -1:]
    target = uniform(tf.shape(total), seed) * total - earlier
    column = tf.reduce_sum(tf.cast(sums[:, :-1] < target, tf.int32), 1, keepdims=True)
    logit = tf.where(target > 0, tf.gather(block.logits, column, batch_dims=1), logit)
    id_ = tf.where(target > 0, block.ids_of(column), id_)
    return other_seed(seed), logit, id_, new_peak, tf.cast(total[:, 0], mass.dtype)


def _nothing(choices: Choices, hidden: tf.Tensor, k: int) -> tuple[tf.Tensor, ...]:
    """The logits, ids, peak and mass before the first block."""
    size, dtype = size_of(hidden, 0) * size_of(hidden, 1), choices.dtype
    logits, zeros = tf.fill([size, k], tf.constant(-math.inf, dtype)), tf.zeros([size], dtype)
    return logits, tf.fill([size, k], EMPTY), zeros + dtype.min, zeros


def _found(logits: tf.Tensor, ids: tf.Tensor, peak: tf.Tensor, mass: tf.Tensor) -> Found:
    # Without any class there is no mass; its log must stay finite.
    log_total = peak + tf.math.log(tf.where(tf.not_equal(mass, 0), mass, 1))
    return Found(logits, tf.where(logits > -math.inf, ids, EMPTY), log_total)
