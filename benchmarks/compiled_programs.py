"""The XLA programs that `gpu.py` times, on TensorFlow or exported. They hold no variables."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import sampled_seq_loss
from gpu_cases import Case


def with_gradients(loss: Callable[..., tf.Tensor], *sources: tf.Tensor) -> list[tf.Tensor]:
    """The loss and its gradients; of a sparse one, the values and then the rows."""
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = loss(*sources)
    results = [value]
    for gradient in tape.gradient(value, sources):
        sparse = isinstance(gradient, tf.IndexedSlices)
        results += [gradient.values, gradient.indices] if sparse else [gradient]
    return results


def sampled(
    labels: Any, weights: Any, hidden: Any, table: Any, bias: Any, seed: Any, *, num_sampled: int
) -> list[tf.Tensor]:
    """Its results end with the draw, so that they can be checked."""
    draw: list[tf.Tensor] = []

    def sampler(request: sampled_seq_loss.SampleRequest) -> Any:
        draw.extend(sampled_seq_loss.LogUniformSampler()(request))
        return draw

    def loss(*sources: tf.Tensor) -> tf.Tensor:
        return sampled_seq_loss.sampled_softmax_loss(
            labels, *sources, num_sampled=num_sampled, weights=weights, seed=seed, sampler=sampler
        )

    return with_gradients(loss, hidden, table, bias) + draw


def exact(labels: Any, weights: Any, hidden: Any, table: Any, bias: Any) -> list[tf.Tensor]:
    def loss(*sources: tf.Tensor) -> tf.Tensor:
        return sampled_seq_loss.full_softmax_loss(labels, *sources, weights=weights)

    return with_gradients(loss, hidden, table, bias)


def dense(labels: Any, weights: Any, hidden: Any, table: Any, bias: Any) -> list[tf.Tensor]:
    def loss(hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        logits = tf.cast(tf.einsum("bth,vh->btv", hidden, table) + bias, tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return tf.reduce_sum(losses * weights) / tf.reduce_sum(weights)

    return with_gradients(loss, hidden, table, bias)


def matmuls(hidden: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    """The products that any sampled loss must compute: the logits and two gradients."""
    logits = tf.matmul(hidden, rows, transpose_b=True)
    return [tf.matmul(logits, rows), tf.matmul(logits, hidden, transpose_a=True)]


def compiled(case: Case) -> Any:
    programs: dict[str, Any] = {
        "sampled": functools.partial(sampled, num_sampled=case.shape.num_sampled),
        "exact": exact,
        "dense": dense,
        "matmuls": matmuls,
    }
    program = programs[case.program]
    return tf.function(lambda *inputs: program(*inputs), autograph=False, jit_compile=True)


def export(cases: Sequence[Case], directory: pathlib.Path) -> None:
    """Writes each program as StableHLO text."""
    directory.mkdir(parents=True, exist_ok=True)
    for case in cases:
        specs = [tf.TensorSpec(*layout) for layout in case.layouts]
        text = compiled(case).experimental_get_compiler_ir(*specs)(stage="stablehlo")
        (directory / case.file_name).write_text(text, "utf-8")


class TensorFlowRuntime:
    """Runs the programs as `tf.function`s."""

    def __init__(self) -> None:
        self._gpus = tf.config.list_physical_devices("GPU")
        for gpu in self._gpus:
            tf.config.experimental.set_memory_growth(gpu, True)  # PyTorch needs room too.
        self.on_gpu = bool(self._gpus)
        details = tf.config.experimental.get_device_details(self._gpus[0]) if self.on_gpu else {}
        self.label = f"TensorFlow {tf.__version__} on {details.get('device_name', 'the CPU')}"

    def put(self, array: Any) -> tf.Tensor:
        return tf.identity(array)

    def load(self, case: Case) -> Callable[..., list[Any]]:
        return compiled(case)

    def wait(self, results: list[Any]) -> None:
        tf.test.experimental.sync_devices()

    def memory(self, case: Case, call: Callable[[], Any]) -> int | None:
        if not self.on_gpu:
            return None
        tf.config.experimental.reset_memory_stats("GPU:0")
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        self.wait(call())
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] - before
