"""Batches of similar lengths, so that the body pays for little padding."""

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import require_int
from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import DenseOrRagged, Nested, Size

# Under XLA each length costs a compilation, so they lie closest where most sentences are.
_SHORT_LENGTHS = (4, 6, 8, 10, 12, 15, 19, 24, 30, 38, 48, 64, 80, 104, 128, 176, 256, 352)
_MOST_TOKENS = 2**30
# Lengths are measured for this many examples at a time, or for as many as may hold these numbers.
_CHUNK_EXAMPLES, _CHUNK_NUMBERS = 1024, 2**24


def batch_by_tokens(
    dataset: tf.data.Dataset,
    max_tokens: int,
    *,
    max_length: int | None = None,
    padding_values: Nested | str | bytes = 0,
) -> tf.data.Dataset:
    """Groups examples of similar lengths into padded batches of at most `max_tokens` steps.

    A tensor whose first axis has an unknown size is a sequence, and an example is as long as its
    longest sequence. All sequences of a batch are padded on the right to one length. Up to 3,072
    steps there are 24 such lengths. Every example comes once, so the last batch of each length may
    have fewer rows. Those batches come at the end. Shuffle the examples first.

    If no size is unknown, the longest tensor gives the length and none is padded. The number of
    batches is not known in advance, so Keras shows it only from the second epoch on.

    It reads up to 1,024 examples at a time, and an error in one loses them all. So `ignore_errors`
    belongs on `dataset`, and not on the result.

    Args:
        dataset: Unbatched examples, each a tensor or any nested structure of them.
        max_tokens: The most steps in a batch's tensor, as rows times length, padding included.
        max_length: The most steps in a sequence, by default `max_tokens`. A longer one raises an
            error when the dataset reaches it. No batch is padded beyond it.
        padding_values: One value for each tensor, in the structure of an example; or one for all,
            which must be 0 if they mix ids with masks, floats or strings. For strings, 0 stands for
            the empty string.

    Returns:
        A dataset of batches, in the structure of the examples.

    Examples:
        >>> rows = tf.ragged.constant([[1, 2, 3], [4, 5, 6, 7, 8], [9]])
        >>> for batch in batch_by_tokens(tf.data.Dataset.from_tensor_slices(rows), max_tokens=8):
        ...     print(batch.numpy().tolist())
        [[4, 5, 6, 7, 8, 0]]
        [[1, 2, 3, 0], [9, 0, 0, 0]]
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"`dataset` must be a tf.data.Dataset. Received: a {type(dataset).__name__}."
        )
    max_tokens = require_int("max_tokens", max_tokens, 1, _MOST_TOKENS)
    longest = require_int(
        "max_length", max_tokens if max_length is None else max_length, 1, max_tokens
    )
    structure, given = dataset.element_spec, tf.nest.flatten(dataset.element_spec)
    specs = tuple(map(_as_dense, given))
    sequences, padding = _find_sequences(specs), _read_padding(padding_values, structure, specs)
    lengths = [*itertools.takewhile(lambda length: length < longest, _lengths()), longest]
    # The rows of ragged tensors are cheaper to batch as they are, which dense ones rule out.
    stays_ragged = not any(isinstance(x, tf.TensorSpec) and None in x.shape for x in given)
    widest = max(specs[place].shape[1:].num_elements() for place in sequences)
    chunk = min(max(_CHUNK_NUMBERS // max(longest * widest, 1), 1), _CHUNK_EXAMPLES)

    @without_autograph
    def padded_lengths(*counts: tf.Tensor) -> tf.data.Dataset:
        steps = tf.reduce_max(counts, 0)
        padded = tf.gather([*lengths, 0], tf.searchsorted(tf.cast(lengths, tf.int64), steps))
        return tf.data.Dataset.from_tensor_slices(tf.maximum(tf.cast(padded, tf.int64), steps))

    # A call of a function costs ten times as much as batching an example, so none is for one.
    @without_autograph
    def with_padded_lengths(*window: tf.data.Dataset) -> tf.data.Dataset:
        parts = tf.nest.flatten(window)
        counts = tf.data.Dataset.zip(tuple(_count_steps(parts[x], chunk) for x in sequences))
        keys = counts.flat_map(padded_lengths)
        if not stays_ragged:
            parts = [x.map(tf.identity) if _is_ragged(x.element_spec) else x for x in parts]
        return tf.data.Dataset.zip(keys, *parts)

    def shape_of(spec: tf.TensorSpec, length: tf.Tensor) -> list[Size]:
        return [length if size is None else size for size in spec.shape]

    def count_rows(length: tf.Tensor) -> tf.Tensor:
        return tf.maximum(max_tokens // length, 1)

    @without_autograph
    def batch(length: tf.Tensor, group: tf.data.Dataset) -> tf.data.Dataset:
        if stays_ragged:
            return group.batch(count_rows(length))
        shapes = [], *(shape_of(spec, length) for spec in specs)
        return group.padded_batch(count_rows(length), shapes, (np.int64(0), *padding))

    @without_autograph
    def finish(keys: tf.Tensor, *parts: DenseOrRagged) -> Nested:
        too_long = fail_if(
            keys[0] > longest,
            f"Each example of `dataset` must have at most max_length={longest} steps. "
            "Received: one of {length}.",
            length=keys[0],
        )
        with tf.control_dependencies([too_long]):
            dense = [
                tf.ensure_shape(
                    x.to_tensor(value, shape=[x.nrows(tf.int64), *shape_of(spec, keys[0])])
                    if _is_ragged(x)
                    else x,
                    [None, *spec.shape],
                )
                for x, spec, value in zip(parts, specs, padding, strict=True)
            ]
        return tf.nest.pack_sequence_as(structure, dense)

    keyed = dataset.window(chunk).flat_map(with_padded_lengths)
    groups = keyed.group_by_window(lambda key, *_: key, batch, window_size_func=count_rows)
    is_endless = tf.get_static_value(dataset.cardinality()) == tf.data.INFINITE_CARDINALITY
    return (groups.repeat() if is_endless else groups).map(finish)  # `repeat` only says so.


def _is_ragged(value: object) -> bool:
    return isinstance(value, tf.RaggedTensor | tf.RaggedTensorSpec)


def _as_dense(spec: tf.TypeSpec) -> tf.TypeSpec:
    """A row of a ragged tensor is dense, though its spec is not."""
    is_row = _is_ragged(spec) and not spec.ragged_rank
    return tf.TensorSpec(spec.shape, spec.dtype) if is_row else spec


def _count_steps(sequences: tf.data.Dataset, most: int) -> tf.data.Dataset:
    """One element, with the int64 lengths of all of at most `most` sequences."""

    @without_autograph
    def row_lengths(rows: tf.RaggedTensor | tf.SparseTensor) -> tf.Tensor:
        if isinstance(rows, tf.RaggedTensor):
            return tf.cast(rows.row_lengths(), tf.int64)
        numbers = tf.range(rows.dense_shape[0] + 1)
        starts = tf.searchsorted(rows.indices[:, 0], numbers, out_type=tf.int64)
        return starts[1:] - starts[:-1]

    if _is_ragged(sequences.element_spec):
        return sequences.batch(most).map(row_lengths)
    if sequences.element_spec.shape.rank > 1:  # Listing each number would cost more than a call.
        return sequences.map(lambda x: tf.shape(x, tf.int64)[0]).batch(most)
    return sequences.sparse_batch(most, [None]).map(row_lengths)


def _lengths() -> Iterator[int]:
    yield from _SHORT_LENGTHS
    for power in itertools.count(8):
        yield from (2 << power, 3 << power)


def _find_sequences(specs: tuple[tf.TypeSpec, ...]) -> list[int]:
    """The positions of the tensors that give an example its length."""
    for spec in specs:
        if not isinstance(spec, tf.TensorSpec) or not spec.shape[1:].is_fully_defined():
            raise ValueError(
                "`dataset` must hold unbatched, dense tensors, in which only the first axis may "
                f"have an unknown size. Received: {spec}. Call `unbatch` if it is batched, or set "
                "the shape with tf.ensure_shape."
            )
    sizes = {place: spec.shape[0] for place, spec in enumerate(specs) if spec.shape.rank}
    if not sizes:
        raise ValueError(f"`dataset` must hold sequences. Received: only scalars, {specs}.")
    # Beside a sequence, a tensor of fixed size is a vector of features.
    return [place for place, size in sizes.items() if size is None] or list(sizes)


def _read_padding(
    given: Nested | str | bytes, structure: Nested, specs: tuple[tf.TensorSpec, ...]
) -> tuple[tf.Tensor, ...]:
    if not tf.nest.is_nested(given):
        values = tuple(_as_filling(given, spec.dtype) for spec in specs)
        kinds = {
            (spec.dtype.is_integer, spec.dtype.is_floating) for spec in specs if spec.shape.rank
        }
        if len(kinds) > 1 and given != 0:
            raise ValueError(
                "`padding_values` must have a value for each tensor, where ids come with masks or "
                f"weights. Received: {given!r} for all of {structure}."
            )
        return values
    try:
        tf.nest.assert_same_structure(structure, given, check_types=False)
    except ValueError:
        raise ValueError(
            "`padding_values` must be one value, or have the structure of an example, "
            f"{structure}. Received: {given!r}."
        ) from None
    pairs = zip(tf.nest.flatten(given), specs, strict=True)
    return tuple(_as_filling(value, spec.dtype) for value, spec in pairs)


def _as_filling(given: object, dtype: tf.DType) -> tf.Tensor:
    value = np.asarray(given)
    is_text, is_number = value.dtype.kind in "SUO", value.dtype.kind in "biuf"
    if value.ndim == 0 and given is not None:
        if dtype == tf.string and (is_text or value == 0):
            return tf.constant(value.item() or "")
        if dtype != tf.string and is_number:
            cast = value.astype(dtype.as_numpy_dtype)
            if dtype.is_floating or cast == value:
                return tf.constant(cast)
    raise ValueError(
        f"`padding_values` must give each tensor a scalar of its type. Received: {given!r} for a "
        f"tensor of {dtype.name}. Pass a value for each tensor, in the structure of an example."
    )
