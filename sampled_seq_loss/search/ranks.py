"""Where each label stands among all classes."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.indexing import count_true
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    RaggedLike,
    ScalarLike,
    Similarity,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.inputs import OutputLayer, Projection, pack_inputs
from sampled_seq_loss.projection.logits import Scorer
from sampled_seq_loss.projection.spans import Span, on_each

# How far two ways to sum a logit may differ, in epsilons of the sum of its terms' sizes.
_ROUNDING = 8


@without_autograph
def label_ranks(
    labels: RaggedLike,
    hidden: RaggedLike,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    weights: RaggedLike | None = None,
    lengths: TensorLike | None = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
    exclude: RaggedLike | None = None,
) -> DenseOrRagged:
    """Each label's exact rank among the classes that are not excluded, computed in blocks.

    The best class has rank 1. Of logits that are equal up to rounding the lower id comes first.
    In float32, "up to rounding" means within a millionth of the summed sizes of a logit's terms,
    and ranks above 2**24 are themselves rounded.

    Args:
        labels: `[B, T]` ids, dense or ragged; `[B]` for each row's last real step; or `[N]` with
            `hidden` of `[N, H]`.
        hidden: `[B, T, H]`, dense or ragged: the input of the output projection. Its time axis
            may differ from that of `labels` by padding. A Keras mask on it marks padding.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        weights: A scalar, `[B, 1]` or `[B, T]`. Zero or False marks padding; nothing is scaled.
        lengths: `[B]`, the number of real steps in each row. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        max_tokens: The most real tokens that a batch may have. Under XLA the call then pays for
            that many, and not for all `B * T` positions.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.
        exclude: Ids that are not ranked: `[K]` for the batch or `[B, K]` for each row, dense or
            ragged. -1 is padding.

    Returns:
        Floats shaped like the labels, with infinity at padding. So there `ranks <= k` for recall,
        `1 / ranks` for MRR and `1 / log2(1 + ranks)` for NDCG are all zero.

    Raises:
        ValueError: For a bad option or shape.
        TypeError: For a bad type.
        tf.errors.InvalidArgumentError: For a bad value. Under XLA its token's result is NaN.

    Examples:
        >>> table = [[0.1], [0.7], [0.4], [0.9]]
        >>> label_ranks([[1, 2, -1]], tf.ones([1, 3, 1]), table, ignore_class=-1).numpy().tolist()
        [[2.0, 3.0, inf]]
    """
    layer = OutputLayer(embeddings, bias, similarity, temperature, soft_cap)
    padding = Padding(weights, lengths, ignore_class, max_tokens)
    tokens, projection = pack_inputs(labels, hidden, layer, padding, exclude, several=False)
    ahead, has_nan = _count_ahead(tokens, for_comparing(projection).for_ranking())
    bad = tokens.fail_if(
        has_nan,
        "`hidden`, `embeddings` and `bias` must give logits that can be ranked. Received: a NaN "
        "for row {row}, step {step}.",
    )
    grid = tokens.unweighted().unpack(nan_where(tf.cast(ahead + 1, tokens.hidden.dtype), bad))
    return tokens.like_input(tf.stop_gradient(tf.where(tf.not_equal(grid, 0), grid, math.inf)))


def _count_ahead(tokens: Tokens, projection: Projection) -> tuple[tf.Tensor, tf.Tensor]:
    """How many classes precede each label, and whether any of its token's logits is NaN."""
    queries = tf.stop_gradient(projection.scorer.queries(tokens.hidden))
    spans = [span.without_gradient() for span in projection.spans()]
    low, high = label_logit_bounds(tokens, projection.scorer, spans, queries)
    labels = tf.cast(tokens.labels, tf.int64)

    def add_block(block: Block, sums: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        (ahead, has_nan), logits = sums, block.logits
        ids, own = block.ids_of(block.places), labels[:, None]
        wins = ((logits >= low) & (ids < own)) | ((logits > high) & (ids > own))
        # A dropped class would tie with a label whose own logit is minus infinity.
        ahead += count_true(block.zero_dropped(tf.cast(wins, tf.float32)))
        return ahead, has_nan | tf.reduce_any(tf.math.is_nan(logits), 1)

    start = tf.zeros_like(labels), tf.math.is_nan(low[:, 0])
    parts = on_each(spans, lambda span: projection.walk(span, queries).fold(add_block, start))
    ahead, has_nan = zip(*parts, strict=True)
    return sum(ahead[1:], ahead[0]), tf.reduce_any(has_nan, 0)


def for_comparing(projection: Projection) -> Projection:
    """Gives a label's logit alike in a pass and on its own, within `label_logit_bounds`."""
    return dataclasses.replace(projection.read_once(), scorer=projection.scorer.without_tf32())


def label_logit_bounds(
    tokens: Tokens, scorer: Scorer, spans: Sequence[Span], queries: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[L, 1]` lowest and highest logit that tie with each label's.

    The blocks sum in another order, and copies of the label's row must still tie with it.
    """
    queries = tokens.per_label(queries)

    def own_and_size(span: Span) -> tf.Tensor:
        rows, offsets, inside = span.at(tokens.labels)
        keys = scorer.keys(rows)
        own, _ = scorer.logits(scorer.product(queries[:, None], keys[..., None])[:, 0, 0], offsets)
        size = tf.reduce_sum(tf.abs(queries * keys), 1) + tf.abs(offsets)
        return tf.where(inside, tf.stack([own, size]), 0)

    own, size = tf.unstack(tf.add_n(on_each(spans, own_and_size)), 2)
    slack = tf.where(tf.math.is_finite(size), size, 0) * _ROUNDING
    slack *= float(np.finfo(scorer.dtype.as_numpy_dtype).eps)
    return (own - slack)[:, None], (own + slack)[:, None]
