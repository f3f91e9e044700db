"""From a draw of candidates to each token's loss, and when the exact loss takes its place."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, get_args

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor, is_number, one_of, require_bool, require_number
from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.types import Flag, Implementation, Objective
from sampled_seq_loss.batch.reduction import Unreduced
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses import reference
from sampled_seq_loss.losses.fused import fused_losses
from sampled_seq_loss.losses.objectives import OBJECTIVES, Scored
from sampled_seq_loss.projection.computed import ComputedTable
from sampled_seq_loss.projection.exact import exact_losses
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.targets import Penalties
from sampled_seq_loss.sampling.candidates import Candidates
from sampled_seq_loss.sampling.drawing import Sampling
from sampled_seq_loss.sampling.guided import refuse_computed_rows, refuse_options


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The arguments that say how logits become a loss."""

    objective: Objective = "softmax"
    label_smoothing: float = 0.0
    implementation: Implementation = "fused"
    remove_accidental_hits: bool | None = None
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        one_of("objective", self.objective, get_args(Objective))
        one_of("implementation", self.implementation, get_args(Implementation))
        smoothing = self.label_smoothing
        if not is_number(smoothing) or not 0 <= float(smoothing) <= 1:
            raise ValueError(
                f"`label_smoothing` must be a number from 0 to 1. Received: {smoothing!r}."
            )
        require_number("z_loss", self.z_loss, "of 0 or more", lambda x: x >= 0)
        if self.remove_accidental_hits is not None:
            require_bool("remove_accidental_hits", self.remove_accidental_hits)
        for name, value in (("label_smoothing", smoothing), ("z_loss", self.z_loss)):
            if value and self.objective == "nce":
                raise ValueError(f"With objective='nce', `{name}` must be 0. Received: {value!r}.")
            if value and not self.removes_hits:
                raise ValueError(
                    f"With remove_accidental_hits=False, `{name}` must be 0. Received: {value!r}."
                )

    @property
    def removes_hits(self) -> bool:
        """Whether a label that is drawn leaves its own token's candidates."""
        given = self.remove_accidental_hits
        return OBJECTIVES[self.objective].removes_hits if given is None else bool(given)

    @property
    def penalties(self) -> Penalties:
        """The terms beside the cross-entropy, as Python numbers, which fit any tensor's type."""
        return Penalties(float(self.label_smoothing), float(self.z_loss))

    def check_sampling(self, sampling: Sampling) -> None:
        """A guided sample stands for the exact softmax, which has none of these options."""
        if sampling.is_guided:
            refuse_options(
                {
                    "objective='nce'": self.objective == "nce",
                    "implementation='tf.nn'": self.implementation == "tf.nn",
                    "remove_accidental_hits=False": self.remove_accidental_hits is not None
                    and not self.remove_accidental_hits,
                }
            )

    def check_supports(self, tokens: Tokens, projection: Projection, sampling: Sampling) -> None:
        """Requires the sampler and the implementation to have every option of the call."""
        self.check_sampling(sampling)
        if sampling.is_guided and isinstance(projection.given.embeddings, ComputedTable):
            refuse_computed_rows("a ComputedTable")
        if self.implementation == "tf.nn":
            reference.check_supported(tokens, projection, sampling.negatives, self.penalties)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspected(Unreduced):
    """An `Unreduced` whose caller makes the exact losses itself, to learn more from that pass."""

    exact_losses: Callable[[Tokens, Projection, Penalties], tf.Tensor]


class Estimate(NamedTuple):
    """What a training loss that is not the cross-entropy tells of it."""

    cross_entropies: tf.Tensor  # [N], rough
    classes_scored: int  # For each token, which says what the loss cost.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Observed(Unreduced):
    """An `Unreduced` whose caller is told whenever the losses are not the cross-entropies."""

    tell: Callable[[Estimate], None]


def score(
    tokens: Tokens, projection: Projection, candidates: Candidates, scoring: Scoring
) -> Scored:
    """Scores the labels against their candidates."""
    if scoring.implementation == "tf.nn":
        losses = reference.reference_losses(
            tokens, projection, candidates, scoring.objective, scoring.removes_hits
        )
        scored = Scored(losses, lambda: losses)
    else:
        objective = OBJECTIVES[scoring.objective](tokens, candidates, scoring.penalties)
        scored = fused_losses(projection, objective, scoring.removes_hits)
    return scored._replace(losses=nan_where(scored.losses, candidates.bad))


def sampled_or_exact(
    samples: Flag,
    sampled: Callable[[Projection], tf.Tensor],
    tokens: Tokens,
    projection: Projection,
    scoring: Scoring,
    summed: bool,
) -> tf.Tensor:
    """The `[N]` losses of `sampled` if `samples` is true, and otherwise the exact ones."""

    def exact(wanted: Flag = True) -> tf.Tensor:
        return exact_losses(tokens, projection, scoring.penalties, summed=summed, wanted=wanted)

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
