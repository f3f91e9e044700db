"""The drop-ins for `tfa.seq2seq`."""

import dataclasses

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, restore, serializable
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.private_apis import under_tape
from sampled_seq_loss.base.replicas import count_replicas, share_of_replica, sum_over_replicas
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Config, RaggedLike
from sampled_seq_loss.batch.padding import from_sample_weight
from sampled_seq_loss.batch.reduction import legacy_mean, reduce
from sampled_seq_loss.compat.sampled_function import (
    COMPAT_NAMES,
    LossFunction,
    SampledLoss,
    token_losses,
    without_mask,
)

_FUNCTION_NAMES = dataclasses.replace(COMPAT_NAMES, labels="`targets`")
_KERAS_NAMES = dataclasses.replace(
    COMPAT_NAMES, labels="`y_true`", hidden="`y_pred`", weights="`sample_weight`"
)
_FLAGS = (
    "average_across_timesteps",
    "average_across_batch",
    "sum_over_timesteps",
    "sum_over_batch",
)


@without_autograph
def sequence_loss(
    logits: RaggedLike,
    targets: RaggedLike,
    weights: RaggedLike,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: LossFunction | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """The weighted cross-entropy of `tfa.seq2seq.sequence_loss`.

    Beyond the original, a token of weight zero is inert whatever its target and logits, and the
    time axes may differ by such tokens, as they do after a dynamic decoder.

    Both kinds of flag give a mean. `average_*` divides by the sum of the weights, and `sum_*` by
    the number of non-zero weights; they cannot be mixed.

    Args:
        logits: `[B, T, V]`, or whatever `softmax_loss_function` takes on its last axis.
        targets: `[B, T]` ids, or `[B, T, V]` one-hot rows.
        weights: `[B, T]` like the targets.
        average_across_timesteps: Reduces T.
        average_across_batch: Reduces B.
        sum_over_timesteps: Reduces T.
        sum_over_batch: Reduces B.
        softmax_loss_function: Gets the N real tokens as `labels=` and `logits=`, and returns
            their `[N]` losses. `sampled_loss_function` makes one.
        name: The name scope of the ops.

    Returns:
        A scalar, `[B]`, `[T]` or `[B, T]`, with the T of `targets` and the type of `logits`.

    Examples:
        >>> targets, weights = [[3, 1, 0, 0, 0]], [[1.0, 1.0, 0.0, 0.0, 0.0]]
        >>> round(float(sequence_loss(tf.zeros([1, 2, 10]), targets, weights)), 4)
        2.3026
    """
    flags = average_across_timesteps, average_across_batch, sum_over_timesteps, sum_over_batch
    states = without_mask(as_tensor("logits", logits, ragged=True))
    with tf.name_scope(name or "sequence_loss"):
        loss, _ = _sequence_loss(
            states, targets, weights, flags, softmax_loss_function, _FUNCTION_NAMES
        )
        return tf.cast(loss, states.dtype)


@serializable
class SequenceLoss(keras.losses.Loss):
    """`sequence_loss` as a Keras loss, like `tfa.seq2seq.SequenceLoss`.

    Its defaults are the opposite of the function's: both `sum_*` flags are true. `sample_weight`
    may be None, a Keras mask on the logits marks padding, and half precision gives float32. With
    several replicas, scalar results and their gradients add up to the mean over all tokens.

    Args:
        average_across_timesteps: Reduces T, dividing by the sum of the weights.
        average_across_batch: Reduces B in the same way.
        sum_over_timesteps: Reduces T, dividing by the number of non-zero weights.
        sum_over_batch: Reduces B in the same way. The two kinds of flag cannot be mixed.
        softmax_loss_function: Gets the N real tokens as `labels=` and `logits=`, and returns
            their `[N]` losses. `sampled_loss_function` makes one. Unless that has `training` set,
            it samples only under a gradient tape, so `evaluate` and validation are exact.
        name: The name of the loss, and the name scope of its ops.

    Examples:
        >>> logits = tf.zeros([1, 3, 10])
        >>> loss = SequenceLoss()([[3, 1, 0]], logits, sample_weight=[[2.0, 2.0, 0.0]])
        >>> round(float(loss), 4)
        4.6052
    """

    def __init__(
        self,
        average_across_timesteps: bool = False,
        average_across_batch: bool = False,
        sum_over_timesteps: bool = True,
        sum_over_batch: bool = True,
        softmax_loss_function: LossFunction | None = None,
        name: str | None = None,
    ) -> None:
        require_tensorflow_backend("SequenceLoss")
        super().__init__(name=name, reduction=None)
        self.average_across_timesteps = average_across_timesteps
        self.average_across_batch = average_across_batch
        self.sum_over_timesteps = sum_over_timesteps
        self.sum_over_batch = sum_over_batch
        self.softmax_loss_function = softmax_loss_function
        _check_flags(self._flags)

    @property
    def _flags(self) -> tuple[bool, ...]:
        return tuple(getattr(self, flag) for flag in _FLAGS)

    @without_autograph
    def __call__(
        self, y_true: RaggedLike, y_pred: RaggedLike, sample_weight: RaggedLike | None = None
    ) -> tf.Tensor:
        """The loss of `[B, T]` ids or one-hot rows `y_true`, under `[B, T, V]` logits `y_pred`."""
        function = self.softmax_loss_function
        # Keras does not tell a loss whether it trains. TensorFlow 1 differentiates without a tape.
        may_train = under_tape() or not tf.compat.v1.executing_eagerly_outside_functions()
        if isinstance(function, SampledLoss) and not may_train:
            function = function.in_evaluation()
        with tf.name_scope(self.name):
            weights = from_sample_weight(sample_weight)
            loss, shares = _sequence_loss(
                y_pred, y_true, weights, self._flags, function, _KERAS_NAMES
            )
            if loss.shape.rank or count_replicas() == 1:
                return loss
            part = loss * share_of_replica(tf.reduce_sum(shares))
            # Keras weights the replicas' logs by their rows, so all report the same value.
            return part + tf.stop_gradient(sum_over_replicas(part) / count_replicas() - part)

    def get_config(self) -> Config:
        if isinstance(self.softmax_loss_function, SampledLoss):
            raise TypeError(
                "A SequenceLoss with a sampled `softmax_loss_function` holds variables, and cannot "
                "be saved. Use model.save_weights, or a SequenceModel."
            )
        function = keras.saving.serialize_keras_object(self.softmax_loss_function)
        flags = dict(zip(_FLAGS, self._flags, strict=True))
        return {**flags, "softmax_loss_function": function, "name": self.name}

    @classmethod
    def from_config(cls, config: Config) -> "SequenceLoss":
        return cls(**config | {"softmax_loss_function": restore(config["softmax_loss_function"])})


def _sequence_loss(
    logits: RaggedLike,
    targets: RaggedLike,
    weights: RaggedLike | None,
    flags: tuple[bool, ...],
    function: LossFunction | None,
    names: ArgumentNames,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss, and each token's `[B, T]` share of its denominator."""
    _check_flags(flags)
    average_time, average_batch, sum_time, sum_batch = flags
    labels = as_tensor(names.labels, targets, ragged=True)
    if (shape := as_tensor(names.hidden, logits, ragged=True).shape).rank != 3:
        raise ValueError(f"{names.hidden} must be [B, T, V]. Received: shape {shape}.")
    losses, tokens = token_losses(function, labels, logits, weights, names)
    shares = (tokens.unweighted() if sum_time or sum_batch else tokens).weights
    over_time, over_batch = average_time or sum_time, average_batch or sum_batch
    if not over_time and not over_batch:
        return reduce(losses, tokens, "none"), shares
    axis = None if over_time and over_batch else 1 if over_time else 0
    return legacy_mean(losses, tokens, shares, axis), shares


def _check_flags(flags: tuple[bool, ...]) -> None:
    if any(flags[:2]) and any(flags[2:]):
        chosen = [name for name, flag in zip(_FLAGS, flags, strict=True) if flag]
        raise ValueError(
            f"`average_across_*` and `sum_over_*` cannot be mixed. Received: True for {chosen}. "
            "Set the kind that you do not want to False."
        )
