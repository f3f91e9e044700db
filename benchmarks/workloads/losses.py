"""Our loss, and what one would write without it. Each gives the mean over the real tokens."""

from collections.abc import Callable
from typing import Literal

import tensorflow as tf

import sampled_seq_loss
from workloads.inputs import LossInputs

NUM_SAMPLED, NUM_SAMPLED_PER_SEQUENCE, NUM_GUIDED = 1024, 128, 2048
# The distribution of `tf.nn`, so that a comparison with it changes one thing.
SAMPLER = sampled_seq_loss.LogUniformSampler()

Loss = Callable[[LossInputs], tf.Tensor]


def sampled(
    inputs: LossInputs,
    *,
    num_sampled: int | None = NUM_SAMPLED,
    sampler: sampled_seq_loss.Sampler | None = SAMPLER,
    negatives: Literal["batch", "sequence"] = "batch",
    implementation: Literal["fused", "tf.nn"] = "fused",
    max_tokens: int | None = None,
    training: bool = True,
) -> tf.Tensor:
    """Our sampled loss. The options are those of `sampled_softmax_loss`."""
    return sampled_seq_loss.sampled_softmax_loss(
        inputs.labels,
        inputs.hidden,
        inputs.table,
        inputs.bias,
        weights=inputs.weights,
        num_sampled=num_sampled,
        sampler=sampler,
        negatives=negatives,
        implementation=implementation,
        max_tokens=max_tokens,
        training=training,
    )


def default(inputs: LossInputs, num_sampled: int | None = None) -> tf.Tensor:
    """Our sampled loss with the default sampler."""
    return sampled(inputs, num_sampled=num_sampled, sampler=None)


def per_sequence(inputs: LossInputs) -> tf.Tensor:
    """Our sampled loss, with other negatives for each sequence."""
    return sampled(inputs, negatives="sequence", num_sampled=NUM_SAMPLED_PER_SEQUENCE)


def guided(inputs: LossInputs) -> tf.Tensor:
    """Our exact loss with a sampled gradient."""
    return sampled(inputs, num_sampled=NUM_GUIDED, sampler=sampled_seq_loss.GuidedSampler())


def exact(inputs: LossInputs) -> tf.Tensor:
    """Our full softmax, which works in blocks."""
    return sampled(inputs, training=False)


def dense(inputs: LossInputs, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """The plain full softmax, with logits for the padding too. They are made in `dtype`."""
    hidden, table, bias = (tf.cast(x, dtype) for x in (inputs.hidden, inputs.table, inputs.bias))
    flat = tf.reshape(hidden, [-1, table.shape[1]])
    logits = tf.cast(tf.nn.bias_add(tf.matmul(flat, table, transpose_b=True), bias), tf.float32)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(inputs.labels, [-1]), logits)
    return _mean(losses, inputs.weights)


def dense_on_real_tokens(inputs: LossInputs) -> tf.Tensor:
    """The plain full softmax, after dropping the padding."""
    real = tf.where(inputs.weights > 0)
    labels, hidden, weights = (
        tf.gather_nd(x, real) for x in (inputs.labels, inputs.hidden, inputs.weights)
    )
    return dense(LossInputs(labels, hidden, weights, inputs.table, inputs.bias))


def flattened(inputs: LossInputs, num_sampled: int = NUM_SAMPLED) -> tf.Tensor:
    """`tf.nn.sampled_softmax_loss` on all positions of the batch at once."""
    labels = tf.reshape(inputs.labels, [-1, 1])
    hidden = tf.reshape(inputs.hidden, [-1, inputs.table.shape[1]])
    losses = tf.nn.sampled_softmax_loss(
        inputs.table, inputs.bias, labels, hidden, num_sampled, inputs.table.shape[0]
    )
    return _mean(losses, inputs.weights)


def mapped(inputs: LossInputs) -> tf.Tensor:
    """`tf.nn.sampled_softmax_loss` on one sequence after another."""
    table, bias = inputs.table, inputs.bias

    def of_sequence(sequence: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        labels, hidden = sequence
        return tf.nn.sampled_softmax_loss(
            table, bias, labels[:, None], hidden, NUM_SAMPLED_PER_SEQUENCE, table.shape[0]
        )

    losses = tf.map_fn(of_sequence, (inputs.labels, inputs.hidden), fn_output_signature=tf.float32)
    return _mean(losses, inputs.weights)


def matmuls(hidden: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    """No loss, but the products that any sampled one must compute: logits and two gradients."""
    logits = tf.matmul(hidden, rows, transpose_b=True)
    return [tf.matmul(logits, rows), tf.matmul(logits, hidden, transpose_a=True)]


def _mean(losses: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.reshape(losses, tf.shape(weights)) * weights) / tf.reduce_sum(weights)
