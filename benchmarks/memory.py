"""Measures the losses' peak memory on Linux: `python benchmarks/memory.py`.

The figure is the growth of the process's resident memory during a step, so it includes the
gradients and whatever the allocator wastes. Each case runs in a new process.
"""

import concurrent.futures
import multiprocessing
import pathlib
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from absl import app

import around
import harness
import sampled_seq_loss

CASES: dict[str, dict[str, Any]] = {
    "sampled": {"num_sampled": 1024},
    "per sequence": {"num_sampled": 128, "negatives": "sequence"},
    "exact": {"num_sampled": 1, "training": False},
}


def resident_mib(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024


def extra_mib(case: str, shape: dict[str, Any]) -> float:
    def loss(labels: Any, hidden: Any, weights: Any, table: Any, bias: Any) -> tf.Tensor:
        return sampled_seq_loss.sampled_softmax_loss(
            labels, hidden, table, bias, weights=weights, **CASES[case]
        )

    return peak_mib(harness.make_problem(**shape).step(loss))


def top_k_mib() -> float:
    return peak_mib(around.top_k_pair(100)[0])


def peak_mib(step: Callable[[], Any]) -> float:
    """The peak resident memory of the first step, over that just before it."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the recorded peak.
    before = resident_mib("VmRSS")
    step()
    return resident_mib("VmHWM") - before


def in_new_process(function: Callable[..., float], *arguments: Any) -> float:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(case: str, **shape: Any) -> float:
    return in_new_process(extra_mib, case, shape)


def main(_: list[str]) -> None:
    print(f"{harness.describe_machine()}; forward and backward")
    print(f"top_k, 1,024 queries, V=1,000,000, k=100: {in_new_process(top_k_mib):.0f} MiB")
    tokens, vocab_size = 4096, 250_000
    extra = measure(
        "exact", num_steps=tokens // 64, hidden_size=16, vocab_size=vocab_size, real_share=1
    )
    logits = tokens * vocab_size * 4 / 2**20
    print(f"exact, {tokens} tokens, H=16, V={vocab_size}: {extra:.0f} MiB; logits {logits:.0f} MiB")
    for case in CASES:
        large, small = measure(case, batch_size=640), measure(case, batch_size=64)
        print(f"ten times the tokens, {case}: {large:.0f} / {small:.0f} MiB, {large / small:.1f}x")


if __name__ == "__main__":
    app.run(main)
