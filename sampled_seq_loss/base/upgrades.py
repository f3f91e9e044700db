"""Where today's classes let `saved` rewrite what an earlier release wrote."""

import functools
from collections.abc import Mapping

import keras
import tensorflow as tf

from sampled_seq_loss.base.types import TensorLike


@functools.singledispatch
def upgrade_head(head: keras.Layer) -> None:
    """Adjusts a head that was loaded for a `SequenceModel`, before the model is made."""


@functools.singledispatch
def upgraded_variables(
    layer: keras.Layer, store: Mapping[str, TensorLike]
) -> Mapping[str, TensorLike]:
    """The layer's own variables from a Keras file, as today's layer would have saved them."""
    return store


@functools.singledispatch
def former_variable(layer: keras.Layer, name: str) -> tf.Variable | None:
    """Where a TensorFlow checkpoint is to restore an attribute that the layer no longer has."""
    return None
