"""From a draw of candidates to each token's loss, and when the exact loss takes its place."""

import dataclasses
from collections.abc import Callable
from typing import get_args

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_number, one_of, require_bool
from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.types import Flag, Implementation, Negatives, Objective
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses import reference
from sampled_seq_loss.losses.fused import fused_losses
from sampled_seq_loss.losses.objectives import OBJECTIVES
from sampled_seq_loss.projection.exact import exact_losses
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.sampling.candidates import Candidates


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The arguments that say how logits become a loss."""

    objective: Objective = "softmax"
    label_smoothing: float = 0.0
    implementation: Implementation = "fused"
    remove_accidental_hits: bool | None = None

    def __post_init__(self) -> None:
        one_of("objective", self.objective, get_args(Objective))
        one_of("implementation", self.implementation, get_args(Implementation))
        smoothing = self.label_smoothing
        if not is_number(smoothing) or not 0 <= float(smoothing) <= 1:
            raise ValueError(
                f"`label_smoothing` must be a number from 0 to 1. Received: {smoothing!r}."
            )
        if self.objective == "nce" and smoothing:
            raise ValueError(
                f"With objective='nce', `label_smoothing` must be 0. Received: {smoothing!r}."
            )
        if self.remove_accidental_hits is not None:
            require_bool("remove_accidental_hits", self.remove_accidental_hits)
        if smoothing and not self.removes_hits:
            raise ValueError(
                "With remove_accidental_hits=False, `label_smoothing` must be 0. "
                f"Received: {smoothing!r}."
            )

    @property
    def removes_hits(self) -> bool:
        """Whether a label that is drawn leaves its own token's candidates."""
        given = self.remove_accidental_hits
        return OBJECTIVES[self.objective].removes_hits if given is None else bool(given)

    @property
    def smoothing(self) -> float:
        """`label_smoothing` as a Python number, which takes the type of any tensor."""
        return float(self.label_smoothing)

    def check_supports(self, tokens: Tokens, projection: Projection, negatives: Negatives) -> None:
        """Requires the implementation to have every option of the call."""
        if self.implementation == "tf.nn":
            reference.check_supported(tokens, projection, negatives, self.smoothing)


def score(
    tokens: Tokens, projection: Projection, candidates: Candidates, scoring: Scoring
) -> tf.Tensor:
    """The `[N]` sampled losses."""
    if scoring.implementation == "tf.nn":
        losses = reference.reference_losses(
            tokens, projection, candidates, scoring.objective, scoring.removes_hits
        )
    else:
        objective = OBJECTIVES[scoring.objective](tokens, candidates, scoring.smoothing)
        losses = fused_losses(projection, objective, scoring.removes_hits)
    return nan_where(losses, candidates.bad)


def sampled_or_exact(
    samples: Flag,
    sampled: Callable[[Projection], tf.Tensor],
    tokens: Tokens,
    projection: Projection,
    scoring: Scoring,
) -> tf.Tensor:
    """The `[N]` losses of `sampled` if `samples` is true, and otherwise the exact ones."""

    def exact(wanted: Flag = True) -> tf.Tensor:
        return exact_losses(tokens, projection, scoring.smoothing, wanted)

    if isinstance(samples, bool):
        return sampled(projection) if samples else exact()
    if not projection.runtime.compiled:
        return tf.cond(samples, lambda: sampled(projection), exact)
    # XLA loses static sizes between a `tf.cond` and its gradient. So both losses are in the
    # program, and the costly one skips its loops when it is not wanted.
    dense = dataclasses.replace(projection, table=projection.table.with_dense_gradients())
    return tf.where(samples, sampled(dense), exact(~samples))


def read_training(training: Flag | None) -> Flag:
    """True, False, or a tensor whose value is not known yet."""
    if isinstance(training, bool | np.bool_):
        return bool(training)
    message = "`training` must be a bool or a scalar bool tensor. Received: {!r}."
    if training is None:
        raise TypeError(message.format(None) + " In a Keras `call`, pass bool(training).")
    flag = as_tensor("training", training)
    if flag.dtype != tf.bool or flag.shape.rank != 0:
        raise TypeError(message.format(training))
    known = tf.get_static_value(flag)
    return flag if known is None else bool(known)
