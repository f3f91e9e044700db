"""Times whole steps, with loss, gradients and update: `python benchmarks/step.py`.

The largest vocabulary needs about 13 GB of memory.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import sampled_seq_loss
from measuring import on_tensorflow, timing
from measuring.on_tensorflow import Comparison
from measuring.timing import Contender
from workloads import losses
from workloads.inputs import VOCAB_SIZE, LossInputs, make_inputs

_MAX_TOKENS = 1536  # The batch has 1,442 real tokens.
# Sparse gradients never read the first moment, so leaving it out saves memory and no time.
_ROW_ADAM = functools.partial(sampled_seq_loss.RowAdam, sparse_only=[".*"])


@dataclasses.dataclass(frozen=True)
class Setup:
    """How a step is made. By default it is ours: the sampled loss and `RowAdam`."""

    loss: losses.Loss = losses.sampled
    optimizer: Callable[..., keras.Optimizer] = _ROW_ADAM
    tied: bool = False  # The table is a Keras `Embedding`'s, and the gradients are clipped.
    jit_compile: bool = False


def make_step(inputs: LossInputs, setup: Setup) -> Callable[[], tf.Tensor]:
    """A step on new labels, which returns the loss."""
    embed = as_embedding(inputs.table) if setup.tied else None
    table, bias = inputs.table if embed is None else embed.embeddings, inputs.bias
    optimizer = setup.optimizer(global_clipnorm=1.0 if setup.tied else None)
    optimizer.build([table, bias])

    @tf.function(jit_compile=setup.jit_compile)
    def step(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, ...]:
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            states = hidden if embed is None else hidden + embed(tf.roll(labels, 1, 1))
            value = setup.loss(LossInputs(labels, states, weights, table, bias))
        d_hidden, *gradients = tape.gradient(value, [hidden, table, bias])
        optimizer.apply(gradients)
        return value, d_hidden

    # The step keeps only these, so that a table that `embed` has copied can be freed.
    batches, hidden, weights = changing_labels(inputs), inputs.hidden, inputs.weights
    return lambda: step(next(batches), hidden, weights)[0]


def as_embedding(table: tf.Variable) -> keras.layers.Embedding:
    embed = keras.layers.Embedding(*table.shape, "zeros")
    embed.build()
    embed.embeddings.assign(table)
    return embed


def changing_labels(inputs: LossInputs) -> Iterator[tf.Tensor]:
    """With the same labels at each step, their rows would stay in the cache at any V."""
    rng, shape = np.random.default_rng(0), (64, *inputs.labels.shape)
    labels = (inputs.table.shape[0] ** rng.random(shape) * inputs.weights.numpy()).astype(np.int64)
    return itertools.cycle(map(tf.constant, labels))


def pair(
    first: Setup, second: Setup, vocab_sizes: tuple[int, int] = (VOCAB_SIZE, VOCAB_SIZE)
) -> Callable[[], list[Contender]]:
    """The function that builds the two steps, each with a table of its own."""
    sides = list(zip((first, second), vocab_sizes, strict=True))
    return lambda: [make_step(make_inputs(vocab_size=size), setup) for setup, size in sides]


def comparisons() -> Iterator[Comparison]:
    ours, usual = Setup(), Setup(losses.flattened, keras.optimizers.Adam)
    budgeted = Setup(functools.partial(losses.sampled, max_tokens=_MAX_TOKENS), jit_compile=True)
    kinds = {
        "": ours,
        ", tied and clipped": Setup(tied=True),
        ", tied and clipped, XLA": dataclasses.replace(budgeted, tied=True),
    }
    for (kind, setup), size in itertools.product(kinds.items(), (400_000, 2_000_000)):
        yield f"V={size:,} / V=40,000{kind}", 100, pair(setup, setup, (size, VOCAB_SIZE))
    for size, rounds in ((40_000, 40), (400_000, 10)):
        title = f"flattened tf.nn and Adam / ours, V={size:,}"
        yield title, rounds, pair(usual, ours, (size, size))
    yield "XLA / XLA with max_tokens", 50, pair(Setup(jit_compile=True), budgeted)
    yield "XLA with max_tokens / no XLA", 50, pair(budgeted, ours)


def main(_: list[str]) -> None:
    print(f"{on_tensorflow.describe_machine()}; Keras {keras.__version__}")
    print("Loss, gradients and update; medians.")
    on_tensorflow.report(comparisons())


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
