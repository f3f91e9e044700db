"""Measures the losses' peak memory on Linux: `python benchmarks/memory.py`.

The figure is the growth of the process's resident memory during a step, so it includes the
gradients and whatever the allocator wastes. Each case runs in a new process.
"""

import functools
from collections.abc import Callable

from absl import app

from measuring import on_tensorflow
from measuring.peak_memory import first_step_mib
from measuring.timing import Contender
from workloads import losses, traced
from workloads.inputs import LossInputs, make_inputs
from workloads.losses import Loss

CASES: dict[str, Loss] = {
    "sampled": losses.sampled,
    "per sequence": losses.per_sequence,
    "exact": losses.exact,
    "guided": losses.guided,
}


def large_inputs(frozen: bool) -> LossInputs:
    """1,024 tokens, and a table of 375 MiB."""
    inputs = make_inputs(32, 32, 768, 128_000, real_share=1)
    return inputs.frozen() if frozen else inputs


def top_k_step() -> Contender:
    return traced.top_k_pair(100)[0]


def loss_step(loss: Loss, make: Callable[[], LossInputs]) -> Contender:
    return traced.forward_and_backward(make(), loss)


def loss_mib(loss: Loss, make: Callable[[], LossInputs]) -> float:
    """`make` runs in the new process, so that no table is sent there."""
    return first_step_mib(functools.partial(loss_step, loss, make))


def show_exact_beside_logits(tokens: int, vocab_size: int) -> None:
    """With narrow states, the gradients hide little of what the logits take."""
    make = functools.partial(
        make_inputs, num_steps=tokens // 64, hidden_size=16, vocab_size=vocab_size, real_share=1
    )
    extra, logits = loss_mib(losses.exact, make), tokens * vocab_size * 4 / 2**20
    print(f"exact, {tokens} tokens, H=16, V={vocab_size}: {extra:.0f} MiB; logits {logits:.0f} MiB")


def main(_: list[str]) -> None:
    print(f"{on_tensorflow.describe_machine()}; forward and backward")
    print(f"top_k, 1,024 queries, V=1,000,000, k=100: {first_step_mib(top_k_step):.0f} MiB")
    show_exact_beside_logits(tokens=4096, vocab_size=250_000)
    for frozen in (False, True):
        extra = loss_mib(losses.exact, functools.partial(large_inputs, frozen))
        print(f"exact, 1,024 tokens, H=768, V=128,000{', frozen' * frozen}: {extra:.0f} MiB")
    for case, loss in CASES.items():
        large, small = (loss_mib(loss, functools.partial(make_inputs, size)) for size in (640, 64))
        print(f"ten times the tokens, {case}: {large:.0f} / {small:.0f} MiB, {large / small:.1f}x")


if __name__ == "__main__":
    app.run(main)
