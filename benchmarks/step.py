"""Times whole steps, with loss, gradients and update: `python benchmarks/step.py`.

The largest vocabulary needs about 13 GB of memory.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import harness
import sampled_seq_loss
import speed
import timing

_MAX_TOKENS = 1536  # The batch has 1,442 real tokens.
# Sparse gradients never read the first moment, so leaving it out saves memory and no time.
_ROW_ADAM = functools.partial(sampled_seq_loss.RowAdam, sparse_only=[".*"])


def make_step(
    problem: harness.Problem,
    loss: Callable[..., tf.Tensor] = speed.ours,
    optimizer: Callable[..., Any] = _ROW_ADAM,
    tied: bool = False,
    jit_compile: bool = False,
) -> Callable[[], tf.Tensor]:
    """With `tied`, the table is a Keras `Embedding`'s, and the gradients are clipped."""
    table, bias, embed = problem.table, problem.bias, None
    if tied:
        embed = keras.layers.Embedding(*table.shape, "zeros")
        embed.build()
        embed.embeddings.assign(table)
        table = embed.embeddings
    update = optimizer(global_clipnorm=1.0 if tied else None)
    update.build([table, bias])

    @tf.function(jit_compile=jit_compile)
    def step(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            states = hidden if embed is None else hidden + embed(tf.roll(labels, 1, 1))
            value = loss(labels, states, weights, table, bias)
        d_hidden, *gradients = tape.gradient(value, [hidden, table, bias])
        update.apply(gradients)
        return value, d_hidden

    # New labels at each step, or their rows would stay in the cache at any V.
    rng, shape = np.random.default_rng(0), (64, *problem.labels.shape)
    labels = (table.shape[0] ** rng.random(shape) * problem.weights.numpy()).astype(np.int64)
    batches, rest = itertools.cycle(map(tf.constant, labels)), (problem.hidden, problem.weights)
    return lambda: step(next(batches), *rest)[0]


def comparisons() -> Iterator[tuple[str, int, Callable[[], Any]]]:
    """Titles, rounds, and functions that build the two contenders."""

    def pair(first: dict[str, Any], second: dict[str, Any]) -> Callable[[], Any]:
        def build(vocab_size: int = harness.VOCAB_SIZE, **options: Any) -> Any:
            return make_step(harness.make_problem(vocab_size=vocab_size), **options)

        return lambda: (build(**first), build(**second))

    budgeted = {"jit_compile": True, "loss": functools.partial(speed.ours, max_tokens=_MAX_TOKENS)}
    kinds: dict[str, dict[str, Any]] = {
        "": {},
        ", tied and clipped": {"tied": True},
        ", tied and clipped, XLA": {"tied": True, **budgeted},
    }
    for (kind, options), size in itertools.product(kinds.items(), (400_000, 2_000_000)):
        yield f"V={size:,} / V=40,000{kind}", 100, pair({"vocab_size": size, **options}, options)
    usual = {"loss": speed.flattened, "optimizer": keras.optimizers.Adam}
    for size, rounds in ((40_000, 40), (400_000, 10)):
        ours = {"vocab_size": size}
        yield f"flattened tf.nn and Adam / ours, V={size:,}", rounds, pair(usual | ours, ours)
    yield "XLA / XLA with max_tokens", 50, pair({"jit_compile": True}, budgeted)
    yield "XLA with max_tokens / no XLA", 50, pair(budgeted, {})


def main(_: list[str]) -> None:
    print(f"{harness.describe_machine()}; Keras {keras.__version__}")
    print("Loss, gradients and update; medians.")
    harness.report(comparisons())


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
