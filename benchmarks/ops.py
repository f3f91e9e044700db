"""Counts a step's ops, waits and copies on an accelerator: `python benchmarks/ops.py`.

An op in a loop counts once. It names any there that a GPU would leave to the host.
"""

import functools
from collections.abc import Callable

import tensorflow as tf
from absl import app

import sampled_seq_loss as seq
from measuring import gpu_kernels, on_tensorflow
from measuring.op_counts import OpCounts, count_ops
from workloads import losses
from workloads.inputs import LossInputs, make_inputs
from workloads.losses import Loss


def excluding(function: Callable[..., tf.Tensor], inputs: LossInputs) -> tf.Tensor:
    """Each row leaves out ids of its own."""
    arguments = inputs.labels % 1000, inputs.hidden, inputs.table, inputs.bias
    return function(*arguments, weights=inputs.weights, exclude=inputs.labels % 1000 + 1000)


def best_ten(inputs: LossInputs) -> tf.Tensor:
    arguments = inputs.hidden, inputs.table, inputs.bias
    return seq.top_k(*arguments, k=10, exclude=inputs.labels).indices


CASES: dict[str, Loss] = {
    "default": losses.default,
    "log-uniform": losses.sampled,
    "flattened tf.nn": losses.flattened,
    "exact": losses.exact,
    "exact, exclude": functools.partial(excluding, seq.full_softmax_loss),
    "guided": losses.guided,
    "ranks, exclude": functools.partial(excluding, seq.label_ranks),
    "top_k, exclude": best_ten,
}


def count(loss: Loss) -> OpCounts:
    """Forward, and backward if there is a gradient, in a plain graph."""
    inputs = make_inputs(8, hidden_size=8)
    arrays = inputs.table.numpy(), inputs.bias.numpy()

    def step(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> list[tf.Tensor]:
        table, bias = map(tf.Variable, arrays)
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            value = loss(LossInputs(labels, hidden, weights, table, bias))
        return (
            [value] if value.shape.rank else [value, *tape.gradient(value, [hidden, table, bias])]
        )

    return count_ops(step, [inputs.labels, inputs.hidden, inputs.weights])


def main(_: list[str]) -> None:
    if not gpu_kernels.knows_gpu_kernels():
        raise app.UsageError("This needs a TensorFlow that was built with CUDA, though no GPU.")
    print(on_tensorflow.describe_machine())
    print(f"{'':16}" + "".join(f"{field:>11}" for field in OpCounts._fields))
    for title, loss in CASES.items():
        counts = count(loss)
        print(f"{title:16}" + "".join(f"{len(names):11}" for names in counts))
        for name in counts.stranded:
            print(f"    {name}")


if __name__ == "__main__":
    app.run(main)
