"""The hypotheses of a search, W for each row of the batch, and how they grow.

A hypothesis that stops leaves the live ones for a pool, where only a better stopped one can take
its place. So a longer hypothesis that looks better for a while cannot push it out.
"""

import dataclasses
import math
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.types import Size


@dataclasses.dataclass(frozen=True)
class Endings:
    """When a hypothesis stops, and what it scores then."""

    end_ids: tuple[int, ...]
    limits: tf.Tensor  # [B, 1], the most ids in each row's sequences
    length_penalty: tf.Tensor  # A float64 scalar.

    def is_end(self, ids: tf.Tensor) -> tf.Tensor:
        """Where `ids` are end ids."""
        return tf.reduce_any(tf.equal(ids[..., None], tf.constant(self.end_ids, tf.int32)), -1)

    def score(self, log_probs: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """That of Wu et al. 2016."""
        return log_probs / ((5 + tf.cast(lengths, tf.float64)) / 6) ** self.length_penalty


class Pool(NamedTuple):
    """Hypotheses that have stopped. A place that holds none scores minus infinity."""

    history: tf.Tensor  # [B, W, L], the start id, then the chosen ones, then EMPTY
    lengths: tf.Tensor  # [B, W]
    scores: tf.Tensor  # [B, W], float64
    finished: tf.Tensor  # [B, W], whether an end id stopped it

    def best_with(self, *others: "Pool") -> "Pool":
        """Each row's best W of all these, best first. Of equal ones the earlier stays ahead."""
        joined = Pool(*(tf.concat(parts, 1) for parts in zip(self, *others, strict=True)))
        best = tf.math.top_k(joined.scores, self.scores.shape[1]).indices
        return Pool(*(_pick(part, best) for part in joined))


class Beam(NamedTuple):
    """The live hypotheses, which all have the same length, and the pool."""

    history: tf.Tensor  # [B, W, L]
    last: tf.Tensor  # [B, W], the next input of the step
    log_probs: tf.Tensor  # [B, W], best first; float64, so that a long sum tells close ids apart
    pool: Pool

    @classmethod
    def start(cls, ids: tf.Tensor, width: int) -> "Beam":
        """One hypothesis for each of the `[B]` start ids, with no room for more ids yet."""
        last = tf.tile(ids[:, None], [1, width])
        zeros = tf.zeros_like(last, tf.float64)
        pool = Pool(last[..., None], tf.zeros_like(last), zeros - math.inf, zeros > 0)
        return cls(last[..., None], last, _only(tf.equal(tf.range(width), 0), zeros), pool)

    @property
    def alive(self) -> tf.Tensor:
        """`[B, W]`: which places hold a live hypothesis."""
        return self.log_probs > -math.inf

    def with_room(self, count: Size) -> "Beam":
        """The same, with room for `count` more ids in each history."""
        history, stopped = (
            tf.pad(ids, [[0, 0], [0, 0], [0, count]], constant_values=EMPTY)
            for ids in (self.history, self.pool.history)
        )
        return self._replace(history=history, pool=self.pool._replace(history=stopped))

    def repeats(self, size: int, time: tf.Tensor) -> tf.Tensor:
        """`[B, W, L]`: the ids that would repeat an n-gram of `size` at step `time`, or EMPTY."""
        ids = earlier = self.history
        for _ in range(size - 1):
            earlier = tf.pad(earlier[..., :-1], [[0, 0], [0, 0], [1, 0]], constant_values=EMPTY)
            same = tf.equal(earlier, tf.gather(earlier, time + 1, axis=2)[..., None])
            ids = tf.where(same, ids, EMPTY)
        return ids

    def extend(
        self, ids: tf.Tensor, log_probs: tf.Tensor, time: tf.Tensor, endings: Endings
    ) -> tuple["Beam", tf.Tensor]:
        """The beam after step `time`, given `[B, W, K]` next ids, best first.

        Also returns the `[B, W]` places of the hypotheses that the live ones continue.
        """
        (_, width, count), length = ids.shape.as_list(), time + 1
        has_id = self.alive[..., None] & tf.not_equal(ids, EMPTY)
        totals = _only(has_id, self.log_probs[..., None] + log_probs)
        ids, totals = (tf.reshape(x, [size_of(ids, 0), width * count]) for x in (ids, totals))
        ends, at_limit = endings.is_end(ids), length >= endings.limits

        def grow(places: tf.Tensor) -> tf.Tensor:
            is_next = tf.equal(tf.range(tf.shape(self.history)[2]), length)
            earlier = _pick(self.history, places // count)
            return tf.where(is_next, _pick(ids, places)[..., None], earlier)

        best, places = tf.math.top_k(totals, width)
        finished, lengths = _pick(ends, places), tf.zeros_like(places) + length
        scores = _only(finished | at_limit, endings.score(best, length))
        out_of_ids = _only(~has_id[..., 0], endings.score(self.log_probs, time))
        pool = self.pool.best_with(
            Pool(self.history, lengths - 1, out_of_ids, tf.zeros_like(finished)),
            Pool(grow(places), lengths, scores, finished),
        )

        live, places = tf.math.top_k(_only(~ends, totals), width)
        # A log-probability only falls, so its best score is at the least or the greatest length.
        hope = tf.maximum(*(endings.score(live[:, :1], x) for x in (length, endings.limits)))
        live = _only(~at_limit & (hope > pool.scores[:, -1:]), live)
        chosen, parents = _pick(ids, places), places // count
        last = tf.where(tf.equal(chosen, EMPTY), _pick(self.last, parents), chosen)
        return Beam(grow(places), last, live, pool), parents


def _pick(values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, places, batch_dims=1)


def _only(kept: tf.Tensor, log_probs: tf.Tensor) -> tf.Tensor:
    return tf.where(kept, log_probs, tf.constant(-math.inf, tf.float64))
