"""What ranking and serving share: each row's last step, and the ids that they leave out."""

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.private_apis import keras_mask
from sampled_seq_loss.base.tensors import EMPTY
from sampled_seq_loss.base.types import DenseOrRagged, Flag, Nested, RaggedLike
from sampled_seq_loss.batch.id_sets import with_shared_ids
from sampled_seq_loss.batch.last_steps import last_steps
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.batch.sequences import is_ragged, to_grid
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.models.model_inputs import embeddings_of

_PADDED_LAST_STEP = (
    "Without a mask at the body's output, each row's last step must be real, since the next item "
    "is predicted from it. Received: an input that ends in padding. Have a mask reach the output, "
    "as from Embedding(mask_zero=True), or pad on the left. If 0 is an item, have the body return "
    "states[:, -1]."
)
_SEEN_AT_EVERY_STEP = (
    "For a ranking metric, `seen` must not hold the inputs of later steps. Received: labels at "
    "every step, and `seen` ids that include them. Evaluate on [B] labels, or leave off `seen`."
)
_LABELS_SEEN = (
    "A label must be the item after its history. Received: a batch in which every label is among "
    "its row's `seen` ids, and so a miss. If users do repeat so often, leave off `seen`."
)
_LEAST_INPUTS, _LEAST_LABELS = 3, 8  # Fewer may all be repeats by chance.


def check_last_steps(x: Nested, hidden: DenseOrRagged, head: SampledSoftmax) -> Flag:
    """Without a mask, only the inputs tell padding: all end in it, or one is plainly padded."""
    if hidden.shape.rank != 3 or is_ragged(hidden) or keras_mask(hidden) is not None:
        return False
    inputs = [to_grid(ids)[0] for ids in keras.tree.flatten(x) if _covers(ids, hidden)]
    if not inputs:
        return False
    padding = [is_padding(ids, head) for ids in inputs]
    # A row of nothing but padding has no better step.
    ends = [tf.reduce_any(flags[:, -1:], 1) & ~tf.reduce_all(flags, 1) for flags in padding]
    found = [tf.reduce_any(tf.reduce_all(ends, 0))]
    for ids, flags, end in zip(inputs, padding, ends, strict=True):
        if len(inputs) > 1 and ids.dtype.is_integer:
            has_gap = tf.reduce_any(flags[:, :-1] & ~flags[:, 1:])
            found.append(tf.reduce_any(end) & tf.reduce_any(~flags[:, -1:]) & ~has_gap)
    return fail_if(tf.reduce_any(found), _PADDED_LAST_STEP)


def is_padding(ids: tf.Tensor, head: SampledSoftmax) -> tf.Tensor:
    """Where a history or its next item is 0, or the head's `ignore_class`."""
    return is_ignored(ids, 0) | is_ignored(ids, head.ignore_class or 0)


def _covers(ids: object, hidden: tf.Tensor) -> bool:
    """Whether an input may hold the history. The body may read only its end."""
    if not isinstance(ids, tf.Tensor | tf.RaggedTensor):
        return False
    if ids.dtype == tf.string or ids.shape.rank != 2:
        return False
    given, steps = ids.shape[1], hidden.shape[1]
    return given is None or (steps is not None and given >= steps)


def check_seen(missed: tf.Tensor, tokens: Tokens) -> tf.Tensor:
    """Fails where `seen` would turn hits into misses. `missed` has a flag for each label."""
    real, last = tokens.real_labels(), last_steps(tf.not_equal(tokens.weights, 0))
    steps_to_go = tokens.per_label(tf.gather(last, tokens.rows) - tokens.steps)
    # The labels before a row's last are its later inputs. Any history has the last of those.
    has_last_inputs = tf.reduce_all(missed | ~real | tf.not_equal(steps_to_go, 1))
    later_inputs = tf.math.count_nonzero(missed & real & (steps_to_go > 0))
    sees_ahead = fail_if(has_last_inputs & (later_inputs >= _LEAST_INPUTS), _SEEN_AT_EVERY_STEP)
    all_seen = tf.reduce_all(missed | ~real) & (tf.math.count_nonzero(real) >= _LEAST_LABELS)
    return sees_ahead | fail_if(all_seen & ~sees_ahead, _LABELS_SEEN)


def left_out_ids(
    seen: keras.Layer | None, x: Nested, body: keras.Layer, head: SampledSoftmax
) -> RaggedLike | None:
    """The ids that are neither ranked nor served for the inputs `x`: seen ones, and the padding."""
    padding = {0} if masks_class_zero(body, head) else set()
    if head.ignore_class is not None and 0 <= head.ignore_class < head.vocab_size:
        padding.add(head.ignore_class)
    if seen is None:
        return sorted(padding) or None
    ids = as_tensor("The output of `seen`", seen(x), ragged=True)
    if ids.shape.rank != 2:
        raise ValueError(f"`seen` must give [B, K] ids. Received: shape {ids.shape}.")
    if head.ignore_class is not None:
        ids = _as_filling(ids, head.ignore_class)
    return with_shared_ids("seen", ids, sorted(padding))


def masks_class_zero(body: keras.Layer, head: SampledSoftmax) -> bool:
    """Whether the body says that 0 is no class. An embedding of another size has other ids."""
    return any(x.mask_zero and x.input_dim == head.vocab_size for x in embeddings_of(body))


def _as_filling(ids: DenseOrRagged, padding: int) -> DenseOrRagged:
    if is_ragged(ids):
        return ids.with_values(_as_filling(ids.values, padding))
    wide = tf.cast(ids, tf.int64) if ids.dtype.is_integer else ids
    return tf.where(is_ignored(ids, padding), tf.cast(EMPTY, wide.dtype), wide)
