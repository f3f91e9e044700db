"""What a model does for one label a row: it finds the last steps, and leaves out what was seen."""

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.indexing import take
from sampled_seq_loss.base.private_apis import keras_mask, set_keras_mask
from sampled_seq_loss.base.tensors import EMPTY, sizes_of
from sampled_seq_loss.base.types import DenseOrRagged, Nested, RaggedLike
from sampled_seq_loss.batch.id_sets import with_shared_ids
from sampled_seq_loss.batch.last_steps import last_steps
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.batch.sequences import is_ragged, to_grid
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.models.findings import StepWarning
from sampled_seq_loss.models.head import SampledSoftmax
from sampled_seq_loss.models.model_inputs import embeddings_of

_PADDED_LAST_STEP = (
    "The body's output has no mask, so a row's next item is predicted from its last step, and the "
    "input there is padding. Have a mask reach the output, as from Embedding(mask_zero=True), or "
    "pad on the left."
)
_LABELS_SEEN = (
    "Most labels of a batch are among their row's `seen` ids, so the ranking metrics count them as "
    "misses. With a label at every step, `seen` holds the later ones too. Evaluate on [B] labels, "
    "the item after each history."
)


class NextItemChecks:
    """Warns once of each of two ways to get a believable metric that is far too low."""

    def __init__(self) -> None:
        self.padded_last_step = StepWarning(_PADDED_LAST_STEP)
        self.labels_seen = StepWarning(_LABELS_SEEN)

    def inspect_last_steps(
        self,
        x: Nested,
        hidden: DenseOrRagged,
        head: SampledSoftmax,
        wanted: bool | tf.Tensor = True,
    ) -> None:
        """Without a mask, a step is taken for padding if every `[B, T]` input has 0 there."""
        if hidden.shape.rank != 3 or is_ragged(hidden) or keras_mask(hidden) is not None:
            return
        padded = [
            is_ignored(ids[:, -1:], 0) | is_ignored(ids[:, -1:], head.ignore_class or 0)
            for ids in keras.tree.flatten(x)
            if isinstance(ids, tf.Tensor) and _is_like_steps(ids, hidden)
        ]
        if padded:
            self.padded_last_step.note(
                tf.reduce_any(tf.reduce_all(tf.concat(padded, 1), 1)) & wanted
            )

    def inspect_misses(self, missed: tf.Tensor, tokens: Tokens) -> None:
        """`missed` has a flag for each label."""
        if not tokens.source.one_step:
            real = tokens.real_labels()
            misses, labels = (tf.math.count_nonzero(x) for x in (missed & real, real))
            self.labels_seen.note((misses * 2 > labels) & (tokens.num_steps > 1))


def _is_like_steps(ids: tf.Tensor, hidden: tf.Tensor) -> bool:
    return ids.dtype != tf.string and ids.shape.rank == 2 and ids.shape[1] == hidden.shape[1]


def with_last_step_first(hidden: DenseOrRagged, wanted: tf.Tensor) -> tf.Tensor:
    """If `wanted`, every step of a row has the state of its last real one.

    It is for labels whose rank is unknown, which Keras traces once it has seen `[B, T]` and `[B]`.
    """
    mask = keras_mask(hidden)
    hidden, lengths = to_grid(hidden)
    rows, steps, width = sizes_of(hidden)
    real = tf.sequence_mask(lengths, steps) if mask is None else tf.cast(mask, tf.bool)
    order = tf.where(wanted, tf.maximum(last_steps(real), 0)[:, None], tf.range(steps))
    result = take(tf.reshape(hidden, [-1, width]), tf.range(rows)[:, None] * steps + order)
    result = tf.ensure_shape(result, hidden.shape)
    set_keras_mask(result, tf.gather(real, order, batch_dims=1))
    return result


def seen_ids(
    seen: keras.Layer | None, x: Nested, body: keras.Layer, head: SampledSoftmax
) -> RaggedLike | None:
    """The ids that ranking leaves out for the inputs `x`.

    A history brings its padding along. That id is left out of every row, so that a result does not
    depend on which rows share a batch.
    """
    if seen is None:
        return None
    ids = as_tensor("The output of `seen`", seen(x), ragged=True)
    if ids.shape.rank != 2:
        raise ValueError(f"`seen` must give [B, K] ids. Received: shape {ids.shape}.")
    padding = {
        0 for layer in embeddings_of(body) if layer.mask_zero and layer.input_dim >= head.vocab_size
    }
    if head.ignore_class is not None:
        ids = _as_filling(ids, head.ignore_class)
        padding |= {head.ignore_class}
    return with_shared_ids("seen", ids, [i for i in padding if 0 <= i < head.vocab_size])


def _as_filling(ids: DenseOrRagged, padding: int) -> DenseOrRagged:
    if is_ragged(ids):
        return ids.with_values(_as_filling(ids.values, padding))
    wide = tf.cast(ids, tf.int64) if ids.dtype.is_integer else ids
    return tf.where(is_ignored(ids, padding), tf.cast(EMPTY, wide.dtype), wide)
