"""Inputs and settings on which a cost could follow something other than the real work."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

import sampled_seq_loss as seq
from measuring.timing import Contender
from workloads import sized
from workloads.losses import SAMPLER
from workloads.sized import Sizes, traced, with_gradients


def one_long_list(sizes: Sizes) -> np.ndarray:
    """`[B, 1000]` ids to exclude, of which all rows but the first have ten."""
    ids = dataclasses.replace(sizes, listed=1000).lists(avoided=sizes.inputs().labels)
    ids[1:, 10:] = -1
    return ids


def ragged_labels(most: int) -> Contender:
    """The sampled loss where one step has `most` true classes, and each other step two."""
    sizes = Sizes()
    inputs, counts = sizes.inputs(), np.r_[most, np.full(sizes.B * sizes.T - 1, 2)]
    ids = np.random.default_rng(0).integers(sizes.V, size=counts.sum())
    labels = tf.RaggedTensor.from_nested_row_lengths(ids, [np.full(sizes.B, sizes.T), counts])
    loss = functools.partial(seq.sampled_softmax_loss, num_sampled=sizes.S, sampler=SAMPLER)
    return with_gradients(loss, dataclasses.replace(inputs, labels=labels))


def compilation(vocab_size: int) -> Contender:
    """Each turn traces, compiles and runs a new program with a `UnigramSampler`."""
    inputs = Sizes(B=8, V=vocab_size).inputs()
    sampler = seq.UnigramSampler(1 / np.arange(1, vocab_size + 1))
    loss = functools.partial(seq.sampled_softmax_loss, num_sampled=1024, sampler=sampler)
    return lambda: with_gradients(loss, inputs, xla=True)()


def learned_under_xla(vocab_size: int) -> Contender:
    """A step between two rankings of a `LearnedUnigramSampler`."""
    sampler = seq.LearnedUnigramSampler(vocab_size)
    # It ranks again once it has seen a tenth more labels, which these put far off.
    many = tf.zeros([10**7], tf.int32)
    sampler(seq.SampleRequest(num_sampled=1, vocab_size=vocab_size, labels=many, seed=[0, 0]))
    loss = functools.partial(seq.sampled_softmax_loss, num_sampled=1024, sampler=sampler)
    return with_gradients(loss, Sizes(B=8, V=vocab_size).inputs(), xla=True)


def deterministic_update(vocab_size: int) -> Contender:
    """`RowAdam` on 2,048 rows. Op determinism stays on for the rest of the process."""
    tf.config.experimental.enable_op_determinism()
    table, optimizer = tf.Variable(tf.zeros([vocab_size, 64])), seq.RowAdam()
    optimizer.build([table])

    def update(values: tf.Tensor, ids: tf.Tensor) -> None:
        optimizer.apply([tf.IndexedSlices(values, ids)])

    return traced(update, tf.ones([2048, 64]), tf.range(2048) * 7)


def many_best(k: int) -> list[Contender]:
    """`top_k` for 256 queries, and `tf.math.top_k` on all their logits."""
    sizes = Sizes(B=256, T=1, V=200_000, k=k)
    inputs = sizes.inputs()

    def dense(hidden: tf.Tensor) -> tf.Tensor:
        return tf.math.top_k(tf.matmul(hidden, inputs.table, transpose_b=True) + inputs.bias, k)

    return [sized.top_k(sizes), traced(dense, inputs.hidden[:, 0])]


def eager_calls() -> list[Contender]:
    """The sampled loss, and `tf.nn`'s on the flattened batch, forward and without a trace."""
    sizes = Sizes(B=8)
    inputs = sizes.inputs()
    table, bias = inputs.table, inputs.bias
    flat = tf.reshape(inputs.labels, [-1, 1]), tf.reshape(inputs.hidden, [-1, sizes.H])
    return [
        lambda: seq.sampled_softmax_loss(
            inputs.labels, inputs.hidden, table, bias, num_sampled=sizes.S, sampler=SAMPLER
        ),
        lambda: tf.reduce_mean(tf.nn.sampled_softmax_loss(table, bias, *flat, sizes.S, sizes.V)),
    ]
