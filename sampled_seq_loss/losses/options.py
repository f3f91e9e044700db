"""The options of a loss that hold for every batch, as one value."""

import dataclasses
from typing import Any

from sampled_seq_loss.base.types import Negatives, Objective, Similarity
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.losses.scoring import Scoring
from sampled_seq_loss.projection.logits import check_logit_options
from sampled_seq_loss.sampling.drawing import Sampling
from sampled_seq_loss.sampling.request import Sampler


@dataclasses.dataclass(frozen=True)
class LogitOptions:
    """Those that make the logits. Every loss and search takes them by these names."""

    similarity: Similarity = "dot"
    temperature: float = 1.0
    soft_cap: float | None = None
    exclude: tuple[int, ...] | None = None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]


@dataclasses.dataclass(frozen=True)
class LossOptions(LogitOptions):
    """Keywords of `sampled_softmax_loss`, checked."""

    num_sampled: int | None = None
    sampler: Sampler | None = None
    negatives: Negatives = "batch"
    objective: Objective = "softmax"
    remove_accidental_hits: bool | None = None
    ignore_class: int | None = None
    max_tokens: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        check_logit_options(self.similarity, self.temperature, self.soft_cap)
        Padding(ignore_class=self.ignore_class, max_tokens=self.max_tokens)
        Scoring(
            self.objective, self.label_smoothing, "fused", self.remove_accidental_hits, self.z_loss
        ).check_sampling(self.sampling)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.num_sampled, self.sampler, self.negatives)

    def keywords(self, kind: type[LogitOptions] | None = None) -> dict[str, Any]:
        """All of them, or those of `kind`."""
        return {name: getattr(self, name) for name in (kind or self).names()}

    def in_evaluation(self) -> "LossOptions":
        """For the plain cross-entropy of a batch of any size."""
        return dataclasses.replace(self, label_smoothing=0.0, z_loss=0.0, max_tokens=None)
