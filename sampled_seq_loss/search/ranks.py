"""Where each label stands among all classes."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import poison
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.projection.blocks import Blocks, over_blocks
from sampled_seq_loss.projection.inputs import Problem, prepare
from sampled_seq_loss.projection.table import first_ids

# How far two ways to sum a logit may differ, in epsilons of the sum of its terms' sizes.
_ROUNDING = 8


@without_autograph
def label_ranks(
    labels: Any,
    hidden: Any,
    embeddings: Any,
    bias: Any = None,
    *,
    weights: Any = None,
    lengths: Any = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    similarity: str = "dot",
    exclude: Any = None,
) -> Any:
    """Each label's exact rank among the classes that are not excluded, computed in blocks.

    The best class has rank 1. Of logits that are equal up to rounding the lower id comes first.
    The arguments are those of `token_log_probs`, with one label a step.

    Returns:
        Floats shaped like the labels, with infinity at padding. So there `ranks <= k` for recall,
        `1 / ranks` for MRR and `1 / log2(1 + ranks)` for NDCG are all zero.

    >>> table = [[0.1], [0.7], [0.4], [0.9]]
    >>> label_ranks([[1, 2, -1]], tf.ones([1, 3, 1]), table, ignore_class=-1).numpy().tolist()
    [[2.0, 3.0, inf]]
    """
    problem = prepare(
        labels,
        hidden,
        embeddings,
        bias,
        weights=weights,
        lengths=lengths,
        max_tokens=max_tokens,
        ignore_class=ignore_class,
        label_smoothing=0.0,
        similarity=similarity,
        temperature=1.0,
        exclude=exclude,
        several=False,
    )
    tokens = problem.tokens.unweighted()
    ahead, has_nan = _count_ahead(problem)
    bad = tokens.refuse(
        has_nan,
        "`hidden`, `embeddings` and `bias` must give logits that can be ranked. Received: a NaN "
        "for row {row}, step {step}.",
    )
    grid = tokens.unpack(poison(tf.cast(ahead + 1, tokens.hidden.dtype), bad))
    return tokens.like_input(tf.stop_gradient(tf.where(tf.not_equal(grid, 0), grid, math.inf)))


def _count_ahead(problem: Problem) -> tuple[tf.Tensor, tf.Tensor]:
    """How many classes precede each label, and whether any of its token's logits is NaN."""
    tokens, table, scoring = problem.tokens, problem.table, problem.scoring
    dtype, labels = tokens.hidden.dtype, tokens.labels[:, None]
    queries = tf.stop_gradient(scoring.queries(tokens.hidden))
    with tf.control_dependencies([queries]):  # See `allow_shared_reads`.
        rows, bias = table.read(tokens.labels, dtype)
    keys, offsets = scoring.keys(rows), tf.stop_gradient(table.whole_bias(dtype))
    own = tf.stop_gradient(scoring.product(queries[:, None], keys[..., None])[:, 0] + bias[:, None])
    # The blocks sum in another order, and copies of the label's row must still tie with it.
    size = tf.stop_gradient(tf.reduce_sum(tf.abs(queries * keys), 1) + tf.abs(bias))[:, None]
    slack = tf.where(tf.math.is_finite(size), size, 0) * _ROUNDING
    slack *= float(np.finfo(dtype.as_numpy_dtype).eps)
    low, high = own - slack, own + slack

    def add_shard(shard: tf.Tensor, first: int, *sums: tf.Tensor) -> Any:
        blocks = Blocks(first, int(shard.shape[0]), tokens, scoring, problem.exclusion)
        shard_offsets = offsets[first : first + blocks.size]

        def add_block(block: tf.Tensor, ahead: tf.Tensor, nan: tf.Tensor) -> tuple[Any, ...]:
            keys, ids = scoring.keys(blocks.rows(block, shard, dtype)), blocks.ids(block) + first
            logits, dropped = blocks.logits(block, queries, keys, shard_offsets)
            earlier = (logits >= low) & (ids < labels) & ~dropped
            wins = earlier | ((logits > high) & (ids > labels))
            ahead += tf.reduce_sum(tf.cast(wins, tf.int32), 1)
            return ahead, nan | tf.reduce_any(tf.math.is_nan(logits), 1)

        return over_blocks(blocks.count, add_block, *sums)

    sums = tf.zeros_like(tokens.labels), tf.math.is_nan(own[:, 0])
    for shard, first in zip(table.embeddings, first_ids(table.embeddings), strict=True):
        sums = add_shard(tf.stop_gradient(shard), first, *sums)
    return sums
