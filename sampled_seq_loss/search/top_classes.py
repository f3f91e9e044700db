"""`top_k`: the best classes of each hidden state."""

from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, require_positive_int
from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike, ScalarLike, Similarity, TableLike
from sampled_seq_loss.batch.sequences import is_ragged, to_grid
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.inputs import OutputLayer, read_projection
from sampled_seq_loss.search.choices import Restriction, read_choices
from sampled_seq_loss.search.picking import best


class TopK(NamedTuple):
    """The result of `top_k`, which unpacks like that of `tf.math.top_k`.

    Attributes:
        values: The highest logits, best first: `[B, k]` or `[B, T, k]`, ragged for ragged input.
        indices: Their int32 ids.

    Examples:
        >>> values, indices = top_k([[2.0]], [[0.25], [1.0], [0.5]], k=2)
        >>> values.numpy().tolist(), indices.numpy().tolist()
        ([[2.0, 1.0]], [[1, 2]])
    """

    values: DenseOrRagged
    indices: DenseOrRagged


@without_autograph
def top_k(
    hidden: RaggedLike,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    k: int,
    exclude: RaggedLike | None = None,
    shortlist: RaggedLike | None = None,
    num_frequent: int = 0,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
) -> TopK:
    """The `k` classes with the highest logits for each hidden state, exactly.

    A logit is `(similarity(hidden, embeddings[c]) + bias[c]) / temperature`. The classes are
    visited in blocks, so the `[N, V]` logits never exist. A row's lists hold for all its steps.

    Args:
        hidden: `[B, H]`, or `[B, T, H]`, dense or ragged.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        k: How many classes, from 1 to V.
        exclude: Ids never to pick: `[K]` for the batch or `[B, K]` for each row, ragged or filled
            up with -1.
        shortlist: `[K]`, `[B, K]` or `[B, J, K]` ids to choose from, ragged or filled up with -1.
        num_frequent: The ids below this are on every shortlist, at less cost than listing them.
            Without a `shortlist`, they are the only choices.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.

    Returns:
        `(values, indices)`, each `[B, k]` or `[B, T, k]`, best first and without a gradient. Of
        equal values the lower id comes first. Where the classes run out, they are minus infinity
        and -1. If any logit of a query is NaN, all are NaN and -1. A class that only its row
        excludes does not count for that, but one that the whole batch excludes does.

    Examples:
        >>> table = [[0.1], [0.7], [0.4], [0.9]]
        >>> top_k(tf.ones([2, 1]), table, k=2, exclude=[[3], [-1]]).indices.numpy().tolist()
        [[1, 2], [3, 1]]
    """
    require_positive_int("k", k)
    states = read_states(hidden)
    projection = read_projection(
        OutputLayer(embeddings, bias, similarity, temperature, soft_cap), states.values
    )
    if k > projection.table.vocab_size:
        raise ValueError(f"`k` must be at most V={projection.table.vocab_size}. Received: {k}.")
    if shortlist is not None and not states.one_step:
        _check_one_list_for_all_steps(shortlist)
    grid, lengths = to_grid(states.sequences)
    restriction = Restriction(exclude, shortlist, num_frequent)
    choices = read_choices(projection.for_ranking(), grid, restriction)
    picks = best(choices, grid, int(k), with_total=False)
    logits, _ = projection.scorer.logits(
        picks.logits, tf.zeros_like(picks.logits), dropped=tf.equal(picks.ids, EMPTY)
    )

    shape = [size_of(grid, 0), size_of(grid, 1), int(k)]
    bad = tf.reshape(tf.math.is_nan(picks.total.result()), [*shape[:2], 1])
    bad |= choices.bad[:, None, None]
    values = nan_where(tf.reshape(logits, shape), bad)
    results = values, tf.where(bad, EMPTY, tf.reshape(picks.ids, shape))
    if is_ragged(states.values):
        return TopK(*(tf.RaggedTensor.from_tensor(x, lengths) for x in results))
    return TopK(*(x[:, 0] if states.one_step else x for x in results))


def _check_one_list_for_all_steps(shortlist: RaggedLike) -> None:
    shape = as_tensor("shortlist", shortlist, ragged=True).shape
    if shape.rank == 3:
        raise ValueError(
            "With `hidden` of [B, T, H], `shortlist` must be [K] or [B, K], for all steps. "
            f"Received: shape {shape}. For a list at each step, flatten both to B * T rows."
        )
