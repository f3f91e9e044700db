"""The sampler that follows the model's own probabilities, and how it picks its classes."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import tensorflow as tf

from sampled_seq_loss.base.indexing import flags_at
from sampled_seq_loss.base.keras_objects import serializable
from sampled_seq_loss.base.seeds import other_seed, uniform
from sampled_seq_loss.base.types import Config, Size
from sampled_seq_loss.projection.spans import Span, on_each
from sampled_seq_loss.sampling.request import Draw, SampleRequest


@serializable
class GuidedSampler:
    """Gives the exact loss, and a sparse gradient whose mean over the draws is the exact one.

    One forward pass over all classes finds each token's loss, and how much each class matters to
    the batch. The gradient then comes from the batch's labels and `num_sampled` further classes,
    drawn by that measure. It needs no counts and no order of the ids, so it suits any tokeniser
    and a pretrained model. A step costs under half of the full softmax's, and grows with V.

    All tokens share one draw, and the objective is the softmax. So it does not go with
    `negatives`, `likely`, `objective="nce"` or `remove_accidental_hits=False`. Nor does it take a
    computed table or `implementation="tf.nn"`.

    Examples:
        >>> from sampled_seq_loss import sampled_softmax_loss
        >>> hidden, table = tf.ones([2, 8]), tf.Variable(tf.zeros([40000, 8]))
        >>> with tf.GradientTape() as tape:
        ...     loss = sampled_softmax_loss(
        ...         [3, 1], hidden, table, num_sampled=64, sampler=GuidedSampler()
        ...     )
        >>> round(float(loss), 3), len(tape.gradient(loss, table).indices)  # ln 40,000
        (10.597, 66)

    Reference: Duffield, Lund and Thorup 2007, "Priority Sampling for Estimation of Arbitrary
    Subset Sums".
    """

    def __call__(self, request: SampleRequest) -> Draw:
        """Raises a `TypeError`: this sampler draws only inside a loss."""
        raise TypeError(
            "A GuidedSampler must itself be the `sampler` of a loss, since it draws from that "
            "loss's logits. Received: a call from other code."
        )

    def get_config(self) -> Config:
        """What a `.keras` file needs to make the sampler again."""
        return {}

    @classmethod
    def from_config(cls, config: Config) -> "GuidedSampler":
        """The inverse of `get_config`."""
        return cls(**config)


def refuse_options(options: Mapping[str, bool]) -> None:
    """Fails for those of `options` that are in use, since none goes with a guided sample."""
    if used := [option for option, is_used in options.items() if is_used]:
        raise ValueError(
            "With a GuidedSampler, the loss is the exact softmax, and one draw of 1 or more "
            f"classes serves the whole batch. Received: {', '.join(used)}. Leave that out, or use "
            "another sampler."
        )


def refuse_computed_rows(name: str) -> NoReturn:
    """Fails for the argument `name`, whose rows a guided step would all have to compute."""
    raise ValueError(
        f"With {name}, `sampler` must not be a GuidedSampler, which needs every row at every step. "
        "Received: one. Leave `sampler` out, or use a UnigramSampler."
    )


def draw_by_priority(
    spans: Sequence[Span],
    sizes: Sequence[tf.Tensor],
    certain: tf.Tensor,
    num_sampled: Size,
    seed: tf.Tensor,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """`num_sampled` ids beside the `certain` ones, and each span's weights for whichever are kept.

    The ids have the highest `size / uniform`. Given the next highest, which is a threshold, a
    class is kept with the chance `min(1, size / threshold)`, and its weight is the inverse.
    If the other classes run out, some of the ids are certain ones.
    """

    def mark(span: Span) -> tf.Tensor:
        columns, inside = span.find(certain)
        return flags_at(columns[:, None], inside, [span.size])

    def prioritise(span: Span, sizes: tf.Tensor, is_certain: tf.Tensor) -> tf.Tensor:
        numbers = tf.cast(uniform([span.size], other_seed(seed, span.first)), sizes.dtype)
        return tf.where(is_certain, tf.zeros_like(sizes), sizes / numbers)

    def weigh(_: Span, sizes: tf.Tensor, is_certain: tf.Tensor) -> tf.Tensor:
        return tf.where(is_certain, tf.ones_like(sizes), tf.maximum(threshold / sizes, 1))

    marks = on_each(spans, mark)
    priorities, ids = highest(spans, on_each(spans, prioritise, sizes, marks), num_sampled + 1)
    threshold = priorities[-1]
    return ids[:-1], on_each(spans, weigh, sizes, marks)


def highest(
    spans: Sequence[Span], values: Sequence[tf.Tensor], count: Size
) -> tuple[tf.Tensor, tf.Tensor]:
    """The top `count` of a number for each class, and their int32 ids. No others travel."""
    tops = on_each(spans, lambda span, x: tf.math.top_k(x, tf.minimum(count, span.size)), values)
    if len(tops) == 1:
        return tops[0].values, tops[0].indices
    ids = tf.concat([top.indices + span.first for span, top in zip(spans, tops, strict=True)], 0)
    found, places = tf.math.top_k(tf.concat([top.values for top in tops], 0), count)
    return found, tf.gather(ids, places)
