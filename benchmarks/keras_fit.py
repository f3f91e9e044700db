"""Times a step through `fit` against the same step in a custom loop."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import harness
import sampled_seq_loss
import timing

TURNS = flags.DEFINE_integer("turns", 200, "Timed steps of each side.", lower_bound=1)

NUM_SAMPLED = 1024
OPTIMIZERS = {
    "RowAdam": sampled_seq_loss.RowAdam,
    "SGD": keras.optimizers.SGD,
    "Adam": keras.optimizers.Adam,
}


def make_model(problem: harness.Problem) -> sampled_seq_loss.SequenceModel:
    """A body that does nothing, so that it hides none of the cost of `fit`."""
    vocab_size, hidden_size = problem.table.shape
    body = keras.Sequential([keras.Input([None, hidden_size]), keras.layers.Identity()])
    head = sampled_seq_loss.SampledSoftmax(vocab_size, NUM_SAMPLED, seed=0)
    model = sampled_seq_loss.SequenceModel(body, head)
    head.embeddings.assign(problem.table)
    return model


def fit(
    problem: harness.Problem, optimizer: str, steps: int, after_step: Callable[[], Any]
) -> keras.Variable:
    """Trains with one call of `fit`, and returns the table."""
    model = make_model(problem)
    metrics = [sampled_seq_loss.Perplexity()]
    model.compile(OPTIMIZERS[optimizer](), metrics=metrics, jit_compile=False)
    batch = problem.hidden, problem.labels, problem.weights

    class AfterStep(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            after_step()

    batches = tf.data.Dataset.from_tensors(batch).repeat(steps)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[AfterStep()])
    return model.head.embeddings


def custom_step(problem: harness.Problem, optimizer: str) -> Callable[[], keras.Variable]:
    """The same step with the bare function: no layer, no dataset and no logs. Returns the table."""
    variables = [keras.Variable(x.numpy()) for x in (problem.table, problem.bias)]
    update = OPTIMIZERS[optimizer]()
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

    def run() -> keras.Variable:
        float(step(problem.labels, problem.hidden, problem.weights))  # Waits for a GPU too.
        return variables[0]

    return run


def compare(problem: harness.Problem, optimizer: str) -> tuple[float, ...]:
    """A custom step runs between the steps of `fit`, and all other time counts for `fit`."""
    step, marks = custom_step(problem, optimizer), [time.perf_counter()]

    def take_turn() -> None:
        marks.append(time.perf_counter())
        step()
        marks.append(time.perf_counter())

    fit(problem, optimizer, TURNS.value + 1, take_turn)
    milliseconds = (np.diff(marks) * 1000).tolist()
    return timing.medians(milliseconds[0::2], milliseconds[1::2])


def main(_: list[str]) -> None:
    problem = harness.make_problem()
    print(f"{harness.describe_machine()}; Keras {keras.__version__}")
    print("A step through fit / in a custom loop; medians.")
    for optimizer in OPTIMIZERS:
        timing.show(optimizer, compare(problem, optimizer))


if __name__ == "__main__":
    app.run(main)
