"""Steps that are traced in advance, so that their first call does not pay for it."""

import functools
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

import sampled_seq_loss
from measuring.timing import Contender
from workloads.inputs import LossInputs
from workloads.losses import Loss

_Result = TypeVar("_Result")


def forward(inputs: LossInputs, loss: Loss) -> Callable[[], tf.Tensor]:
    """A step that gives the loss."""
    return _for_any_batch(inputs, loss)


def forward_and_backward(
    inputs: LossInputs, loss: Loss
) -> Callable[[], tuple[tf.Tensor, list[tf.Tensor]]]:
    """A step that gives the loss, and the gradients of the states, the table and the bias.

    A variable that is not trainable is left out.
    """

    def with_gradients(inputs: LossInputs) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            tape.watch(inputs.hidden)
            value = loss(inputs)
        variables = [x for x in (inputs.table, inputs.bias) if x.trainable]
        return value, tape.gradient(value, [inputs.hidden, *variables])

    return _for_any_batch(inputs, with_gradients)


def _for_any_batch(
    inputs: LossInputs, function: Callable[[LossInputs], _Result]
) -> Callable[[], _Result]:
    """Traces with B and T unknown, as they are for batches of varying length."""
    batch = inputs.labels, inputs.hidden, inputs.weights
    signature = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in batch]

    @tf.function(input_signature=signature)
    def step(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> _Result:
        return function(LossInputs(labels, hidden, weights, inputs.table, inputs.bias))

    step.get_concrete_function()
    return lambda: step(*batch)


def top_k_pair(k: int, hidden_size: int = 128) -> list[Contender]:
    """Our `top_k`, and a product with `tf.math.top_k`, for 1,024 queries and a million classes."""
    table = tf.Variable(tf.random.normal([1_000_000, hidden_size]))
    hidden = tf.random.normal([1024, hidden_size])
    ours = tf.function(lambda x: sampled_seq_loss.top_k(x, table, k=k))
    plain = tf.function(lambda x: tf.math.top_k(tf.matmul(x, table, transpose_b=True), k))
    return [functools.partial(f.get_concrete_function(hidden), hidden) for f in (ours, plain)]
