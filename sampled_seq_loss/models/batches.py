"""How a batch's labels belong to the body's states. A doubtful pairing is refused."""

from typing import NamedTuple

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.private_apis import keras_mask
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Config, DenseOrRagged, Flag, Nested, RaggedLike
from sampled_seq_loss.batch.padding import from_sample_weight
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.models.model_inputs import embeddings_of
from sampled_seq_loss.models.next_item import check_last_steps, is_padding, masks_class_zero

_LOST_TIME_AXIS = (
    "With one state a sequence, a row of `y` is several true classes, so it must not be as long as "
    "an input. Received: one that is. For a label at each step, give the recurrent layer "
    "return_sequences=True. If you mean several true classes, pass `y` as [B, 1, K]."
)
_FIRST_STEP_ONLY = (
    "`y` must have a label for each step of the body's states, or be [B]. Received: one step, "
    "which would be scored at the first state. For the item that follows the whole sequence, pass "
    "`y` as [B], which belongs to each row's last real step."
)
_LOST_MASK = (
    "With an Embedding that has mask_zero=True, the padding in `y` must be marked. Received: no "
    "mask at the body's output, and no `ignore_class`. Pass the label of your padding as "
    "`ignore_class`; or, if `y` has no padding, ignore_class=-1."
)
_NO_REAL_STEP = (
    "A row with a label must have a real step. Received: row {row}, which the body's mask leaves "
    "empty. If its history is, give it a weight of 0. If not, the body has cut it off: a slice "
    "such as history[:, -50:] needs padding on the left."
)


class Batch(NamedTuple):
    """The arguments of the head's loss."""

    labels: DenseOrRagged
    hidden: DenseOrRagged
    options: Config  # `weights`, and an `ignore_class` that the head does not have itself.
    bad: Flag


class BatchReader:
    """Reads the batches of one model."""

    def __init__(self, body: keras.Layer, head: SampledSoftmax, masks_labels: bool) -> None:
        """Unless it `masks_labels`, the body's mask only finds the last steps."""
        self._body, self._head, self._masks_labels = body, head, masks_labels
        self._has_several_labels = False

    def read(
        self,
        x: Nested,
        labels: RaggedLike,
        sample_weight: RaggedLike | None,
        hidden: DenseOrRagged,
        training: bool,
    ) -> Batch:
        y = _with_known_rank(as_tensor("y", labels, ragged=True), len(hidden.shape))
        weights = from_sample_weight(_with_known_rank(sample_weight, 2))
        options, has_steps = {"weights": weights}, len(hidden.shape) == 3
        if has_steps and y.shape.rank == 1:
            bad = check_last_steps(x, hidden, self._head)
            if not training:  # Leaving a row out would flatter the figures.
                bad |= self._check_real_steps(y, weights, hidden)
            return Batch(y, hidden, options, bad)
        hidden = hidden if self._masks_labels else tf.identity(hidden)
        if not has_steps:
            if y.shape.rank == 3 and not is_ragged(y) and y.shape[1] in (1, None):
                return Batch(tf.squeeze(y, [1]), hidden, options, False)
            return Batch(y, hidden, options, y.shape.rank == 2 and self._check_time_axis(x, y))
        if is_ragged(y) or is_ragged(hidden) or not y.shape.rank:
            return Batch(y, hidden, options, False)
        by_step = weights is not None and weights.shape[1:].as_list() not in ([], [1])
        if self._head.ignore_class is None and not by_step:
            options |= self._padding_label(hidden)
        return Batch(y, hidden, options, _check_steps(y, hidden))

    def _padding_label(self, hidden: tf.Tensor) -> Config:
        """A mask marks padding in the inputs, and that is one step later than in shifted labels."""
        if masks_class_zero(self._body, self._head):
            return {"ignore_class": 0}
        if keras_mask(hidden) is None and any(x.mask_zero for x in embeddings_of(self._body)):
            raise ValueError(_LOST_MASK)
        return {}

    def _check_time_axis(self, x: Nested, y: DenseOrRagged) -> Flag:
        """Once the lengths have differed, they are equal only by chance."""
        inputs = [part for part in keras.tree.flatten(x) if len(getattr(part, "shape", ())) > 1]
        inputs = [part for part in inputs if is_ragged(part) == is_ragged(y)]
        if self._has_several_labels or not inputs or y.shape[1] == 1:
            return False
        if y.shape[1] is not None and None not in (steps := [part.shape[1] for part in inputs]):
            if y.shape[1] in steps:
                raise ValueError(_LOST_TIME_AXIS)
            self._has_several_labels = True
            return False
        lengths = _lengths(y)
        are_equal = [tf.reduce_all(tf.equal(_lengths(part), lengths)) for part in inputs]
        return fail_if(tf.reduce_any(are_equal) & tf.reduce_any(lengths > 1), _LOST_TIME_AXIS)

    def _check_real_steps(
        self, y: tf.Tensor, weights: DenseOrRagged | None, hidden: DenseOrRagged
    ) -> Flag:
        if (mask := keras_mask(hidden)) is None:
            return False
        wanted = ~is_padding(y, self._head)
        if weights is not None:
            wanted &= tf.reduce_any(tf.not_equal(weights, 0), -1 if weights.shape.rank else None)
        is_empty = ~tf.reduce_any(tf.cast(mask, tf.bool), 1)
        return tf.reduce_any(fail_if(is_empty & wanted, _NO_REAL_STEP))


def _check_steps(y: tf.Tensor, hidden: tf.Tensor) -> Flag:
    """One step of labels is right only if the states have no later real one."""
    if y.shape[1] not in (1, None) or hidden.shape[1] == 1:
        return False
    mask = keras_mask(hidden)
    has_more = size_of(hidden, 1) > 1 if mask is None else tf.reduce_any(tf.cast(mask[:, 1:], bool))
    return fail_if(tf.equal(size_of(y, 1), 1) & has_more, _FIRST_STEP_ONLY)


def _lengths(values: DenseOrRagged) -> tf.Tensor:
    return values.row_lengths() if is_ragged(values) else tf.shape(values, tf.int64)[1]


def _with_known_rank(values: tf.Tensor, rank: int) -> tf.Tensor:
    """Labels or weights with `rank` axes, if a dataset does not say. Missing axes get size 1."""
    if not isinstance(values, tf.Tensor) or values.shape.rank is not None:
        return values
    sizes = tf.concat([tf.shape(values), tf.ones([rank], tf.int32)], 0)
    return tf.reshape(values, [sizes[axis] for axis in range(rank)])
