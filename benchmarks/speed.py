"""Times the losses against their baselines: `python benchmarks/speed.py`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from absl import app, flags

import compiled_programs
import harness
import sampled_seq_loss
import timing

NUM_SAMPLED, NUM_SAMPLED_PER_SEQUENCE = 1024, 128

Step = Callable[[], Any]


def ours(labels: Any, hidden: Any, weights: Any, table: Any, bias: Any, **options: Any) -> Any:
    options.setdefault("num_sampled", NUM_SAMPLED)
    return sampled_seq_loss.sampled_softmax_loss(
        labels, hidden, table, bias, weights=weights, **options
    )


def mean(losses: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.reshape(losses, tf.shape(weights)) * weights) / tf.reduce_sum(weights)


def dense(labels: Any, hidden: Any, weights: Any, table: Any, bias: Any) -> tf.Tensor:
    flat = tf.reshape(hidden, [-1, table.shape[1]])
    logits = tf.nn.bias_add(tf.matmul(flat, table, transpose_b=True), bias)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(labels, [-1]), logits)
    return mean(losses, weights)


def dense_on_real_tokens(
    labels: Any, hidden: Any, weights: Any, table: Any, bias: Any
) -> tf.Tensor:
    real = tf.where(weights > 0)
    labels, hidden, weights = (tf.gather_nd(x, real) for x in (labels, hidden, weights))
    return dense(labels, hidden, weights, table, bias)


def flattened(labels: Any, hidden: Any, weights: Any, table: Any, bias: Any) -> tf.Tensor:
    flat = tf.reshape(labels, [-1, 1]), tf.reshape(hidden, [-1, table.shape[1]])
    return mean(
        tf.nn.sampled_softmax_loss(table, bias, *flat, NUM_SAMPLED, table.shape[0]), weights
    )


def mapped(labels: Any, hidden: Any, weights: Any, table: Any, bias: Any) -> tf.Tensor:
    def sequence(pair: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return tf.nn.sampled_softmax_loss(
            table, bias, pair[0][:, None], pair[1], NUM_SAMPLED_PER_SEQUENCE, table.shape[0]
        )

    return mean(tf.map_fn(sequence, (labels, hidden), fn_output_signature=tf.float32), weights)


def bare_matmuls(num_tokens: int) -> Step:
    hidden = tf.random.normal([num_tokens, harness.HIDDEN_SIZE])
    rows = tf.random.normal([NUM_SAMPLED, harness.HIDDEN_SIZE])
    run = tf.function(compiled_programs.matmuls, [tf.TensorSpec([None, harness.HIDDEN_SIZE])] * 2)
    return lambda: run(hidden, rows)


def comparisons(problem: harness.Problem) -> Iterator[tuple[str, int, Callable[[], Any]]]:
    """Titles, rounds, and functions that build the two contenders."""
    fused = problem.step(ours)
    exact = functools.partial(ours, training=False)
    per_sequence = functools.partial(
        ours, negatives="sequence", num_sampled=NUM_SAMPLED_PER_SEQUENCE
    )
    reference = functools.partial(ours, implementation="tf.nn")
    step, tenfold = problem.step, functools.cache(lambda: harness.make_problem(640))
    yield "sampled / three bare matmuls", 200, lambda: (fused, bare_matmuls(problem.num_real))
    yield "flattened tf.nn / sampled", 100, lambda: (step(flattened), fused)
    yield 'implementation="tf.nn" / sampled', 100, lambda: (step(reference), fused)
    yield "dense / sampled", 9, lambda: (step(dense), fused)
    yield "tf.map_fn / per sequence", 9, lambda: (step(mapped), step(per_sequence))
    yield "dense / exact, forward", 9, lambda: (step(dense, False), step(exact, False))
    yield "dense / exact", 5, lambda: (step(dense), step(exact))
    yield "dense on real tokens / exact", 5, lambda: (step(dense_on_real_tokens), step(exact))
    yield "ten times the tokens, sampled", 30, lambda: (tenfold().step(ours), fused)
    yield (
        "ten times the tokens, per sequence",
        30,
        lambda: (tenfold().step(per_sequence), step(per_sequence)),
    )
    yield "ten times the tokens, exact", 3, lambda: (tenfold().step(exact), step(exact))


def main(_: list[str]) -> None:
    problem = harness.make_problem()
    print(f"{harness.describe_machine()}; {problem.num_real} real tokens of 3,200")
    print("Forward and backward unless stated; medians.")
    harness.report(comparisons(problem))


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
