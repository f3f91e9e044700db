"""Warnings for bodies that train without an error, and not as their author meant."""

import warnings

import keras

from sampled_seq_loss.base.private_apis import keras_mask
from sampled_seq_loss.base.types import DenseOrRagged, Nested, Shape
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.models.head import SampledSoftmax
from sampled_seq_loss.models.model_inputs import embeddings_of

# Below this, a hidden size may well equal the number of classes.
_LEAST_TELLING_SIZE = 256
FIRST_STEP_ADVICE = (
    "So each label is scored at the first step. If it is the item that follows the whole sequence, "
    "pass `y` as [B], which belongs to each row's last real step."
)


def warn_of_double_projection(shape: Shape, head: SampledSoftmax) -> None:
    """For a body whose output of `shape` has a number for each class."""
    if head.tie_to is None and shape[-1] == head.vocab_size >= _LEAST_TELLING_SIZE:
        warnings.warn(
            f"The body's output has the width of the vocabulary, {head.vocab_size}, so the head's "
            f"table is {head.vocab_size} by {head.vocab_size}. If the body ends in logits, leave "
            "off its last layer: the head takes that layer's place.",
            stacklevel=2,
        )


def warn_of_first_step_only(y: DenseOrRagged, hidden: DenseOrRagged) -> None:
    """For one label a sequence, with a state at each step."""
    if len(hidden.shape) == 3 and tuple(y.shape[1:]) in ((1,), (1, 1)) and hidden.shape[1] != 1:
        warnings.warn(
            f"`y` has one step, {y.shape}, and the body has a state for each step, {hidden.shape}. "
            + FIRST_STEP_ADVICE,
            stacklevel=2,
        )


def warn_of_lost_mask(body: keras.Layer, hidden: DenseOrRagged) -> None:
    """For labels whose padding nothing else marks."""
    unmarked = len(hidden.shape) == 3 and keras_mask(hidden) is None and not is_ragged(hidden)
    if unmarked and any(layer.mask_zero for layer in embeddings_of(body)):
        warnings.warn(
            "The body has an Embedding with mask_zero=True, but no mask reaches its output, so "
            "padding in `y` counts in the loss. Give the head ignore_class=0; or, if `y` has no "
            "padding, ignore_class=-1.",
            stacklevel=2,
        )


def warn_of_lost_time_axis(x: Nested, y: DenseOrRagged, hidden: DenseOrRagged) -> None:
    """For labels as long as the input, with one state for each sequence."""
    if len(hidden.shape) != 2 or len(y.shape) != 2 or y.shape[1] == 1:
        return
    shapes = [tuple(part.shape) for part in keras.tree.flatten(x) if part is not None]
    if any(shape[1:2] == (y.shape[1],) for shape in shapes):
        warnings.warn(
            f"The body gives one state a sequence, so each row of `y`, {y.shape}, is read as "
            "several true classes of that state. For a label at each step, give the recurrent "
            "layer return_sequences=True.",
            stacklevel=2,
        )
