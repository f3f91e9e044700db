"""Times `top_k`, `ctc_loss` and `check_finite`: `python benchmarks/around.py`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import app

import harness
import sampled_seq_loss

Pair = list[Callable[[], Any]]


def top_k_pair(k: int, hidden_size: int = 128) -> Pair:
    """1,024 queries, and a million classes."""
    table = tf.Variable(tf.random.normal([1_000_000, hidden_size]))
    hidden = tf.random.normal([1024, hidden_size])
    ours = tf.function(lambda x: sampled_seq_loss.top_k(x, table, k=k))
    plain = tf.function(lambda x: tf.math.top_k(tf.matmul(x, table, transpose_b=True), k))
    return [functools.partial(f.get_concrete_function(hidden), hidden) for f in (ours, plain)]


def ctc_pair() -> Pair:
    """Forward and backward. TensorFlow's gets sparse labels and the blank last, for speed."""
    rng = np.random.default_rng(0)
    logits = tf.constant(rng.standard_normal([32, 3598, 64], np.float32))
    labels, frames = rng.integers(63, size=[32, 600], dtype=np.int32), tf.fill([32], 3598)
    sparse = tf.RaggedTensor.from_tensor(labels).to_sparse()

    def step(loss: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[], Any]:
        @tf.function
        def run(logits: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(logits)
                value = loss(logits)
            return tape.gradient(value, logits)

        return lambda: run(logits)

    return [
        step(lambda x: sampled_seq_loss.ctc_loss(labels, x, blank=-1)),
        step(lambda x: tf.nn.ctc_loss(sparse, x, None, frames, False, blank_index=-1)),
    ]


def fit_pair() -> Pair:
    """A body of an embedding and one `Dense` layer, which hides little of the check."""
    problem = harness.make_problem()

    def step(check_finite: bool) -> Callable[[], Any]:
        embed = keras.layers.Embedding(harness.VOCAB_SIZE, harness.HIDDEN_SIZE)
        body = keras.Sequential([embed, keras.layers.Dense(harness.HIDDEN_SIZE)])
        head = sampled_seq_loss.SampledSoftmax(harness.VOCAB_SIZE, ignore_class=0)
        model = sampled_seq_loss.SequenceModel(body, head, check_finite=check_finite)
        model.compile(sampled_seq_loss.RowAdam())
        return lambda: model.train_on_batch(problem.labels, problem.labels)

    return [step(True), step(False)]


def loop_pair() -> Pair:
    """No model at all: the states, the loss and the gradients are checked."""
    problem, optimizer = harness.make_problem(), sampled_seq_loss.RowAdam()
    variables = [problem.table, problem.bias]

    def step(check: Callable[..., Any]) -> Callable[[], Any]:
        @tf.function
        def run(hidden: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(hidden)
                states = check(hidden, "hidden", mask=problem.weights)
                loss = sampled_seq_loss.sampled_softmax_loss(
                    problem.labels, states, *variables, num_sampled=1024, weights=problem.weights
                )
                loss = check(loss, "loss")
            d_hidden, *gradients = tape.gradient(loss, [hidden, *variables])
            optimizer.apply(check(gradients, gradients_of=variables), variables)
            return d_hidden

        return lambda: run(problem.hidden)

    return [step(sampled_seq_loss.check_finite), step(lambda x, *_, **__: x)]


def main(_: list[str]) -> None:
    print(harness.describe_machine())
    harness.report(
        [
            ("top_k, k=10 / matmul and tf.math.top_k", 3, functools.partial(top_k_pair, 10)),
            ("top_k, k=100 / matmul and tf.math.top_k", 3, functools.partial(top_k_pair, 100)),
            ("ctc_loss / tf.nn.ctc_loss", 3, ctc_pair),
            ("check_finite in SequenceModel / without", 150, fit_pair),
            ("check_finite in a custom step / without", 150, loop_pair),
        ]
    )


if __name__ == "__main__":
    app.run(main)
