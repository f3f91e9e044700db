"""The sampled loss in the form of a `softmax_loss_function`, and how the drop-ins call one."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike, TableLike
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import Unreduced, reduce
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.from_logits import function_losses, is_one_hot, logit_losses
from sampled_seq_loss.losses.options import LossOptions
from sampled_seq_loss.losses.sampled import sampled_softmax_loss
from sampled_seq_loss.sampling.drawing import Sampling

LossFunction = Callable[..., tf.Tensor]

COMPAT_NAMES = ArgumentNames(
    hidden="`logits`", padding_advice="If that is padding, give it a weight of 0."
)
# What `sampled_softmax_loss` takes beyond its data, padding and reduction.
_OPTIONS = sorted({*LossOptions.names(), "seed", "likely", "training"} - {"ignore_class"})


def sampled_loss_function(
    embeddings: TableLike,
    bias: TableLike | None = None,
    num_sampled: int | None = None,
    **options: Any,
) -> LossFunction:
    """A `softmax_loss_function` that samples. Pass the projection's input as the logits.

    Args:
        embeddings: The `[V, H]` table: a tensor, a variable, or a list of consecutive blocks of
            its rows.
        bias: `[V]` in the same forms, or None.
        num_sampled: The number of ids in a draw. By default the library chooses.
        **options: `sampler`, `negatives`, `seed`, `likely`, `objective`, `label_smoothing`,
            `z_loss`, `remove_accidental_hits`, `similarity`, `temperature`, `soft_cap`,
            `exclude`, `max_tokens` and `training`. They go to `sampled_softmax_loss`.

    Returns:
        A function from `labels` `[N]` and `logits` `[N, H]` to `[N]` losses.

    Examples:
        >>> from sampled_seq_loss.compat import sequence_loss
        >>> function = sampled_loss_function(tf.zeros([40000, 8]), None, 64, training=False)
        >>> hidden = tf.ones([1, 2, 8])
        >>> loss = sequence_loss(hidden, [[3, 1]], [[1, 1]], softmax_loss_function=function)
        >>> round(float(loss), 3)  # ln 40,000
        10.597
    """
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"The sampled loss takes the options {_OPTIONS}. Received: {unknown}.")
    Sampling(num_sampled, options.get("sampler"), options.get("negatives", "batch"))
    return SampledLoss(embeddings=embeddings, bias=bias, num_sampled=num_sampled, **options)


class SampledLoss:
    """The drop-ins recognise it and hand it whole sequences, which some options need."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self.on_sequences: Callable[..., tuple[tf.Tensor, Tokens]] = functools.partial(
            sampled_softmax_loss, **arguments
        )

    def in_evaluation(self) -> "SampledLoss":
        """The exact loss of a batch of any size, unless the caller has chosen `training`."""
        if "training" in self._arguments:
            return self
        return SampledLoss(**self._arguments | {"training": False, "max_tokens": None})

    @without_autograph
    def __call__(self, labels: RaggedLike, logits: RaggedLike) -> DenseOrRagged:
        return reduce(*self.on_sequences(labels, logits, reduction=Unreduced(COMPAT_NAMES)), "none")


def token_losses(
    function: LossFunction | None,
    labels: DenseOrRagged,
    logits: RaggedLike,
    weights: RaggedLike | None,
    names: ArgumentNames,
) -> tuple[tf.Tensor, Tokens]:
    """The `[N]` losses of `function`, or without one the cross-entropies; and the packed tokens."""
    if isinstance(function, SampledLoss):
        return function.on_sequences(labels, logits, weights=weights, reduction=Unreduced(names))
    if function is None and not is_one_hot(labels):
        return logit_losses(labels, logits, Padding(weights), names)
    return function_losses(function, labels, logits, Padding(weights), names)


def without_mask(logits: DenseOrRagged) -> DenseOrRagged:
    """The original functions know nothing of Keras masks."""
    return tf.identity(logits)
