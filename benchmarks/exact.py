"""Times the exact and guided losses in units of one product: `python benchmarks/exact.py`.

The product is `[N, H]` by `[H, V]`, and no batch has padding. If PyTorch is installed, its
`linear_cross_entropy` takes part.

The first line says whether the CPU has instructions for bfloat16. Without them the library
multiplies in float32, and those rows say nothing about a CPU that has them.
"""

import functools
import itertools
import statistics
from collections.abc import Callable

import tensorflow as tf
from absl import app, flags

from measuring import on_tensorflow, timing
from measuring.timing import Contender
from sampled_seq_loss.base import devices
from workloads import losses, traced
from workloads.inputs import LossInputs, make_inputs

# N, H and V, and the number of rounds.
SHAPES = {(1024, 512, 40_000): 11, (4096, 768, 128_000): 3}
_BASELINES = "dense", "bare products"


def product(inputs: LossInputs) -> Contender:
    run = tf.function(lambda hidden: tf.matmul(hidden, inputs.table, transpose_b=True))
    return functools.partial(run, tf.reshape(inputs.hidden, [-1, inputs.table.shape[1]]))


def contenders(inputs: LossInputs) -> dict[str, Contender]:
    frozen = inputs.frozen()
    found = {
        "one product": product(inputs),
        "dense, forward": traced.forward(inputs, losses.dense),
        "exact, forward": traced.forward(inputs, losses.exact),
        "dense, frozen table": traced.forward_and_backward(frozen, losses.dense),
        "exact, frozen table": traced.forward_and_backward(frozen, losses.exact),
        "dense, all gradients": traced.forward_and_backward(inputs, losses.dense),
        "exact, all gradients": traced.forward_and_backward(inputs, losses.exact),
        "guided, all gradients": traced.forward_and_backward(inputs, losses.guided),
    }
    if not timing.with_torch():
        return found
    from workloads import on_torch

    return found | {
        "PyTorch dense, all gradients": on_torch.linear_cross_entropy(inputs, chunked=False),
        "PyTorch chunked, all gradients": on_torch.linear_cross_entropy(inputs, chunked=True),
    }


def bfloat16_contenders(inputs: LossInputs) -> dict[str, Contender]:
    """For states of that type. Which dense loss is the faster depends on the machine."""
    step = functools.partial(traced.forward_and_backward, inputs)
    flat = tf.reshape(inputs.hidden, [-1, inputs.table.shape[1]])
    rows, products = (
        tf.cast(inputs.table[: losses.NUM_GUIDED], flat.dtype),
        tf.function(losses.matmuls),
    )
    return {
        "one product": product(inputs.in_bfloat16(table_too=True)),
        "dense, all gradients": step(functools.partial(losses.dense, dtype=tf.bfloat16)),
        "dense in float32, all gradients": step(losses.dense),
        "exact, all gradients": step(losses.exact),
        "guided, all gradients": step(losses.guided),
        "bare products, a sample": functools.partial(products, flat, rows),
        "sampled, a sample": step(functools.partial(losses.sampled, num_sampled=losses.NUM_GUIDED)),
    }


PRECISIONS: dict[str, Callable[[LossInputs], dict[str, Contender]]] = {
    "float32": contenders,
    "bfloat16 states": lambda inputs: bfloat16_contenders(inputs.in_bfloat16(table_too=False)),
    "all bfloat16": lambda inputs: bfloat16_contenders(inputs.in_bfloat16(table_too=True)),
}


def show(named: dict[str, Contender], rounds: int) -> None:
    """Prints the medians of each round's ratios, after a round that warms up."""
    turns = timing.take_turns(list(named.values()), rounds + 1, on_tensorflow.wait)
    times = {name: values[1:] for name, values in zip(named, turns, strict=True)}

    def ratio(name: str, other: str) -> float:
        return statistics.median(a / b for a, b in zip(times[name], times[other], strict=True))

    print(f"{'':34}{'ms':>9}{'products':>10}{'of the best baseline':>22}")
    for name, values in times.items():
        kind = name.partition(",")[2]
        baselines = [x for x in times if x.startswith(_BASELINES) and x.endswith(f",{kind}")]
        of_best = f"{max(ratio(name, x) for x in baselines):22.2f}" if baselines else ""
        products = ratio(name, "one product")
        print(f"{name:34}{statistics.median(values):9.0f}{products:10.2f}{of_best}", flush=True)


def main(_: list[str]) -> None:
    cases = itertools.product(SHAPES, PRECISIONS)
    titles = {(shape, kind): "N={} H={} V={}, {}".format(*shape, kind) for shape, kind in cases}
    timing.check_only(titles.values())
    has = "has" if devices.cpu_has_bfloat16() else "has no"
    print(f"{on_tensorflow.describe_machine()}; the CPU {has} instructions for bfloat16")
    for (shape, kind), title in titles.items():
        if timing.is_selected(title):
            print(title)
            inputs = make_inputs(32, shape[0] // 32, *shape[1:], real_share=1)
            show(PRECISIONS[kind](inputs), timing.scaled(SHAPES[shape]))


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
