"""Names for the kinds of value that the library takes and returns."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import keras
import numpy.typing as npt
import tensorflow as tf

Variable: TypeAlias = tf.Variable | keras.Variable
DenseOrRagged: TypeAlias = tf.Tensor | tf.RaggedTensor
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
# A tensor where the value is not known while tracing.
Size: TypeAlias = int | tf.Tensor
Flag: TypeAlias = bool | tf.Tensor
Shape: TypeAlias = Sequence[int | None]

# What callers pass, before it is validated.
TensorLike: TypeAlias = tf.Tensor | Variable | npt.ArrayLike
RaggedLike: TypeAlias = TensorLike | tf.RaggedTensor
ScalarLike: TypeAlias = float | tf.Tensor | Variable
TableLike: TypeAlias = TensorLike | Sequence[TensorLike]
SeedLike: TypeAlias = int | keras.random.SeedGenerator | TensorLike
Nested: TypeAlias = RaggedLike | Sequence["Nested"] | Mapping[str, "Nested"] | None
# For a result that has the nested structure of an argument.
Structure = TypeVar("Structure")

# What Keras saves of an object.
Config: TypeAlias = dict[str, Any]

Negatives: TypeAlias = Literal["batch", "sequence", "timestep", "token"]
Similarity: TypeAlias = Literal["dot", "cosine"]
Divergence: TypeAlias = Literal["forward", "reverse", "jensen_shannon"]
Objective: TypeAlias = Literal["softmax", "nce"]
Implementation: TypeAlias = Literal["fused", "tf.nn"]
Reduction: TypeAlias = Literal[
    "mean", "mean_nonzero", "mean_over_sequences", "sum", "per_sequence", "none"
]
