"""Counting the labels of a dataset."""

import dataclasses

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from sampled_seq_loss.base.checks import as_tensor
from sampled_seq_loss.base.names import ArgumentNames
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike
from sampled_seq_loss.batch.packing import pack_labels
from sampled_seq_loss.batch.padding import Padding, from_sample_weight
from sampled_seq_loss.batch.sequences import with_time_axis
from sampled_seq_loss.projection.table import check_vocab_size

_SEQUENCES_AT_A_TIME = 1024
_NAMES = ArgumentNames(
    weights="`sample_weight`",
    place="",  # It would be that in some batch.
    padding_advice="If that is padding, set `ignore_class`.",
)


def count_labels(
    dataset: tf.data.Dataset, vocab_size: int, *, ignore_class: int | None = None
) -> npt.NDArray[np.int64]:
    """How often each class is a label, for `UnigramSampler`, `InBatchSampler` and `UnigramBias`.

    Args:
        dataset: Finite, batched or not. Its elements are `y`, `(x, y)` or `(x, y, sample_weight)`,
            with `y` dense or ragged. A weight of zero marks padding; others do not scale a count.
        vocab_size: V, the number of classes.
        ignore_class: A label that marks padding.

    Returns:
        `[V]` counts.

    Examples:
        >>> dataset = tf.data.Dataset.from_tensor_slices([[3, 1, 3], [3, 0, 0]])
        >>> count_labels(dataset, 5, ignore_class=0).tolist()
        [0, 1, 0, 3, 0]
    """
    check_vocab_size(vocab_size)
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            "`dataset` must be a tf.data.Dataset; for an array use np.bincount. "
            f"Received: a {type(dataset).__name__}."
        )
    return count_in("`dataset`", dataset, vocab_size, ignore_class)


def count_in(
    name: str, labels: tf.data.Dataset | RaggedLike, vocab_size: int, ignore_class: int | None
) -> npt.NDArray[np.int64]:
    """`count_labels` for the argument `name`, which may also be the labels themselves."""
    dataset = labels if isinstance(labels, tf.data.Dataset) else _as_dataset(name, labels)
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(
            f"{name} must be finite. Received: an endless one. Count before `repeat`, or a part "
            "from `take`."
        )
    names = dataclasses.replace(_NAMES, labels=f"The labels in {name}")
    batches = dataset.map(without_autograph(lambda *element: _without_inputs(name, element)))
    shape = batches.element_spec[0].shape
    if shape.rank < 2:
        batches = batches.ragged_batch(_SEQUENCES_AT_A_TIME)

    @without_autograph
    def real_labels(labels: DenseOrRagged, sample_weight: DenseOrRagged | None = None) -> tf.Tensor:
        labels = with_time_axis(labels, one_step=True)
        padding = Padding(from_sample_weight(sample_weight), ignore_class=ignore_class)
        tokens = pack_labels(labels, vocab_size, padding, names, several=True)
        return tokens.labels[tokens.real_labels()]

    counts = np.zeros(vocab_size, np.int64)
    for ids in batches.map(real_labels).as_numpy_iterator():
        np.add.at(counts, ids, 1)
    if shape[-1:].as_list() == [vocab_size] and vocab_size > 2 and not counts[2:].any():
        raise ValueError(
            f"{names.labels} must be ids, not one-hot or multi-hot rows. Received: shape "
            f"{shape}, with V={vocab_size} and nothing but zeros and ones."
        )
    return counts


def _as_dataset(name: str, labels: RaggedLike) -> tf.data.Dataset:
    # A tuple is likely `(x, y)`, which would be stacked.
    if not isinstance(labels, list | tf.RaggedTensor) and not hasattr(labels, "__array__"):
        raise TypeError(
            f"{name} must be an array, a list or a tensor of ids, or a tf.data.Dataset. "
            f"Received: a {type(labels).__name__}."
        )
    return tf.data.Dataset.from_tensors(as_tensor(name, labels, ragged=True))


def _without_inputs(name: str, element: tuple[DenseOrRagged, ...]) -> tuple[DenseOrRagged, ...]:
    """`(y,)` or `(y, sample_weight)`."""
    parts = element[1:] or element
    if len(parts) > 2 or any(map(keras.tree.is_nested, parts)):
        found = [type(part).__name__ for part in element]
        raise TypeError(
            f"Each element of {name} must be y, (x, y) or (x, y, sample_weight), with y one "
            f"tensor of labels; `map` it to that. Received: {found}."
        )
    if parts[0].shape.rank not in (0, 1, 2, 3):
        raise ValueError(
            f"The labels in {name} must have a known rank of at most 3. "
            f"Received: shape {parts[0].shape}."
        )
    return parts
