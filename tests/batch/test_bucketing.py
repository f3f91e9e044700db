import collections

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss.batch import bucketing

Pair = collections.namedtuple("Pair", "source target")


def rows_of(lengths):
    """Row i is filled with i + 1."""
    values = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    return tf.RaggedTensor.from_row_lengths(values, lengths)


def dataset_of(structure):
    return tf.data.Dataset.from_tensor_slices(structure)


@pytest.mark.parametrize(("median", "max_tokens"), [(9, 400), (25, 1000), (120, 4096)])
def test_every_example_comes_once_in_batches_with_little_padding(median, max_tokens):
    lengths = np.ceil(np.random.default_rng(0).lognormal(np.log(median), 0.6, 1500)).astype(int)
    batches = list(ssl.batch_by_tokens(dataset_of(rows_of(lengths)), max_tokens))
    ids = np.concatenate([np.ravel(batch) for batch in batches])
    np.testing.assert_array_equal(np.bincount(ids)[1:], lengths)
    assert sorted(np.concatenate([batch[:, 0] for batch in batches])) == list(range(1, 1501))

    shapes = collections.Counter(tuple(batch.shape) for batch in batches)
    assert all(rows * steps <= max_tokens for rows, steps in shapes)
    assert np.mean(ids != 0) >= 0.8
    short = [steps for rows, steps in shapes.elements() if (rows + 1) * steps <= max_tokens]
    assert len(short) == len(set(short))


@pytest.mark.parametrize("kind", ["ragged", "dense", "mixed", "wide"])
def test_the_batches_are_those_of_bucketing_one_example_at_a_time(kind, monkeypatch):
    monkeypatch.setattr(bucketing, "_CHUNK_EXAMPLES", 7)
    lengths = np.random.default_rng(0).integers(11, size=[2, 60])
    first, second = (dataset_of(rows_of(x)) for x in lengths)
    second = second.map(lambda x: tf.stack([x, -x], 1)) if kind == "wide" else second
    dense = tf.data.Dataset.zip(first, second).map(lambda *pair: pair)
    given = {"ragged": (first, second), "mixed": (first.map(tf.identity), second)}.get(kind)
    found = ssl.batch_by_tokens(tf.data.Dataset.zip(*given) if given else dense, 24, max_length=10)
    expected = dense.bucket_by_sequence_length(
        lambda a, b: tf.maximum(tf.shape(a)[0], tf.shape(b)[0]),
        [5, 7, 9, 11],
        [6, 4, 3, 2, 1],
        pad_to_bucket_boundary=True,
    )
    assert found.element_spec == expected.element_spec
    np.testing.assert_equal(*(list(x.as_numpy_iterator()) for x in (found, expected)))


def test_the_first_batch_needs_no_pass_over_the_data():
    endless = dataset_of(rows_of([3, 9])).repeat()
    batches = ssl.batch_by_tokens(endless, 20)
    assert next(iter(batches)).shape == (2, 10)
    assert batches.cardinality() == tf.data.INFINITE_CARDINALITY


@pytest.mark.parametrize("dense", [False, True])
def test_a_checkpoint_resumes_an_epoch(dense, tmp_path):
    rows = dataset_of(rows_of([3, 9, 1, 2, 9, 4, 5]))
    batches = ssl.batch_by_tokens(rows.map(tf.identity) if dense else rows, 10)
    first, second = iter(batches), iter(batches)
    next(first)
    path = tf.train.Checkpoint(batches=first).save(tmp_path / "epoch")
    tf.train.Checkpoint(batches=second).restore(path)
    np.testing.assert_equal([x.numpy() for x in second], list(batches.as_numpy_iterator())[1:])


def test_up_to_3072_steps_there_are_24_lengths():
    batches = ssl.batch_by_tokens(dataset_of(rows_of([*range(1, 99), *range(99, 3073, 11)])), 2**16)
    assert len({batch.shape[1] for batch in batches}) == 24


def test_a_nested_example_keeps_its_structure_and_gets_its_own_padding():
    pair = Pair(tf.ragged.constant([["a"], ["b", "c"]]), rows_of([5, 6]))
    extras = {
        "real": tf.ragged.constant([[True], [True]]),
        "features": tf.ones([2, 90]),
        "id": [7, 8],
    }
    ((batch, rest),) = ssl.batch_by_tokens(dataset_of((pair, extras)), 12)
    assert batch.source.numpy().tolist() == [[b"a", *[b""] * 5], [b"b", b"c", *[b""] * 4]]
    assert batch.target.numpy().tolist() == [[1] * 5 + [0], [2] * 6]
    assert rest["real"].numpy().sum() == 2 and rest["real"].shape == (2, 6)
    assert rest["features"].shape == (2, 90) and rest["id"].numpy().tolist() == [7, 8]

    (batch,) = ssl.batch_by_tokens(dataset_of(pair), 12, padding_values=Pair("_", -100))
    assert batch.source[0, -1] == "_" and batch.target[0, -1] == -100


def test_examples_of_one_fixed_length_and_empty_ones():
    batches = ssl.batch_by_tokens(dataset_of(tf.ones([5, 7])), 16)
    assert [batch.shape for batch in batches] == [(2, 7), (2, 7), (1, 7)]
    (batch,) = ssl.batch_by_tokens(dataset_of(rows_of([0, 1])), 2, max_length=1)
    assert batch.numpy().tolist() == [[0], [2]]


@pytest.mark.parametrize("options", [{"max_tokens": 7}, {"max_tokens": 99, "max_length": 7}])
def test_a_longer_example_is_an_error(options):
    (batch,) = ssl.batch_by_tokens(dataset_of(rows_of([7])), **options)
    assert batch.shape == (1, 7)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"max_length=7 steps.* one of 8"):
        list(ssl.batch_by_tokens(dataset_of(rows_of([3, 8])), **options))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (list, {}, "must be a tf.data.Dataset"),
        (lambda rows: rows.map(tf.identity).padded_batch(2), {}, "must hold unbatched"),
        (lambda rows: rows.ragged_batch(2), {}, "must hold unbatched"),
        (lambda rows: rows.map(tf.size), {}, "only scalars"),
        (lambda rows: rows, {"max_tokens": 0}, "`max_tokens` must be an int from 1"),
        (lambda rows: rows, {"max_length": 9}, "`max_length` must be an int from 1 to 8"),
        (lambda rows: rows, {"padding_values": 0.5}, "0.5 for a tensor of int32"),
        (lambda rows: rows, {"padding_values": "a"}, "'a' for a tensor of int32"),
        (lambda rows: rows.map(lambda x: (x, x > 0)), {"padding_values": 1}, "a value for each"),
        (lambda rows: rows, {"padding_values": (0, 0)}, "the structure of an example"),
    ],
)
def test_bad_arguments(change, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ssl.batch_by_tokens(change(dataset_of(rows_of([1, 2]))), **{"max_tokens": 8} | options)
