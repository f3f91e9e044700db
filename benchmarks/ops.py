"""Counts a sampled step's ops, waits and copies on an accelerator: `python benchmarks/ops.py`."""

import tensorflow as tf
from absl import app

from measuring import on_tensorflow
from measuring.op_counts import OpCounts, count_ops
from workloads import losses
from workloads.inputs import LossInputs, make_inputs
from workloads.losses import Loss

CASES: dict[str, Loss] = {
    "default": losses.default,
    "log-uniform": losses.sampled,
    "flattened tf.nn": losses.flattened,
}


def count(loss: Loss) -> OpCounts:
    """Forward and backward, in a plain graph."""
    inputs = make_inputs(8, hidden_size=8)
    arrays = inputs.table.numpy(), inputs.bias.numpy()

    def step(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> list[tf.Tensor]:
        table, bias = map(tf.Variable, arrays)
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            value = loss(LossInputs(labels, hidden, weights, table, bias))
        return [value, *tape.gradient(value, [hidden, table, bias])]

    return count_ops(step, [inputs.labels, inputs.hidden, inputs.weights])


def main(_: list[str]) -> None:
    print(on_tensorflow.describe_machine())
    print(f"{'':16}" + "".join(f"{field:>11}" for field in OpCounts._fields))
    for title, loss in CASES.items():
        print(f"{title:16}" + "".join(f"{len(names):11}" for names in count(loss)))


if __name__ == "__main__":
    app.run(main)
