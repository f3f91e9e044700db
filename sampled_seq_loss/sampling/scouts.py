"""The default sampler, which asks the model itself which classes are likely.

A few of the batch's tokens, the scouts, get their softmax over the classes. Its mean stands in for
the counts of a `UnigramSampler`. So the sampler keeps no state, and reads nothing into an id.
"""

import dataclasses
import math

import tensorflow as tf

from sampled_seq_loss.base.runtime import Runtime
from sampled_seq_loss.base.seeds import other_seed, uniform
from sampled_seq_loss.base.tensors import drop, size_of
from sampled_seq_loss.batch.picking import pick_evenly
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.sampling.pool import Pool, choose_pool
from sampled_seq_loss.sampling.request import SampleRequest, jitter
from sampled_seq_loss.sampling.valid_draws import ValidDraw

# Up to about here, their product with the table takes little longer than reading it.
_SCOUTS = 16
# Other tokens want classes that no scout does, so this share of the draw is uniform.
_UNIFORM_SHARE = 0.1
# Each round finds further classes that are expected more than once. Any that remain are still
# drawn as often as their counts say.
_ROUNDS = 4


def scouted_draw(request: SampleRequest, tokens: Tokens, projection: Projection) -> ValidDraw:
    """A draw for each group, all from the same scouts."""
    pool = choose_pool(projection.table, tokens, request.num_sampled, other_seed(request.seed, 2))
    shares = tf.cast(_mean_softmax(tokens, projection, pool, other_seed(request.seed)), tf.float64)
    many = 1.0 if pool is None else tf.cast(pool.stands_for, tf.float64)
    each = shares if pool is None else tf.math.divide_no_nan(shares, many)
    flattened = many * tf.sqrt(each * tf.sqrt(each))  # The power 0.75, as with counts.
    masses = tf.math.divide_no_nan(flattened, tf.reduce_sum(flattened) / (1 - _UNIFORM_SHARE))
    masses += many * (_UNIFORM_SHARE / request.vocab_size)

    places, counts = _stratified(masses, jitter(request, request.num_sampled), tokens.runtime)
    ids, label_at = places, tokens.labels
    if pool is not None:
        ids, label_at, counts = tf.gather(pool.ids, places), pool.label_at, counts / many
    label_counts, counts = (
        tf.cast(tf.gather(counts, x), tokens.hidden.dtype) for x in (label_at, places)
    )
    label_counts = tf.where(tokens.real_labels(), label_counts, 1)
    return ValidDraw(ids, label_counts, counts, bad=False, is_full=True)


def _mean_softmax(
    tokens: Tokens, projection: Projection, pool: Pool | None, seed: tf.Tensor
) -> tf.Tensor:
    """The scouts' `[C]` probabilities, up to a factor. They are zero if a scout has a NaN."""
    scorer, runtime = projection.scorer, tokens.runtime
    with runtime.on_host():
        picks = pick_evenly(tokens.real, uniform([_SCOUTS], seed), runtime)
    states = tf.gather(tf.pad(tf.stop_gradient(tokens.hidden), [[0, 1], [0, 0]]), picks.places)
    queries = tf.transpose(tf.stop_gradient(scorer.queries(states)))
    with tf.control_dependencies([queries]):  # See `Runtime.allow_shared_reads`.
        shards, bias = projection.table.glance(None if pool is None else pool.ids, scorer.dtype)
    # With the rows on the left, the CPU does not copy them, and takes half the time.
    products = tf.concat([scorer.product(scorer.keys(rows), queries) for rows in shards], 0)
    corrections = None if pool is None else tf.math.log(tf.cast(pool.stands_for, scorer.dtype))
    logits, _ = scorer.logits(tf.transpose(products), scorer.offsets(bias), corrections=corrections)
    logits = _without_excluded(logits, projection, pool, picks.places)
    weights = tf.cast(picks.run_lengths, logits.dtype)
    shares = tf.stop_gradient(runtime.column_sums(tf.nn.softmax(logits), weights))
    return tf.where(tf.math.is_finite(shares), shares, 0)


def _without_excluded(
    logits: tf.Tensor, projection: Projection, pool: Pool | None, scouts: tf.Tensor
) -> tf.Tensor:
    """Nothing trains an excluded class's logit down, so it might take all the probability."""
    if (exclusion := projection.exclusion) is None:
        return logits
    sets = None
    if exclusion.set_of_query is not None:  # An empty run gets the last token's set, or the first.
        padded = tf.pad(exclusion.set_of_query, [[0, 1]])
        sets = tf.gather(padded, tf.minimum(scouts, tf.maximum(tf.size(padded) - 2, 0)))
    if pool is not None:
        return drop(logits, exclusion.contains(0 if sets is None else sets[:, None], pool.ids))
    of_scouts = dataclasses.replace(exclusion, set_of_query=sets)
    return of_scouts.fill(logits, 0, projection.table.vocab_size, -math.inf)


def _stratified(
    masses: tf.Tensor, offsets: tf.Tensor, runtime: Runtime
) -> tuple[tf.Tensor, tf.Tensor]:
    """`[G, S]` places among the `[C]` masses, from as many random numbers, and each one's count.

    It is the draw of a `StaticSampler`, without the sorting.
    """
    columns = tf.range(size := size_of(offsets, 1), dtype=tf.float64)
    stratum = tf.reduce_sum(masses) / size
    for _ in range(_ROUNDS):
        is_certain = masses > stratum
        ones, rest = tf.cast(is_certain, tf.float64), tf.where(is_certain, 0 * stratum, masses)
        certain = tf.reduce_sum(ones)
        stratum = tf.reduce_sum(rest) / (size - certain)
    firsts = runtime.count_below(tf.cumsum(ones), columns + 1)
    drawn = runtime.count_below(tf.cumsum(rest), (columns - certain + offsets) * stratum)
    places = tf.where(columns < certain, firsts, tf.minimum(drawn, tf.size(masses) - 1))
    return places, ones + rest / stratum
