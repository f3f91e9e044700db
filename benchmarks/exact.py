"""Times the exact and guided losses in units of one product: `python benchmarks/exact.py`.

The product is `[N, H]` by `[H, V]`, and no batch has padding. If PyTorch is installed, its
`linear_cross_entropy` takes part.
"""

import functools
import statistics

import tensorflow as tf
from absl import app, flags

from measuring import on_tensorflow, timing
from measuring.timing import Contender
from workloads import losses, traced
from workloads.inputs import LossInputs, make_inputs

# N, H and V, and the number of rounds.
SHAPES = {(1024, 512, 40_000): 11, (4096, 768, 128_000): 3}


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


def show(named: dict[str, Contender], rounds: int) -> None:
    """Prints the medians of each round's ratios, after a round that warms up."""
    turns = timing.take_turns(list(named.values()), rounds + 1, on_tensorflow.wait)
    times = {name: values[1:] for name, values in zip(named, turns, strict=True)}

    def ratio(name: str, other: str) -> float:
        return statistics.median(a / b for a, b in zip(times[name], times[other], strict=True))

    print(f"{'':32}{'ms':>9}{'products':>10}{'of dense':>10}")
    for name, values in times.items():
        dense = f"dense,{name.partition(',')[2]}"
        of_dense = f"{ratio(name, dense):10.2f}" if dense in times else ""
        products = ratio(name, "one product")
        print(f"{name:32}{statistics.median(values):9.0f}{products:10.2f}{of_dense}", flush=True)


def main(_: list[str]) -> None:
    titles = {shape: "N={} H={} V={}".format(*shape) for shape in SHAPES}
    timing.check_only(titles.values())
    print(on_tensorflow.describe_machine())
    for (num_tokens, hidden_size, vocab_size), title in titles.items():
        if timing.is_selected(title):
            print(title)
            inputs = make_inputs(32, num_tokens // 32, hidden_size, vocab_size, real_share=1)
            show(contenders(inputs), timing.scaled(SHAPES[num_tokens, hidden_size, vocab_size]))


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
