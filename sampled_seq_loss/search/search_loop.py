"""The loop of `decode`: call the step, pick the next ids, extend the beam."""

import dataclasses
from typing import Generic, NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.seeds import other_seed
from sampled_seq_loss.base.tensors import EMPTY, sizes_of
from sampled_seq_loss.base.types import (
    Size,
)
from sampled_seq_loss.search.beam import Beam, Endings
from sampled_seq_loss.search.choices import Choices
from sampled_seq_loss.search.picking import Picks, best, drawn
from sampled_seq_loss.search.search_options import (
    SearchOptions,
)
from sampled_seq_loss.search.stepping import (
    LoopState,
    State,
    Step,
    call_step,
    take_rows,
)

# A draw takes a seed for each block, and no step has this many blocks.
_SEEDS_PER_STEP = 2**24


class Rows(NamedTuple):
    """How the N = B * W hypotheses belong to the rows of the batch: those of a row are adjacent."""

    batch_size: Size
    width: int

    def flat(self, values: tf.Tensor) -> tf.Tensor:
        """`[B, W, ...]` as `[N, ...]`."""
        return tf.reshape(values, [self.batch_size * self.width, *sizes_of(values)[2:]])

    def by_row(self, values: tf.Tensor) -> tf.Tensor:
        """`[N, ...]` as `[B, W, ...]`."""
        return tf.reshape(values, [*self, *sizes_of(values)[1:]])

    def spread(self, state: State) -> State:
        """Each hypothesis's copy of its row's state."""
        if self.width == 1:
            return state
        rows = tf.range(self.batch_size * self.width) // self.width
        return take_rows(state, rows, self.batch_size)

    def follow(self, state: State, parents: tf.Tensor) -> State:
        """Each hypothesis's copy of the state of its `[B, W]` parent."""
        if self.width == 1:
            return state
        places = self.flat(parents + tf.range(self.batch_size)[:, None] * self.width)
        return take_rows(state, places, self.batch_size * self.width)


class Progress(NamedTuple):
    """The loop's variables, beside the caller's state."""

    time: tf.Tensor
    beam: Beam
    bad: tf.Tensor  # [B], the rows that have met invalid input


_Loop = tuple[Progress, list[tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Search(Generic[State]):
    """What stays the same from step to step."""

    step: Step[State]
    options: SearchOptions
    choices: Choices
    rows: Rows
    endings: Endings
    longest: Size  # T
    seed: tf.Tensor | None  # None unless the ids are drawn.

    def run(self, start: Progress, hidden: tf.Tensor, before: State, after: State) -> Progress:
        """The whole search, given the first step's hidden states and the states around it."""
        runtime = self.choices.projection.runtime
        carried = LoopState(before, after, runtime)

        def advance(progress: Progress, hidden: tf.Tensor, state: State) -> _Loop:
            if not runtime.compiled:  # The histories grow, so that a high limit costs nothing.
                progress = progress._replace(beam=progress.beam.with_room(1))
            progress, state = self._advance(progress, hidden, state)
            shaped = tf.nest.map_structure(tf.ensure_shape, progress, shapes)
            return shaped, carried.flatten(state)

        def body(progress: Progress, state: list[tf.Tensor]) -> _Loop:
            ids = self.rows.flat(progress.beam.last)
            return advance(progress, *call_step(self.step, ids, carried.restore(state), *self.rows))

        shapes = tf.nest.map_structure(_with_any_length, start)
        if runtime.compiled:
            start = start._replace(beam=start.beam.with_room(self.longest))
        return tf.while_loop(
            lambda progress, _: tf.reduce_any(progress.beam.alive),
            body,
            advance(start, hidden, after),
            (shapes, carried.shapes),
            parallel_iterations=1,
        )[0]

    def _advance(
        self, progress: Progress, hidden: tf.Tensor, state: State
    ) -> tuple[Progress, State]:
        """Adds one id to each live hypothesis."""
        time, beam, bad = progress
        picks = self._pick(time, beam, hidden)
        logits, ids, log_total = map(self.rows.by_row, (*picks[:2], picks.total.result()))
        broken = fail_if(
            ~tf.math.is_finite(log_total) & beam.alive,
            "The `hidden` that `step` returns, `embeddings` and `bias` must give finite logits. "
            "Received: a NaN or an infinity for row {row}, step {step}.",
            step=time,
        )
        log_probs = tf.cast(logits - log_total[..., None], tf.float64)
        ids = tf.where(broken[..., None], EMPTY, ids)
        beam, parents = beam.extend(ids, log_probs, time, self.endings)
        progress = Progress(time + 1, beam, bad | tf.reduce_any(broken, 1))
        return progress, self.rows.follow(state, parents)

    def _pick(self, time: tf.Tensor, beam: Beam, hidden: tf.Tensor) -> Picks:
        """Each hypothesis's best next ids, or one drawn id."""
        choices, width, top_k = self._allowed(time, beam), self.rows.width, self.options.top_k
        if self.seed is None:
            # A beam needs W ids that go on, however many of the best ones end.
            count = width + len(self.endings.end_ids) if width > 1 else 1
            return best(choices, hidden, count, with_total=True)
        seed = other_seed(self.seed, tf.cast(time, tf.int64) * _SEEDS_PER_STEP)
        k = None if top_k is None else min(int(top_k), choices.projection.table.vocab_size)
        return drawn(choices, hidden, k, seed)

    def _allowed(self, time: tf.Tensor, beam: Beam) -> Choices:
        """The choices at step `time`: no repeats, and no end that would come too early."""
        banned, end_ids = [], self.endings.end_ids
        if self.options.ngram:
            repeats = beam.repeats(self.options.ngram, time)
            banned.append(tf.where(self.endings.is_end(repeats), EMPTY, repeats))
        if self.options.min_length > 1 and end_ids:
            too_early = tf.where(time + 1 < int(self.options.min_length), end_ids, EMPTY)
            banned.append(tf.zeros_like(beam.last)[..., None] + too_early)
        return (
            self.choices.without(self.rows.flat(tf.concat(banned, 2))) if banned else self.choices
        )


def _with_any_length(tensor: tf.Tensor) -> tf.TensorShape:
    """The shape of a loop variable, in which a history's last axis may grow."""
    return tensor.shape[:2].concatenate([None]) if tensor.shape.rank == 3 else tensor.shape
