"""Inputs and reports for the benchmarks that run on TensorFlow."""

import dataclasses
import gc
import platform
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

import timing

HIDDEN_SIZE, VOCAB_SIZE, NUM_STEPS = 512, 40_000, 50


@dataclasses.dataclass(frozen=True)
class Problem:
    """A padded batch and an output projection."""

    labels: tf.Tensor
    hidden: tf.Tensor
    weights: tf.Tensor
    table: tf.Variable
    bias: tf.Variable

    @property
    def num_real(self) -> int:
        return int(tf.math.count_nonzero(self.weights))

    def step(self, loss: Callable[..., tf.Tensor], gradients: bool = True) -> Callable[[], Any]:
        """A call of `loss(labels, hidden, weights, table, bias)`, traced with unknown B and T."""

        def run(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> Any:
            if not gradients:
                return loss(labels, hidden, weights, self.table, self.bias)
            with tf.GradientTape() as tape:
                tape.watch(hidden)
                value = loss(labels, hidden, weights, self.table, self.bias)
            return value, tape.gradient(value, [hidden, self.table, self.bias])

        batch = self.labels, self.hidden, self.weights
        signature = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in batch]
        traced = tf.function(run, input_signature=signature)
        traced.get_concrete_function()
        return lambda: traced(*batch)


def make_problem(
    batch_size: int = 64,
    num_steps: int = NUM_STEPS,
    hidden_size: int = HIDDEN_SIZE,
    vocab_size: int = VOCAB_SIZE,
    real_share: float = 0.45,
) -> Problem:
    """Zipfian labels in sequences of gamma-distributed lengths, padded to the longest."""
    rng = np.random.default_rng(0)
    # Larger batches repeat the same 64 lengths, so that tokens grow exactly with the batch.
    spread = rng.gamma(5, size=64)
    lengths = np.clip(np.rint(spread / spread.mean() * real_share * num_steps), 1, num_steps)
    lengths[lengths.argmax()] = num_steps
    lengths = np.resize(lengths, batch_size) if real_share < 1 else np.full(batch_size, num_steps)
    real = np.arange(num_steps) < lengths[:, None]
    labels = (vocab_size ** rng.random(real.shape)).astype(np.int64) * real
    table = rng.standard_normal([vocab_size, hidden_size], np.float32)
    table *= hidden_size**-0.5
    return Problem(
        labels=tf.constant(labels),
        hidden=tf.constant(rng.standard_normal([*real.shape, hidden_size], np.float32)),
        weights=tf.constant(real, tf.float32),
        table=tf.Variable(table),
        bias=tf.Variable(tf.zeros([vocab_size])),
    )


def wait() -> None:
    """On a GPU, TensorFlow's calls return before they are done."""
    if tf.config.list_logical_devices("GPU"):
        tf.test.experimental.sync_devices()


def report(comparisons: Iterable[tuple[str, int, Callable[[], Any]]]) -> None:
    """Runs and prints each title, number of rounds, and function that builds two contenders."""
    comparisons = list(comparisons)
    timing.check_only(title for title, _, _ in comparisons)
    for title, rounds, build in comparisons:
        if timing.ONLY.value in title:
            timing.show(title, timing.compare(build(), timing.scaled(rounds), wait))
            gc.collect()  # Traced functions hold their tables in cycles.


def describe_machine() -> str:
    """The versions and devices behind the figures."""
    devices = ", ".join(device.name for device in tf.config.list_logical_devices())
    return f"TensorFlow {tf.__version__}, Python {platform.python_version()}, {devices}"
