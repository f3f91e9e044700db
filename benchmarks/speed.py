"""Times the losses against their baselines: `python benchmarks/speed.py`."""

import functools
from collections.abc import Iterator

import tensorflow as tf
from absl import app, flags

from measuring import on_tensorflow, timing
from measuring.on_tensorflow import Comparison
from measuring.timing import Contender
from workloads import losses, traced
from workloads.inputs import HIDDEN_SIZE, LossInputs, make_inputs
from workloads.losses import dense, dense_on_real_tokens, exact, per_sequence, sampled


def bare_matmuls(num_tokens: int) -> Contender:
    hidden = tf.random.normal([num_tokens, HIDDEN_SIZE])
    rows = tf.random.normal([losses.NUM_SAMPLED, HIDDEN_SIZE])
    run = tf.function(losses.matmuls, [tf.TensorSpec([None, HIDDEN_SIZE])] * 2)
    return lambda: run(hidden, rows)


def comparisons(inputs: LossInputs) -> Iterator[Comparison]:
    step = functools.partial(traced.forward_and_backward, inputs)
    forward = functools.partial(traced.forward, inputs)
    ours, through_tf_nn = step(sampled), functools.partial(sampled, implementation="tf.nn")
    yield "sampled / three bare matmuls", 200, lambda: (ours, bare_matmuls(inputs.num_real))
    yield "flattened tf.nn / sampled", 100, lambda: (step(losses.flattened), ours)
    yield 'implementation="tf.nn" / sampled', 100, lambda: (step(through_tf_nn), ours)
    yield "dense / sampled", 9, lambda: (step(dense), ours)
    yield "dense on real tokens / sampled", 9, lambda: (step(dense_on_real_tokens), ours)
    yield "tf.map_fn / per sequence", 9, lambda: (step(losses.mapped), step(per_sequence))
    yield "dense / exact, forward", 9, lambda: (forward(dense), forward(exact))
    yield (
        "dense on real tokens / exact, forward",
        9,
        lambda: (forward(dense_on_real_tokens), forward(exact)),
    )
    yield "dense / exact", 5, lambda: (step(dense), step(exact))
    yield "dense on real tokens / exact", 5, lambda: (step(dense_on_real_tokens), step(exact))

    large_inputs = functools.cache(lambda: make_inputs(batch_size=640))

    def large_step(loss: losses.Loss) -> Contender:
        return traced.forward_and_backward(large_inputs(), loss)

    yield "ten times the tokens, sampled", 30, lambda: (large_step(sampled), ours)
    yield (
        "ten times the tokens, per sequence",
        30,
        lambda: (large_step(per_sequence), step(per_sequence)),
    )
    yield "ten times the tokens, exact", 3, lambda: (large_step(exact), step(exact))


def main(_: list[str]) -> None:
    inputs = make_inputs()
    print(f"{on_tensorflow.describe_machine()}; {inputs.num_real} real tokens of 3,200")
    print("Forward and backward unless stated; medians.")
    on_tensorflow.report(comparisons(inputs))


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
