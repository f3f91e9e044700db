"""What each token should predict, and so how its exact loss follows from a few sums of logits."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.log_sum_exp import LogSumExp


class Penalties(NamedTuple):
    """The terms of a loss beside the cross-entropy."""

    smoothing: float = 0.0
    z_loss: float = 0.0


class Sums(NamedTuple):
    """All that the loss needs of the logits."""

    total: LogSumExp  # Of Z.
    label_logits: tf.Tensor  # [L]
    logit_sums: tf.Tensor  # [N], 0 without smoothing

    @classmethod
    def merged(cls, parts: Sequence["Sums"]) -> "Sums":
        """Those of all classes, from those of each span."""
        totals, *others = zip(*parts, strict=True)
        return cls(LogSumExp.merged(totals), *map(tf.add_n, others))


class Slopes(NamedTuple):
    """The gradients of log Z and of the other two sums."""

    log_total: tf.Tensor  # [N]
    label_logits: tf.Tensor  # [L]
    logit_sums: tf.Tensor | None  # [N], None without smoothing


@dataclasses.dataclass(frozen=True)
class Targets:
    """A distribution for each of N tokens: shares for its labels, and one for every class."""

    ids: tf.Tensor  # [L]
    owners: tf.Tensor  # [L], ascending: each label's token
    shares: tf.Tensor  # [L]
    spread: tf.Tensor | None  # [N], the share of each allowed class; None without smoothing
    z_loss: float
    one_each: bool  # Whether label n belongs to token n.

    @classmethod
    def of(cls, tokens: Tokens, projection: Projection, penalties: Penalties) -> "Targets":
        """The targets of packed tokens."""
        ones, spread = tf.ones_like(tokens.rows, tokens.hidden.dtype), None
        if penalties.smoothing:
            excluded = 0 if projection.exclusion is None else projection.exclusion.count()
            allowed = tf.maximum(projection.table.vocab_size - excluded, 1)
            spread = ones * penalties.smoothing / tf.cast(allowed, ones.dtype)
        shares = tokens.share_among_labels(ones * (1 - penalties.smoothing))
        one_each = tokens.several is None
        return cls(tokens.labels, tokens.owners(), shares, spread, penalties.z_loss, one_each)

    def of_tokens(self, start: tf.Tensor, stop: tf.Tensor) -> "Targets":
        """Those of a range of the tokens. Its size depends on the data, so not under XLA."""
        first, last = tf.unstack(tf.searchsorted(self.owners, [start, stop]), 2)
        return dataclasses.replace(
            self,
            ids=self.ids[first:last],
            owners=self.owners[first:last] - start,
            shares=self.shares[first:last],
            spread=None if self.spread is None else self.spread[start:stop],
        )

    def losses(self, sums: Sums) -> tf.Tensor:
        """The `[N]` losses."""
        log_total = sums.total.result()
        of_labels = tf.math.multiply_no_nan(sums.label_logits, self.shares)
        losses = log_total - self.per_token(of_labels, log_total)
        if self.spread is not None:
            losses -= self.spread * sums.logit_sums
        return losses + self.z_loss * tf.square(log_total) if self.z_loss else losses

    def slopes(self, log_total: tf.Tensor, d_losses: tf.Tensor) -> Slopes:
        """The gradient of `losses`."""
        return Slopes(
            d_losses * (1 + 2 * self.z_loss * log_total) if self.z_loss else d_losses,
            -self.per_label(d_losses) * self.shares,
            None if self.spread is None else -d_losses * self.spread,
        )

    def per_label(self, values: tf.Tensor) -> tf.Tensor:
        """`[N, ...]` as `[L, ...]`."""
        return values if self.one_each else tf.gather(values, self.owners)

    def per_token(self, values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """`[L, ...]` summed to the `[N, ...]` of `like`."""
        if self.one_each:
            return values
        return tf.math.unsorted_segment_sum(values, self.owners, size_of(like, 0))
