"""The hidden states of a batch, as the caller passed them."""

import dataclasses

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.names import LOSS_NAMES, ArgumentNames
from sampled_seq_loss.base.private_apis import keras_mask
from sampled_seq_loss.base.tensors import FLOAT_TYPES
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike
from sampled_seq_loss.batch.sequences import is_ragged


@dataclasses.dataclass(frozen=True)
class States:
    """Floats of `[B, T, H]`, dense or ragged, or of `[N, H]`."""

    values: DenseOrRagged
    mask: tf.Tensor | None = None  # False at padding.

    @property
    def one_step(self) -> bool:
        """Whether there is no time axis."""
        return self.values.shape.rank == 2

    @property
    def sequences(self) -> DenseOrRagged:
        """The values with a time axis."""
        return self.values[:, None] if self.one_step else self.values


def read_states(hidden: RaggedLike, names: ArgumentNames = LOSS_NAMES) -> States:
    """The validated hidden states, with their Keras mask."""
    mask, name = keras_mask(hidden), names.hidden
    values = as_tensor(name, hidden, ragged=True)
    if values.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must have a float type. Received: {values.dtype.name}.")
    if is_ragged(values):
        if values.shape.rank != 3 or values.ragged_rank != 1:
            raise ValueError(
                f"A ragged {name} must be [B, (T), H] with ragged_rank=1. Received: shape "
                f"{values.shape} with ragged_rank={values.ragged_rank}."
            )
    elif values.shape.rank not in (2, 3):
        raise ValueError(f"{name} must be [B, T, H] or [N, H]. Received: shape {values.shape}.")
    return States(values, None if mask is None else keras.ops.convert_to_tensor(mask))
