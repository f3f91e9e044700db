"""Times a step through `fit` against the same step in a custom loop."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from absl import app, flags

import harness
import sampled_seq_loss

ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns that each side takes.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 40, "Steps in a turn: one call of `fit`.", lower_bound=1)

NUM_SAMPLED = 1024


def make_model(problem: harness.Problem) -> sampled_seq_loss.SequenceModel:
    """A body that does nothing, so that it hides none of the cost of `fit`."""
    vocab_size, hidden_size = problem.table.shape
    body = keras.Sequential([keras.Input([None, hidden_size]), keras.layers.Identity()])
    head = sampled_seq_loss.SampledSoftmax(vocab_size, NUM_SAMPLED, seed=0)
    model = sampled_seq_loss.SequenceModel(body, head)
    head.embeddings.assign(problem.table)
    return model


def through_fit(problem: harness.Problem, optimizer: str, steps: int) -> Callable[[], Any]:
    """A function that takes `steps` steps and returns the table."""
    model = make_model(problem)
    model.compile(optimizer, metrics=[sampled_seq_loss.Perplexity()], jit_compile=False)
    batch = problem.hidden, problem.labels, problem.weights
    batches = tf.data.Dataset.from_tensors(batch).repeat(steps)

    def run() -> Any:
        model.fit(batches, shuffle=False, verbose=0)
        return model.head.embeddings

    return run


def through_a_loop(problem: harness.Problem, optimizer: str, steps: int) -> Callable[[], Any]:
    """The same with the bare function: no layer, no dataset and no logs."""
    variables = [keras.Variable(x.numpy()) for x in (problem.table, problem.bias)]
    update = keras.optimizers.get(optimizer)
    update.build(variables)

    @tf.function
    def step(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = sampled_seq_loss.sampled_softmax_loss(
                labels,
                hidden,
                variables[0],
                variables[1],
                num_sampled=NUM_SAMPLED,
                weights=weights,
                seed=tf.stack([0, tf.cast(update.iterations, tf.int32)]),
            )
        update.apply(tape.gradient(loss, variables), variables)
        return loss

    def run() -> Any:
        for _ in range(steps):
            step(problem.labels, problem.hidden, problem.weights)
        return variables[0]

    return run


def main(_: list[str]) -> None:
    problem, steps = harness.make_problem(), STEPS.value
    print(f"{harness.describe_machine()}; Keras {keras.__version__}")
    print(f"A step through fit / in a custom loop; medians over turns of {steps} steps.")
    for optimizer in ("sgd", "adam"):
        pair = [make(problem, optimizer, steps) for make in (through_fit, through_a_loop)]
        fit, loop, ratio = harness.compare(pair, ROUNDS.value)
        print(
            f"{optimizer:6}{fit / steps:9.1f} ms /{loop / steps:8.1f} ms {ratio:8.2f}x", flush=True
        )


if __name__ == "__main__":
    app.run(main)
