"""The bias from which a model starts as a unigram model."""

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from sampled_seq_loss.base.checks import require_number
from sampled_seq_loss.base.keras_objects import serializable
from sampled_seq_loss.base.types import Config, Shape
from sampled_seq_loss.sampling.frequencies import (
    decode_counts,
    encode_counts,
    read_counts,
    without_zeros,
)


@serializable
class UnigramBias(keras.initializers.Initializer):
    """Initialises a `[V]` bias to the log of each class's frequency.

    Sampled training moves a rare class's bias seldom, so from zero it takes long to get there.

    Args:
        counts: `[V]`, how often each class is a label. A zero is read as half of the smallest
            positive count, and at most 0.5.
        temperature: That of the loss, which divides the bias by it.

    Examples:
        >>> bias = tf.Variable(UnigramBias([6, 1, 3])([3]))
        >>> [round(float(x), 3) for x in tf.exp(bias)]
        [0.6, 0.1, 0.3]
    """

    def __init__(self, counts: npt.ArrayLike, temperature: float = 1.0) -> None:
        require_number("temperature", temperature, "above 0", lambda x: x > 0)
        self._counts, self._temperature = read_counts(counts), float(temperature)

    def __call__(self, shape: Shape, dtype: str | tf.DType | None = None) -> tf.Tensor:
        if tuple(shape) != self._counts.shape:
            raise ValueError(
                f"The bias must be [V], like the {len(self._counts)} `counts`. "
                f"Received: shape {tuple(shape)}."
            )
        logs = np.log(without_zeros(self._counts))
        bias = (logs - np.logaddexp.reduce(logs)) * self._temperature
        return tf.cast(tf.constant(bias), dtype or keras.config.floatx())

    def get_config(self) -> Config:
        return {"counts": encode_counts(self._counts), "temperature": self._temperature}

    @classmethod
    def from_config(cls, config: Config) -> "UnigramBias":
        return cls(**decode_counts(config))
