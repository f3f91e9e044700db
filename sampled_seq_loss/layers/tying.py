"""Tying the head to an embedding: which of its tables and caps apply, and what cannot be copied."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.indexing import with_dense_gradient
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.private_apis import unwrap_variable
from sampled_seq_loss.base.types import Shape

_PROBED_IDS, _PROBED_LOGITS = 16, (1, 100)
# Relative to the largest number compared. TF32 rounds by up to 0.05%, and half precision by 0.4%.
_TOLERANCE, _HALF_TOLERANCE = 0.003, 0.02


def check_tie(tie_to: keras.layers.Embedding | None, vocab_size: int) -> None:
    """Requires None, or an embedding with a row for each class."""
    if tie_to is None:
        return
    if not isinstance(tie_to, keras.layers.Embedding):
        raise TypeError(f"`tie_to` must be a keras.layers.Embedding. Received: {tie_to!r}.")
    if tie_to.input_dim != vocab_size:
        raise ValueError(
            f"`tie_to` must have vocab_size={vocab_size} rows. Received: {tie_to.input_dim}."
        )


def read_width(shape: Shape, tie_to: keras.layers.Embedding | None, names: ArgumentNames) -> int:
    """H, from the shape of the hidden states that a layer is built for."""
    width = shape[-1] if len(shape) > 1 else None
    if width is None:
        raise ValueError(
            f"{names.hidden} must be [B, T, H] or [N, H] with H known. Received: shape {shape}."
        )
    if tie_to is not None and width != tie_to.output_dim:
        advice = f"End the body with Dense({tie_to.output_dim})."
        if width == tie_to.input_dim:
            advice = "That is already one logit for each class, so leave off the body's projection."
        raise ValueError(
            f"{names.hidden} must have the width of `tie_to`, {tie_to.output_dim}. Received: "
            f"shape {shape}. {advice}"
        )
    return width


# Keras and KerasHub each have a ReversibleEmbedding, so these go by its attributes.
def is_reversible(layer: keras.Layer) -> bool:
    """Whether `layer` is an embedding that also makes logits."""
    return isinstance(layer, keras.layers.Embedding) and hasattr(layer, "tie_weights")


def cap_of(tie_to: keras.layers.Embedding | None) -> float | None:
    """The soft cap of the layer's own logits."""
    return getattr(tie_to, "logit_soft_cap", None)


def has_reverse_table(tie_to: keras.layers.Embedding | None) -> bool:
    """Whether the layer makes its logits from a second table."""
    return not getattr(tie_to, "tie_weights", True)


def table_of(tie_to: keras.layers.Embedding, reverse: bool) -> keras.Variable | tf.Tensor:
    """The `[V, H]` table that the layer has now: its own, or that second one."""
    if tie_to.quantization_mode:
        raise ValueError(
            f"`tie_to` must not be quantised. Received: {tie_to.name!r}, in "
            f"{tie_to.quantization_mode}. Leave that layer out of `quantize`."
        )
    return as_table(tie_to.reverse_embeddings) if reverse else tie_to.embeddings


def as_table(kernel: keras.Variable | tf.Tensor) -> tf.Tensor:
    """An `[H, V]` matrix as `[V, H]`. Its gradient is dense."""
    return with_dense_gradient(tf.transpose(unwrap_variable(kernel)))


def has_keras_call(layer: keras.Layer) -> bool:
    """Whether the layer's `call` is Keras's own."""
    caller = next(kind for kind in type(layer).__mro__ if "call" in vars(kind))
    return caller.__module__.startswith("keras.")


def has_keras_lookup(layer: keras.Layer) -> bool:
    """Whether `layer` is an embedding whose `call` is Keras's own."""
    return isinstance(layer, keras.layers.Embedding) and has_keras_call(layer)


def looks_up_its_inputs(layer: keras.Layer) -> bool:
    """Whether `layer` is an embedding for which an id past its last row is a mistake.

    A subclass may hash its inputs first, so it is tried on the CPU, where that lookup fails.
    """
    if has_keras_lookup(layer):
        return True
    if not (isinstance(layer, keras.layers.Embedding) and layer.built):
        return False

    def takes(number: int) -> bool:
        try:
            layer.call(tf.constant([[number]]))
        except (TypeError, ValueError, LookupError, tf.errors.InvalidArgumentError):
            return False
        return True

    with tf.init_scope(), tf.device("CPU:0"), keras.StatelessScope():
        return takes(0) and not takes(layer.input_dim)


def is_like_table(
    tie_to: keras.layers.Embedding, logits_of: Callable[[tf.Tensor], tf.Tensor]
) -> bool:
    """False if a subclass computes something that `logits_of`, from its table alone, does not."""
    if has_keras_lookup(tie_to):
        return True
    with tf.init_scope():
        if not tf.executing_eagerly():
            return True
        try:
            with keras.StatelessScope(_as_if_trained(tie_to)):
                if is_reversible(tie_to):
                    return _has_logits(tie_to, logits_of)
                return _only_scales_and_shifts(tie_to)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):
            return False  # It needs other inputs than ids, or gives another shape.


def require_like_table(
    tie_to: keras.layers.Embedding, logits_of: Callable[[tf.Tensor], tf.Tensor]
) -> None:
    """Fails unless `is_like_table`."""
    if not is_like_table(tie_to, logits_of):
        raise ValueError(
            f"`tie_to` must give what its table does. Received: a {type(tie_to).__name__}, whose "
            "`call` gives something else, which the head's logits would leave out. To score with "
            "its vectors, pass it as `tower`. To score with the table alone, pass raw_tie=True."
        )


def _as_if_trained(tie_to: keras.layers.Embedding) -> list[tuple[keras.Variable, tf.Tensor]]:
    """Random values for the weights beside the table, since new ones may still be zero."""
    tables = tie_to.embeddings, getattr(tie_to, "reverse_embeddings", None)
    return [
        (x, tf.cast(tf.random.stateless_normal(x.shape, [0, number]), x.dtype))
        for number, x in enumerate(tie_to.trainable_weights)
        if not any(x is table for table in tables)
    ]


def _has_logits(
    tie_to: keras.layers.Embedding, logits_of: Callable[[tf.Tensor], tf.Tensor]
) -> bool:
    """A cap or a clip shows only in large logits, and a bias best in small ones."""
    hidden = tf.random.stateless_normal([1, 2, tie_to.output_dim], [0, 0])
    largest = max(np.abs(_numbers(logits_of(hidden))).max(), np.finfo(np.float16).tiny)
    scaled = (hidden * size / largest for size in _PROBED_LOGITS)
    return all(
        _close(_numbers(tie_to(x, reverse=True)), _numbers(logits_of(x)), tie_to) for x in scaled
    )


def _only_scales_and_shifts(tie_to: keras.layers.Embedding) -> bool:
    """A common factor, or a vector for the position, treats all classes alike."""
    ids = np.linspace(1, tie_to.input_dim - 1, _PROBED_IDS).astype(np.int32)
    outputs = _numbers(tie_to(tf.constant(ids[:, None])))[:, 0]
    rows = _numbers(tf.gather(unwrap_variable(tie_to.embeddings), ids))
    rows = rows - rows.mean(0)
    scale = np.sum(outputs * rows) / max(np.sum(rows * rows), np.finfo(np.float64).tiny)
    return _close(outputs, outputs.mean(0) + rows * scale, tie_to)


def _numbers(tensor: tf.Tensor) -> np.ndarray:
    return tf.cast(tensor, tf.float64).numpy()


def _close(one: np.ndarray, other: np.ndarray, layer: keras.Layer) -> bool:
    tolerance = _HALF_TOLERANCE if layer.compute_dtype.endswith("16") else _TOLERANCE
    return bool(np.abs(one - other).max() <= tolerance * np.abs(one).max())
