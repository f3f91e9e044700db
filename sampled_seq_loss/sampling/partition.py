"""Jean et al.'s partition of a corpus into parts with few distinct classes."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from sampled_seq_loss.base.checks import require_positive_int
from sampled_seq_loss.base.types import TensorLike
from sampled_seq_loss.batch.padding import check_ignore_class
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.projection.table import MAX_VOCAB_SIZE


def partition_corpus(
    labels: Iterable[TensorLike], max_classes: int, *, ignore_class: int | None = None
) -> list[tuple[slice, npt.NDArray[np.int32]]]:
    """Cuts a corpus into consecutive parts that each have at most `max_classes` distinct labels.

    To train a part on its own classes, pass them to the loss as `likely`, with `num_sampled=0`.
    Shuffle the corpus and cut it anew for each epoch.

    Args:
        labels: Each sequence's ids: a list of lists, a padded array, a ragged tensor, or a
            `tf.data.Dataset` of single sequences.
        max_classes: The most distinct ids in a part, which the paper calls tau.
        ignore_class: A label that marks padding.

    Returns:
        For each part, the slice of `labels` that it covers, and its ids in ascending order.

    Examples:
        >>> for rows, classes in partition_corpus([[4, 1], [1, 2], [7, 1]], max_classes=3):
        ...     print(rows.start, rows.stop, classes)
        0 2 [1 2 4]
        2 3 [1 7]

    Reference: Jean et al. 2015, "On Using Very Large Target Vocabulary for Neural Machine
    Translation".
    """
    require_positive_int("max_classes", max_classes)
    check_ignore_class(ignore_class)
    if is_ragged(labels) or hasattr(labels, "numpy"):
        labels = labels.numpy()  # type: ignore[attr-defined]
    starts, parts, row = [0], [set[int]()], -1
    for row, sequence in enumerate(labels):
        ids = _read_sequence(sequence, row, ignore_class)
        if len(ids) > max_classes:
            raise ValueError(
                f"Each sequence of `labels` must have at most max_classes={max_classes} distinct "
                f"ids. Received: {len(ids)} at row {row}."
            )
        if len(parts[-1]) + len(ids - parts[-1]) > max_classes:
            starts.append(row)
            parts.append(set())
        parts[-1] |= ids
    return [
        (slice(start, stop), np.array(sorted(ids), np.int32))
        for start, stop, ids in zip(starts, [*starts[1:], row + 1], parts, strict=True)
        if start < stop
    ]


def _read_sequence(sequence: TensorLike, row: int, ignore_class: int | None) -> set[int]:
    rule = "`labels` must hold one sequence of integer ids after another"
    if isinstance(sequence, tuple | list) and any(map(np.iterable, sequence)):
        kind = type(sequence).__name__
        raise TypeError(f"{rule}, without the inputs. Received: a nested {kind} at row {row}.")
    values = np.asarray(sequence)
    if values.ndim > 1 or (values.size and values.dtype.kind not in "iu"):
        raise TypeError(f"{rule}. Received: {values.dtype} of shape {values.shape} at row {row}.")
    ids = set(values.ravel().tolist()) - {ignore_class}
    if outside := [i for i in ids if not 0 <= i < MAX_VOCAB_SIZE]:
        raise ValueError(
            f"`labels` must be ids from 0 to {MAX_VOCAB_SIZE - 1}. Received: {outside[0]} at row "
            f"{row}. If that is padding, set `ignore_class`."
        )
    return ids
