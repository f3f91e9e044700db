"""What a model does for one label a row: it finds the last steps, and leaves out what was seen."""

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.indexing import take
from sampled_seq_loss.base.private_apis import keras_mask, set_keras_mask
from sampled_seq_loss.base.tensors import EMPTY, sizes_of
from sampled_seq_loss.base.types import DenseOrRagged, Nested, RaggedLike, Size
from sampled_seq_loss.batch.id_sets import with_shared_ids
from sampled_seq_loss.batch.last_steps import last_steps
from sampled_seq_loss.batch.padding import is_ignored
from sampled_seq_loss.batch.sequences import is_ragged, to_grid
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.models.findings import StepWarning
from sampled_seq_loss.models.head import SampledSoftmax
from sampled_seq_loss.models.mistakes import FIRST_STEP_ADVICE
from sampled_seq_loss.models.model_inputs import embeddings_of

_PADDED_LAST_STEP = (
    "The body's output has no mask, so a row's next item is predicted from its last step, and the "
    "input there is padding. Have a mask reach the output, as from Embedding(mask_zero=True), or "
    "pad on the left."
)
_LABELS_SEEN = (
    "Most labels of a batch are among their row's `seen` ids, so the ranking metrics count them as "
    "misses. Evaluate on [B] labels, each the item after its history and not a part of it. If "
    "users do repeat so often, leave off `seen`."
)
_NO_REAL_STEP = (
    "A row has a label, but the body's mask leaves it no real step, so it is not scored. If its "
    "history is not empty, the body may have cut it off: a slice such as history[:, -50:] needs "
    "padding on the left."
)
_FIRST_STEP_ONLY = f"`y` has one step, and the body has a state for each step. {FIRST_STEP_ADVICE}"
_LEAST_TELLING_ROWS = 8  # Fewer next items may all be repeats by chance.


class NextItemChecks:
    """Warns once of each way to get a believable metric that is wrong."""

    def __init__(self) -> None:
        self.padded_last_step = StepWarning(_PADDED_LAST_STEP)
        self._labels_seen = StepWarning(_LABELS_SEEN)
        self._no_real_step = StepWarning(_NO_REAL_STEP)
        self._first_step_only = StepWarning(_FIRST_STEP_ONLY)
        self.lacks_mask = False

    @property
    def of_evaluation(self) -> list[StepWarning]:
        """Each makes the host wait for the step, so training has only `padded_last_step`."""
        return [self.padded_last_step, self._labels_seen, self._no_real_step, self._first_step_only]

    def inspect_last_steps(
        self,
        x: Nested,
        hidden: DenseOrRagged,
        head: SampledSoftmax,
        wanted: bool | tf.Tensor = True,
    ) -> None:
        """Without a mask, only the inputs tell padding: all end in it, or one is plainly padded."""
        if hidden.shape.rank != 3 or is_ragged(hidden) or keras_mask(hidden) is not None:
            return
        self.lacks_mask = True
        inputs = [_is_padding(ids, head) for ids in keras.tree.flatten(x) if _covers(ids, hidden)]
        if inputs:
            all_end = tf.reduce_any(tf.reduce_all(tf.concat([x[:, -1:] for x in inputs], 1), 1))
            found = tf.reduce_any([all_end, *map(_is_padded_on_the_right, inputs)])
            self.padded_last_step.note(found & wanted)

    def inspect_next_items(
        self, y: tf.Tensor, hidden: DenseOrRagged, weights: tf.Tensor | None, head: SampledSoftmax
    ) -> None:
        """For dense labels whose shape may be known only when the step runs."""
        if hidden.shape.rank != 3 or is_ragged(hidden) or _has_known_steps(y):
            return
        rows, steps, _ = sizes_of(hidden)
        is_next_item = tf.rank(y) == 1
        self._first_step_only.note(~is_next_item & (tf.size(y) == rows) & (steps > 1))
        if (mask := keras_mask(hidden)) is not None and y.shape.rank in (1, None):
            is_empty = ~tf.reduce_any(tf.cast(mask, tf.bool), 1)
            wanted = ~_is_padding(_one_for_each(y, rows), head)
            if weights is not None and not is_ragged(weights):
                wanted &= tf.cast(_one_for_each(weights, rows), tf.bool)
            self._no_real_step.note(is_next_item & tf.reduce_any(is_empty & wanted))

    def inspect_misses(self, missed: tf.Tensor, tokens: Tokens) -> None:
        """`missed` has a flag for each label."""
        real = tokens.real_labels()
        misses, labels = (tf.math.count_nonzero(x) for x in (missed & real, real))
        is_telling = (labels >= _LEAST_TELLING_ROWS) | (tokens.num_steps > 1)
        self._labels_seen.note((misses * 2 > labels) & is_telling)


def _covers(ids: object, hidden: tf.Tensor) -> bool:
    """Whether an input may hold the history. The body may read only its end."""
    if not isinstance(ids, tf.Tensor) or ids.dtype == tf.string or ids.shape.rank != 2:
        return False
    given, steps = ids.shape[1], hidden.shape[1]
    return given is None or (steps is not None and given >= steps)


def _has_known_steps(y: tf.Tensor) -> bool:
    return (y.shape.rank or 0) > 1 and y.shape[1] is not None


def _is_padding(ids: tf.Tensor, head: SampledSoftmax) -> tf.Tensor:
    return is_ignored(ids, 0) | is_ignored(ids, head.ignore_class or 0)


def _is_padded_on_the_right(padding: tf.Tensor) -> tf.Tensor:
    """The rows differ in length, and nothing real follows padding."""
    counts = tf.math.count_nonzero(padding, 1)
    has_gap = tf.reduce_any(padding[:, :-1] & ~padding[:, 1:])
    return ~has_gap & (tf.reduce_min(counts) < tf.reduce_max(counts))


def _one_for_each(values: tf.Tensor, rows: Size) -> tf.Tensor:
    """`[rows]` of any shape, because it is the loss that refuses one that does not fit."""
    flat = tf.reshape(values, [-1])
    return tf.concat([flat, tf.zeros([rows], flat.dtype)], 0)[:rows]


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
    if head.ignore_class is not None:
        ids = _as_filling(ids, head.ignore_class)
    return with_shared_ids("seen", ids, padding_ids(body, head))


def padding_ids(body: keras.Layer, head: SampledSoftmax) -> list[int]:
    """The classes that are no items. An embedding of another size may number them otherwise."""
    size = head.vocab_size
    padding = {0 for layer in embeddings_of(body) if layer.mask_zero and layer.input_dim == size}
    if head.ignore_class is not None and 0 <= head.ignore_class < size:
        padding.add(head.ignore_class)
    return sorted(padding)


def _as_filling(ids: DenseOrRagged, padding: int) -> DenseOrRagged:
    if is_ragged(ids):
        return ids.with_values(_as_filling(ids.values, padding))
    wide = tf.cast(ids, tf.int64) if ids.dtype.is_integer else ids
    return tf.where(is_ignored(ids, padding), tf.cast(EMPTY, wide.dtype), wide)
