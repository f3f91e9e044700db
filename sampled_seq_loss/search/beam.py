"""The hypotheses of a search, W for each row of the batch, and how they grow."""

from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.tensors import EMPTY, size_of
from sampled_seq_loss.base.types import Size


class Beam(NamedTuple):
    """N = B * W hypotheses. A place that holds none is done, with no probability."""

    history: tf.Tensor  # [N, 1 + T], the start id, then the chosen ones, then EMPTY
    last: tf.Tensor  # [N]
    lengths: tf.Tensor  # [N]
    log_probs: tf.Tensor  # [N], float64, so that a long sum still tells close ids apart
    done: tf.Tensor  # [N]

    @classmethod
    def start(cls, ids: tf.Tensor, width: int, max_length: Size) -> "Beam":
        """One hypothesis for each row, from `[N]` start ids."""
        is_spare = tf.range(size_of(ids, 0)) % width > 0
        history = tf.pad(ids[:, None], [[0, 0], [0, max_length]], constant_values=EMPTY)
        return cls(history, ids, tf.zeros_like(ids), _log_of(~is_spare), is_spare)

    def repeats(self, size: int, time: Size) -> tf.Tensor:
        """`[N, 1 + T]`: the ids that would repeat an n-gram of `size` at step `time`, or EMPTY."""
        ids = earlier = self.history
        for _ in range(size - 1):
            earlier = tf.pad(earlier[:, :-1], [[0, 0], [1, 0]], constant_values=EMPTY)
            ids = tf.where(earlier == tf.gather(earlier, time + 1, axis=1)[:, None], ids, EMPTY)
        return ids

    def extend(
        self, ids: tf.Tensor, log_probs: tf.Tensor, time: Size, end_id: int | None, penalty: float
    ) -> tuple["Beam", tf.Tensor]:
        """Each row's best W, given `[N, W]` next ids, best first; and the `[N]` that they continue.

        A hypothesis that is done, or has no id left, competes as it is.
        """
        width, stops = ids.shape[1], self.done | (ids[:, 0] == EMPTY)
        as_it_is = _log_of(tf.range(width) == 0)
        totals = self.log_probs[:, None] + tf.where(stops[:, None], as_it_is, log_probs)
        ids = tf.where(stops[:, None], EMPTY, ids)
        lengths = self.lengths + tf.cast(~stops, tf.int32)

        picks = tf.range(size_of(ids, 0))
        if width > 1:
            scores = tf.reshape(penalised(totals, lengths[:, None], penalty), [-1, width * width])
            places = tf.reshape(tf.math.top_k(scores, width).indices, [-1])
            picks = picks // width * width * width + places
        parents = picks // width
        chosen, totals = (tf.gather(tf.reshape(x, [-1]), picks) for x in (ids, totals))
        is_next = tf.range(size_of(self.history, 1)) == time + 1
        beam = Beam(
            history=tf.where(is_next, chosen[:, None], tf.gather(self.history, parents)),
            last=tf.where(chosen == EMPTY, tf.gather(self.last, parents), chosen),
            lengths=tf.gather(lengths, parents),
            log_probs=totals,
            done=(chosen == EMPTY) | (chosen == (EMPTY if end_id is None else end_id)),
        )
        return Beam(
            *(tf.ensure_shape(a, b.shape) for a, b in zip(beam, self, strict=True))
        ), parents


def penalised(log_probs: tf.Tensor, lengths: tf.Tensor, penalty: float) -> tf.Tensor:
    """The score of Wu et al. 2016."""
    return log_probs / ((5 + tf.cast(lengths, tf.float64)) / 6) ** penalty


def _log_of(flags: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.cast(flags, tf.float64))
