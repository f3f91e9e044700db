"""Perplexity as a Keras metric."""

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, serializable
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.private_apis import is_keras_softmax, lower_is_better
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Config, RaggedLike, ScalarLike
from sampled_seq_loss.batch.padding import Padding, check_ignore_class, from_sample_weight
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.losses.from_logits import logit_losses

METRIC_NAMES = ArgumentNames(
    labels="`y_true`",
    hidden="`y_pred`",
    weights="`sample_weight`",
    padding_advice="If that is padding, set `ignore_class` or `sample_weight`.",
)


@serializable
class Perplexity(keras.metrics.Metric):
    """`exp` of the mean cross-entropy of all tokens so far, whatever their batching.

    In a `SequenceModel` it takes the exact losses and needs no logits. In any other Keras model
    it takes `[B, T]` ids and `[B, T, V]` logits. Before the first token its result is NaN.

    Args:
        ignore_class: A label that is not scored.
        from_logits: False if an ordinary Keras model ends in a softmax.
        name: The name in the logs.
        dtype: That of the sums and the result.

    Examples:
        >>> metric = Perplexity()
        >>> metric.update_from_sum(100 * 1.0, count=100)
        >>> metric.update_from_sum(10 * 3.0, count=10)
        >>> round(float(metric.result()), 2)
        3.26
    """

    def __init__(
        self,
        ignore_class: int | None = None,
        from_logits: bool = True,
        name: str = "perplexity",
        dtype: str | None = None,
    ) -> None:
        require_tensorflow_backend("Perplexity")
        check_ignore_class(ignore_class)
        super().__init__(name=name, dtype=dtype)
        lower_is_better(self)
        self.ignore_class, self.from_logits = ignore_class, from_logits
        self._total, self._count = (
            self.add_variable((), "zeros", self.dtype, name=name) for name in ("total", "count")
        )

    @without_autograph
    def update_state(
        self, y_true: RaggedLike, y_pred: RaggedLike, sample_weight: RaggedLike | None = None
    ) -> None:
        """Adds a batch. A Keras mask on `y_pred` marks padding, as does a weight of zero."""
        if self.from_logits and is_keras_softmax(y_pred):
            raise ValueError(
                "`y_pred` must be logits, unless `from_logits` is False. Received: the output of "
                "a softmax."
            )
        padding = Padding(from_sample_weight(sample_weight), ignore_class=self.ignore_class)
        losses, tokens = logit_losses(y_true, y_pred, padding, METRIC_NAMES, self.from_logits)
        self.update_from_sum(reduce(losses, tokens, "sum"), tf.reduce_sum(tokens.weights))

    def update_from_sum(self, total: ScalarLike, count: ScalarLike) -> None:
        """Adds a batch's exact loss with `reduction="sum"`, and its number of real tokens."""
        self._total.assign_add(tf.cast(total, self.dtype))
        self._count.assign_add(tf.cast(count, self.dtype))

    def result(self) -> tf.Tensor:
        """The perplexity of all tokens since the last `reset_state`."""
        return tf.exp(tf.convert_to_tensor(self._total) / tf.convert_to_tensor(self._count))

    def get_config(self) -> Config:
        own = {"ignore_class": self.ignore_class, "from_logits": self.from_logits}
        return super().get_config() | own
