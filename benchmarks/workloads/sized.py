"""The library's calls as functions of their sizes, for seeing what their cost follows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import tensorflow as tf

import sampled_seq_loss as seq
from measuring.timing import Contender
from workloads.inputs import LossInputs, make_inputs
from workloads.losses import SAMPLER

END_ID = 0
_LAST_STEP = 21  # Every decoded row ends here.


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A batch without padding, its table, and the options that have a size."""

    B: int = 64
    T: int = 32
    V: int = 50_000
    H: int = 64
    S: int = 1024
    k: int = 10
    listed: int = 100
    max_length: int = 50

    def times_ten(self, name: str) -> "Sizes":
        return dataclasses.replace(self, **{name: getattr(self, name) * 10})

    def inputs(self) -> LossInputs:
        return make_inputs(self.B, self.T, self.H, self.V, real_share=1)

    def lists(self, avoided: tf.Tensor | None = None) -> np.ndarray:
        """`[B, listed]` random ids, with -1 in place of any that is `avoided`."""
        ids = np.random.default_rng(1).integers(self.V, size=[self.B, self.listed])
        return ids if avoided is None else np.where(np.isin(ids, avoided), -1, ids)


def traced(function: Callable[..., object], *arguments: object, xla: bool = False) -> Contender:
    """The arguments are fed, so that TensorFlow cannot fold the work on them away."""
    fed = [tf.constant(x) if isinstance(x, np.ndarray) else x for x in arguments]
    return functools.partial(tf.function(function, autograph=False, jit_compile=xla), *fed)


def with_gradients(
    loss: Callable[..., tf.Tensor], inputs: LossInputs, xla: bool = False, **lists: np.ndarray
) -> Contender:
    """Forward and backward."""

    def run(labels: tf.Tensor, hidden: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            options = dict(zip(lists, values, strict=True))
            value = loss(labels, hidden, inputs.table, inputs.bias, **options)
        return tape.gradient(value, [hidden, inputs.table, inputs.bias])

    return traced(run, inputs.labels, inputs.hidden, *lists.values(), xla=xla)


def sampled(
    sizes: Sizes,
    negatives: Literal["batch", "sequence", "timestep"] = "batch",
    likely: bool = False,
) -> Contender:
    loss = functools.partial(
        seq.sampled_softmax_loss, num_sampled=sizes.S, sampler=SAMPLER, negatives=negatives
    )
    if likely:
        return with_gradients(loss, sizes.inputs(), likely=sizes.lists())
    return with_gradients(loss, sizes.inputs())


def exact(sizes: Sizes, exclude: np.ndarray | None = None) -> Contender:
    if exclude is None:
        return with_gradients(seq.full_softmax_loss, sizes.inputs())
    return with_gradients(seq.full_softmax_loss, sizes.inputs(), exclude=exclude)


def evaluation(sizes: Sizes, exclude: np.ndarray | None) -> Contender:
    inputs = sizes.inputs()

    def run(labels: tf.Tensor, hidden: tf.Tensor, exclude: tf.Tensor | None) -> tf.Tensor:
        return seq.full_softmax_loss(labels, hidden, inputs.table, inputs.bias, exclude=exclude)

    return traced(run, inputs.labels, inputs.hidden, exclude)


def top_k(sizes: Sizes, **lists: np.ndarray) -> Contender:
    inputs = sizes.inputs()

    def run(hidden: tf.Tensor, *values: tf.Tensor) -> seq.TopK:
        options = dict(zip(lists, values, strict=True))
        return seq.top_k(hidden, inputs.table, inputs.bias, k=sizes.k, **options)

    return traced(run, inputs.hidden, *lists.values())


def decode(sizes: Sizes, ends: bool = False) -> Contender:
    """A greedy search without repeats. If it `ends`, then long before `max_length`."""
    inputs = sizes.inputs()
    towards_end = inputs.table[END_ID] * 1000

    def step(ids: tf.Tensor, time: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        sign = tf.where((time >= _LAST_STEP) & ends, 1.0, -0.01)
        return tf.gather(inputs.table, ids) + sign * towards_end, time + 1

    def run(ids: tf.Tensor) -> seq.Decoded:
        return seq.decode(
            step, ids, 1, inputs.table, max_length=sizes.max_length, end_id=END_ID, no_repeat=True
        )

    return traced(run, inputs.labels[:, 0])
