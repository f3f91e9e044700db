"""The log of a sum of exponentials, taken a block of logits at a time without overflow."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.types import Size


class LogSumExp(NamedTuple):
    """For each of N rows, the sum so far is `mass * exp(peak)`."""

    peak: tf.Tensor  # No logit so far is higher. It is finite even if all of them were dropped.
    mass: tf.Tensor

    @classmethod
    def empty(cls, size: Size, dtype: tf.DType) -> "LogSumExp":
        """The sum before the first block."""
        zeros = tf.zeros([size], dtype)
        return cls(zeros + dtype.min, zeros)

    @classmethod
    def of(cls, logits: tf.Tensor) -> tuple["LogSumExp", tf.Tensor]:
        """The sum of one `[N, C]` block, and the terms of its mass."""
        peak = _highest(logits, logits.dtype.min)
        terms = _terms(logits, peak)
        return cls(peak, tf.reduce_sum(terms, 1)), terms

    @classmethod
    def merged(cls, parts: Sequence["LogSumExp"]) -> "LogSumExp":
        """The sum of sums over different classes."""
        if len(parts) == 1:
            return parts[0]
        peak = functools.reduce(tf.maximum, [part.peak for part in parts])
        return cls(peak, tf.add_n([part.mass * tf.exp(part.peak - peak) for part in parts]))

    def rescaled(
        self, logits: tf.Tensor, peaks: tf.Tensor | None = None
    ) -> tuple["LogSumExp", tf.Tensor]:
        """The same sum with a peak that covers `[N, C]` logits too, and their terms on its scale.

        `peaks` are the rows' highest logits, if the caller has them already.
        """
        peak = _highest(logits if peaks is None else peaks[:, None], self.peak)
        return LogSumExp(peak, self.mass * tf.exp(self.peak - peak)), _terms(logits, peak)

    def add(self, logits: tf.Tensor, peaks: tf.Tensor | None = None) -> "LogSumExp":
        """The sum with a further block."""
        before, terms = self.rescaled(logits, peaks)
        return before.plus(terms)

    def plus(self, terms: tf.Tensor) -> "LogSumExp":
        """The sum with `[N, C]` terms on its own scale."""
        return LogSumExp(self.peak, self.mass + tf.reduce_sum(terms, 1))

    def result(self) -> tf.Tensor:
        """The `[N]` logs. That of a row without mass is finite, and very negative."""
        return self.peak + tf.math.log(tf.where(tf.not_equal(self.mass, 0), self.mass, 1))


def _highest(logits: tf.Tensor, at_least: float | tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(tf.maximum(tf.reduce_max(logits, 1), at_least))


def _terms(logits: tf.Tensor, peak: tf.Tensor) -> tf.Tensor:
    return tf.exp(logits - tf.expand_dims(peak, 1))
