"""Perplexity as a Keras metric."""

from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import reworded
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, serializable
from sampled_seq_loss.base.private_apis import is_keras_softmax, lower_is_better
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.packing import PADDING_ADVICE
from sampled_seq_loss.batch.padding import check_ignore_class, from_sample_weight
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.losses.from_logits import logit_losses

_WORDING = {
    PADDING_ADVICE: "If that is padding, set `ignore_class` or `sample_weight`.",
    "`labels`": "`y_true`",
    "`hidden`": "`y_pred`",
    "`weights`": "`sample_weight`",
}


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
        dtype: Any = None,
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
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Adds a batch. A Keras mask on `y_pred` marks padding, as does a weight of zero."""
        if self.from_logits and is_keras_softmax(y_pred):
            raise ValueError(
                "`y_pred` must be logits, unless `from_logits` is False. Received: the output of "
                "a softmax."
            )
        with reworded(_WORDING):
            losses, tokens = logit_losses(
                y_true,
                y_pred,
                from_logits=self.from_logits,
                weights=from_sample_weight(sample_weight),
                ignore_class=self.ignore_class,
            )
        self.update_from_sum(reduce(losses, tokens, "sum", None), tf.reduce_sum(tokens.weights))

    def update_from_sum(self, total: Any, count: Any) -> None:
        """Adds a batch's exact loss with `reduction="sum"`, and its number of real tokens."""
        self._total.assign_add(tf.cast(total, self.dtype))
        self._count.assign_add(tf.cast(count, self.dtype))

    def result(self) -> tf.Tensor:
        return tf.exp(tf.convert_to_tensor(self._total) / tf.convert_to_tensor(self._count))

    def get_config(self) -> dict[str, Any]:
        own = {"ignore_class": self.ignore_class, "from_logits": self.from_logits}
        return super().get_config() | own
