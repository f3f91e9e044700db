"""Greedy decoding, sampling and beam search, in one loop."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.seeds import next_seed
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    RaggedLike,
    ScalarLike,
    SeedLike,
    Similarity,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.inputs import OutputLayer, read_projection
from sampled_seq_loss.search.beam import Beam, Endings
from sampled_seq_loss.search.choices import Restriction, read_choices
from sampled_seq_loss.search.search_loop import Progress, Rows, Search
from sampled_seq_loss.search.search_options import (
    SearchOptions,
    read_end_ids,
    read_length_penalty,
    read_max_length,
    read_start_ids,
)
from sampled_seq_loss.search.stepping import (
    STEP_NAMES,
    State,
    Step,
    call_step,
    read_state,
)


class Decoded(NamedTuple):
    """The result of `decode`. Read it by name, since later versions may add fields.

    Where a row has fewer than W hypotheses, the rest have length 0 and a score of minus infinity.

    Attributes:
        ids: `[B, T]`, each row's best sequence, filled up with -1.
        lengths: `[B]`, its number of ids, counting the end id.
        scores: `[B]`, its log-probability after the length penalty, without a gradient. A row
            that never had an id to pick scores 0.
        beam_ids: `[B, W, T]`, all hypotheses, best first.
        beam_lengths: `[B, W]`, their lengths.
        beam_scores: `[B, W]`, their scores.
        finished: `[B]`, whether the best sequence ends in an end id.
        beam_finished: `[B, W]`, the same for all hypotheses.

    Examples:
        >>> def step(ids, state):
        ...     return tf.ones([len(ids), 1]), state
        >>> result = decode(step, [0], None, [[1.0], [3.0], [2.0]], max_length=1, beam_width=2)
        >>> result.ids.numpy().tolist(), result.beam_ids.numpy().tolist()
        ([[1]], [[[1], [2]]])
    """

    ids: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor
    beam_ids: tf.Tensor
    beam_lengths: tf.Tensor
    beam_scores: tf.Tensor
    finished: tf.Tensor
    beam_finished: tf.Tensor


@without_autograph
def decode(
    step: Step[State],
    start_ids: TensorLike,
    state: State,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    max_length: int | TensorLike,
    min_length: int = 0,
    end_id: int | Sequence[int] | None = None,
    no_repeat: bool = False,
    no_repeat_ngram: int | None = None,
    beam_width: int = 1,
    length_penalty: ScalarLike = 0.0,
    sample: bool = False,
    top_k: int | None = None,
    seed: SeedLike | None = None,
    exclude: RaggedLike | None = None,
    shortlist: RaggedLike | None = None,
    num_frequent: int = 0,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
) -> Decoded:
    """Generates a sequence for each start id: greedily, by sampling, or by beam search.

    Each step's probabilities are the softmax of `(similarity + bias) / temperature` over the ids
    that are allowed at that step. A sequence stops at an end id, at `max_length`, or when no id is
    left. A beam search keeps W live hypotheses beside the best W that have stopped, and goes on
    until no live one could displace any of those. At `max_length` the live ones compete with
    them by score.

    Args:
        step: `step(ids, state)` returns `(hidden, state)`, for `[N]` int32 ids and with `[N, H]`
            states. N is B times `beam_width`, and the hypotheses of a row are neighbours.
        start_ids: `[B]`, the first input of `step`. They are not in the result, and may be V or
            more.
        state: The first state: any nested structure of tensors and None. For beam search, each
            tensor is a scalar or has the batch on its first axis.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        max_length: The most ids in a sequence: an int, a scalar tensor, or `[B]` with a limit for
            each row. T is the largest.
        min_length: No end id is allowed that would leave a sequence shorter than this. The length
            counts the end id.
        end_id: The id that ends a sequence, or a list of them. An end id is on every shortlist,
            and is never a repeat.
        no_repeat: No id comes twice in a sequence, the start id included.
        no_repeat_ngram: No run of this many ids comes twice.
        beam_width: W. Above 1, the search keeps that many hypotheses for each row.
        length_penalty: A score is the log-probability over `((5 + length) / 6) ** length_penalty`.
            It is a number or a scalar tensor.
        sample: Draw each id, in place of taking the best.
        top_k: With `sample`, draw among this many of the best. It does not change the scores.
        seed: With `sample`, None or an int gives new draws at every call. A
            `keras.random.SeedGenerator` makes them reproducible under XLA too, and a `[2]` integer
            tensor makes the call a pure function.
        exclude: Ids never to pick: `[K]` for the batch or `[B, K]` for each row, ragged or filled
            up with -1.
        shortlist: `[K]`, `[B, K]` or `[B, J, K]` ids to choose from, ragged or filled up with -1.
            Repeats count once.
        num_frequent: The ids below this are on every shortlist, at less cost than listing them.
            Without a `shortlist`, they are the only choices.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.

    Returns:
        The ids, lengths and scores of each row's best sequence, and of all W hypotheses.

    Examples:
        >>> table = tf.constant([[1.0], [2.0], [3.0]])
        >>> result = decode(lambda ids, state: (tf.ones([1, 1]), state), [1], None, table,
        ...                 max_length=4, no_repeat=True)
        >>> result.ids.numpy().tolist(), result.lengths.numpy().tolist()
        ([[2, 0, -1, -1]], [2])

    References: Jean et al. 2015, "On Using Very Large Target Vocabulary for Neural Machine
    Translation"; Wu et al. 2016, "Google's Neural Machine Translation System".
    """
    options = SearchOptions(beam_width, min_length, sample, top_k, no_repeat, no_repeat_ngram)
    restriction = Restriction(exclude, shortlist, num_frequent)
    first_ids, bad_start = read_start_ids(start_ids)
    rows = Rows(size_of(first_ids, 0), options.width)
    limits, longest, bad_limit = read_max_length(max_length, rows.batch_size)
    penalty, bad_penalty = read_length_penalty(length_penalty)
    beam, before = Beam.start(first_ids, rows.width), rows.spread(read_state(state))

    # The first step is outside the loop: it may create variables, and shows how the state changes.
    hidden, after = call_step(step, rows.flat(beam.last), before, *rows)
    layer = OutputLayer(embeddings, bias, similarity, temperature, soft_cap)
    projection = read_projection(layer, hidden, STEP_NAMES)
    endings = Endings(read_end_ids(end_id, projection.table.vocab_size), limits[:, None], penalty)
    choices = read_choices(projection, hidden, restriction, always=endings.end_ids)
    first_seed = next_seed(seed) if sample else None
    search = Search(step, options, choices, rows, endings, longest, first_seed)

    start = Progress(tf.constant(0), beam, bad_start | bad_limit | bad_penalty | choices.bad)
    return _result(search, search.run(start, hidden, before, after))


def _result(search: Search[State], progress: Progress) -> Decoded:
    """The pool. A row with invalid input has no ids, and NaN for scores."""
    pool, bad = progress.beam.pool, progress.bad[:, None]
    scores = tf.stop_gradient(pool.scores)  # A tape must not reach the loop.
    held = (scores > -math.inf) & ~bad
    ids = tf.where(held[..., None], pool.history[..., 1:], EMPTY)
    spare = [[0, 0], [0, 0], [0, search.longest - tf.shape(ids)[2]]]
    ids = tf.reshape(tf.pad(ids, spare, constant_values=EMPTY), [*search.rows, search.longest])
    lengths, finished = tf.where(held, pool.lengths, 0), held & pool.finished
    scores = nan_where(tf.cast(scores, search.choices.projection.scorer.dtype), bad)
    best = ids[:, 0], lengths[:, 0], scores[:, 0]
    return Decoded(*best, ids, lengths, scores, finished[:, 0], finished)
