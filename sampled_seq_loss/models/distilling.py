"""A teacher's part in the training step of a converted model."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, get_args

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import one_of, require_number
from sampled_seq_loss.base.guards import fail_if, nan_where
from sampled_seq_loss.base.types import Config, Divergence, Nested
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.models.batches import Batch
from sampled_seq_loss.models.recording import Recording
from sampled_seq_loss.projection.teachers import Teacher
from sampled_seq_loss.sampling.sizes import default_size


@dataclasses.dataclass(frozen=True)
class Teaching:
    """The arguments of `from_model` that say how. A trainer saves them."""

    teacher_weight: float = 0.5
    teacher_temperature: float = 1.0
    divergence: Divergence = "forward"

    def __post_init__(self) -> None:
        require_number("teacher_weight", self.teacher_weight, "from 0 to 1", lambda x: 0 <= x <= 1)
        require_number("teacher_temperature", self.teacher_temperature, "above 0", lambda x: x > 0)
        one_of("divergence", self.divergence, get_args(Divergence))


class Source(NamedTuple):
    """A teacher's model."""

    body: keras.Layer
    run: Callable[[Nested], Teacher]  # From a batch's inputs.


@dataclasses.dataclass(frozen=True)
class Distilling:
    """To Keras this is a plain object, so the teacher is neither trained nor saved."""

    teaching: Teaching
    source: Source | None  # None in a trainer that was loaded or resized.
    tracker: keras.metrics.Mean = dataclasses.field(
        default_factory=lambda: keras.metrics.Mean(name="divergence")
    )

    def teacher_for(self, inputs: Nested, recording: Recording) -> Teacher:
        """`recording` is the step's, and learns of the teacher's faults too."""
        if self.source is None:
            raise ValueError(
                "A trainer that is loaded or resized must get its teacher again. Received: a "
                "training step without it. Call `set_teacher` with that model, or with None for "
                "the labels alone."
            )
        with recording.beside(self.source.body):
            return self.source.run(inputs)

    def divergence(
        self, head: SampledSoftmax, teacher: Teacher, batch: Batch, options: Config
    ) -> tf.Tensor:
        """The mean over this replica's tokens. It samples wherever the head does, and it can."""
        teaching, size = self.teaching, None
        if teaching.divergence == "forward" and not head._options.sampling.is_exact(
            head.vocab_size
        ):
            size = head.num_sampled or default_size(head.vocab_size, "batch")
        return head.distillation_loss(
            teacher,
            batch.hidden,
            labels=batch.labels,
            divergence=teaching.divergence,
            temperature=teaching.teacher_temperature,
            num_sampled=size,
            max_tokens=head.max_tokens,
            **batch.options | options,
        )

    def mixed(self, of_labels: tf.Tensor, divergence: tf.Tensor) -> tf.Tensor:
        """The square of the temperature keeps the two gradients in proportion."""
        weight, temperature = (
            float(self.teaching.teacher_weight),
            float(self.teaching.teacher_temperature),
        )
        is_broken = fail_if(
            tf.math.is_finite(of_labels) & ~tf.math.is_finite(divergence),
            "The divergence from `teacher` must be finite. Received: {value}. The teacher has a "
            "NaN, or one side excludes a class that the other needs.",
            value=divergence,
        )
        divergence = nan_where(divergence, is_broken)
        soft = weight * temperature**2 * divergence
        return soft if weight == 1 else (1 - weight) * of_labels + soft
