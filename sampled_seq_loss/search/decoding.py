"""Greedy decoding, sampling and beam search, in one loop."""

import dataclasses
import math
from typing import Generic, NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import require_int
from sampled_seq_loss.base.guards import fail_if, nan_where
from sampled_seq_loss.base.seeds import next_seed, other_seed
from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    RaggedLike,
    ScalarLike,
    SeedLike,
    Similarity,
    Size,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.projection.inputs import OutputLayer, read_projection
from sampled_seq_loss.search.beam import Beam, penalised
from sampled_seq_loss.search.choices import Choices, Restriction, read_choices
from sampled_seq_loss.search.picking import Picks, best, drawn
from sampled_seq_loss.search.search_options import SearchOptions, read_max_length, read_start_ids
from sampled_seq_loss.search.stepping import (
    STEP_NAMES,
    LoopState,
    State,
    Step,
    call_step,
    read_state,
    take_rows,
)

# A draw takes a seed for each block, and no step has this many blocks.
_SEEDS_PER_STEP = 2**24


class Decoded(NamedTuple):
    """The result of `decode`. Read it by name, since later versions may add fields.

    Where a row has fewer than W hypotheses, the rest have length 0 and a score of minus infinity.

    Attributes:
        ids: `[B, T]`, each row's best sequence, filled up with -1.
        lengths: `[B]`, its number of ids, counting `end_id`.
        scores: `[B]`, its log-probability after the length penalty, without a gradient.
        beam_ids: `[B, W, T]`, all hypotheses, best first.
        beam_lengths: `[B, W]`, their lengths.
        beam_scores: `[B, W]`, their scores.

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


@without_autograph
def decode(
    step: Step[State],
    start_ids: TensorLike,
    state: State,
    embeddings: TableLike,
    bias: TableLike | None = None,
    *,
    max_length: Size,
    end_id: int | None = None,
    no_repeat: bool = False,
    no_repeat_ngram: int | None = None,
    beam_width: int = 1,
    length_penalty: float = 0.0,
    sample: bool = False,
    top_k: int | None = None,
    seed: SeedLike | None = None,
    exclude: RaggedLike | None = None,
    shortlist: RaggedLike | None = None,
    num_frequent: int = 0,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
) -> Decoded:
    """Generates a sequence for each start id: greedily, by sampling, or by beam search.

    Each step's probabilities are the softmax of `(similarity + bias) / temperature` over the ids
    that are allowed at that step. A sequence stops at `end_id`, at `max_length`, or when no id is
    left.

    Args:
        step: `step(ids, state)` returns `(hidden, state)`, for `[N]` int32 ids and with `[N, H]`
            states. N is B times `beam_width`, and the hypotheses of a row are neighbours.
        start_ids: `[B]`, the first input of `step`. They are not in the result, and may be V or
            more.
        state: The first state: any nested structure of tensors and None. For beam search, each
            tensor is a scalar or has the batch on its first axis.
        embeddings: The `[V, H]` table: a tensor, a variable, or a list of consecutive blocks of
            its rows.
        bias: `[V]` in the same forms, or None.
        max_length: T, the most ids in a sequence. An int or a scalar tensor.
        end_id: The id that ends a sequence. It is on every shortlist, and is never a repeat.
        no_repeat: No id comes twice in a sequence, the start id included.
        no_repeat_ngram: No run of this many ids comes twice.
        beam_width: W. Above 1, the search keeps that many hypotheses for each row.
        length_penalty: A score is the log-probability over `((5 + length) / 6) ** length_penalty`.
        sample: Draw each id, in place of taking the best.
        top_k: With `sample`, draw among this many of the best.
        seed: With `sample`, None or an int gives new draws at every call. A
            `keras.random.SeedGenerator` makes them reproducible under XLA too, and a `[2]` integer
            tensor makes the call a pure function.
        exclude: Ids never to pick: `[K]` for the batch or `[B, K]` for each row, ragged or filled
            up with -1.
        shortlist: `[K]`, `[B, K]` or `[B, J, K]` ids to choose from, ragged or filled up with -1.
        num_frequent: The ids below this are on every shortlist, at less cost than listing them.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.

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
    options = SearchOptions(beam_width, length_penalty, sample, top_k, no_repeat, no_repeat_ngram)
    restriction = Restriction(exclude, shortlist, num_frequent)
    first_ids, bad_start = read_start_ids(start_ids)
    max_length, bad_length = read_max_length(max_length)
    rows = _Rows(size_of(first_ids, 0), options.width)
    beam = Beam.start(tf.gather(first_ids, rows.of_hypotheses()), rows.width, max_length)
    before = rows.spread(read_state(state))

    # The first step is outside the loop: it may create variables, and shows how the state changes.
    hidden, after = call_step(step, beam.last, before, rows.batch_size, rows.width)
    layer = OutputLayer(embeddings, bias, similarity, temperature)
    projection = read_projection(layer, hidden, STEP_NAMES)
    if end_id is not None:
        end_id = require_int("end_id", end_id, 0, projection.table.vocab_size - 1)
    choices = read_choices(projection, hidden, restriction, always=end_id)
    first_seed = next_seed(seed) if sample else None
    search = _Search(step, options, choices, rows, max_length, end_id, first_seed)

    start = _Progress(tf.constant(0), beam, bad_start | bad_length | choices.bad)
    return search.result(search.run(start, hidden, before, after))


class _Rows(NamedTuple):
    """How the N = B * W hypotheses belong to the rows of the batch: those of a row are adjacent."""

    batch_size: Size
    width: int

    def of_hypotheses(self) -> tf.Tensor:
        return tf.range(self.batch_size * self.width) // self.width

    def spread(self, state: State) -> State:
        """Each hypothesis's copy of its row's state."""
        return take_rows(state, self.of_hypotheses(), self.batch_size) if self.width > 1 else state

    def follow(self, state: State, parents: tf.Tensor) -> State:
        """Each hypothesis's copy of the state of the one that it continues."""
        return take_rows(state, parents, self.batch_size * self.width) if self.width > 1 else state


class _Progress(NamedTuple):
    """The loop's variables, beside the caller's state."""

    time: tf.Tensor
    beam: Beam
    bad: tf.Tensor  # [B], the rows that have met invalid input


@dataclasses.dataclass(frozen=True)
class _Search(Generic[State]):
    """What stays the same from step to step."""

    step: Step[State]
    options: SearchOptions
    choices: Choices
    rows: _Rows
    max_length: Size
    end_id: int | None
    seed: tf.Tensor | None  # None unless the ids are drawn.

    def run(self, start: _Progress, hidden: tf.Tensor, before: State, after: State) -> _Progress:
        """The whole search, given the first step's hidden states and the states around it."""
        carried = LoopState(before, after)

        def goes_on(progress: _Progress, _: list[tf.Tensor]) -> tf.Tensor:
            return (progress.time < self.max_length) & ~tf.reduce_all(progress.beam.done)

        def body(progress: _Progress, state: list[tf.Tensor]) -> tuple[_Progress, list[tf.Tensor]]:
            outputs = call_step(self.step, progress.beam.last, carried.restore(state), *self.rows)
            progress, following = self._advance(progress, *outputs)
            return progress, carried.flatten(following)

        progress, state = self._advance(start, hidden, after)
        shapes = tf.nest.map_structure(lambda x: x.shape, progress), carried.shapes
        values = progress, carried.flatten(state)
        return tf.while_loop(goes_on, body, values, shapes, parallel_iterations=1)[0]

    def result(self, progress: _Progress) -> Decoded:
        """The hypotheses by row. A row with invalid input has no ids, and NaN for scores."""
        beam, bad, shape = progress.beam, progress.bad, list(self.rows)
        log_probs = tf.stop_gradient(beam.log_probs)  # A tape must not reach the loop.
        is_empty = tf.equal(log_probs, -math.inf) | tf.gather(bad, self.rows.of_hypotheses())
        scores = penalised(log_probs, beam.lengths, self.options.length_penalty)
        scores = tf.cast(scores, self.choices.projection.scorer.dtype)
        ids = tf.where(is_empty[:, None], EMPTY, beam.history[:, 1:])
        ids = tf.reshape(ids, [*shape, self.max_length])
        lengths = tf.reshape(tf.where(is_empty, 0, beam.lengths), shape)
        scores = nan_where(tf.reshape(scores, shape), bad[:, None])
        return Decoded(ids[:, 0], lengths[:, 0], scores[:, 0], ids, lengths, scores)

    def _advance(
        self, progress: _Progress, hidden: tf.Tensor, state: State
    ) -> tuple[_Progress, State]:
        """Adds one id to each hypothesis."""
        time, beam, bad = progress
        picks = self._pick(time, beam, hidden)
        log_total = picks.total.result()
        broken = fail_if(
            ~tf.math.is_finite(log_total) & ~beam.done,
            "The `hidden` that `step` returns, `embeddings` and `bias` must give finite logits. "
            "Received: a NaN or an infinity for row {row}, step {step}.",
            row=self.rows.of_hypotheses(),
            step=time,
        )
        log_probs = tf.cast(picks.logits - log_total[:, None], tf.float64)
        ids = tf.where(broken[:, None], EMPTY, picks.ids)
        beam, parents = beam.extend(ids, log_probs, time, self.end_id, self.options.length_penalty)
        broken_rows = tf.reduce_any(tf.reshape(broken, [-1, self.rows.width]), 1)
        bad = tf.ensure_shape(bad | broken_rows, bad.shape)
        return _Progress(time + 1, beam, bad), self.rows.follow(state, parents)

    def _pick(self, time: tf.Tensor, beam: Beam, hidden: tf.Tensor) -> Picks:
        """Each hypothesis's W best next ids, or one drawn id."""
        choices, top_k = self.choices, self.options.top_k
        if self.options.ngram:
            banned = beam.repeats(self.options.ngram, time)
            if self.end_id is not None:
                banned = tf.where(tf.equal(banned, self.end_id), EMPTY, banned)
            choices = choices.without(banned)
        if self.seed is None:
            return best(choices, hidden, self.rows.width, with_total=True)
        seed = other_seed(self.seed, tf.cast(time, tf.int64) * _SEEDS_PER_STEP)
        k = None if top_k is None else min(int(top_k), choices.projection.table.vocab_size)
        return drawn(choices, hidden, k, seed)
