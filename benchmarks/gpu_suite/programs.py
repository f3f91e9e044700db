"""The XLA programs that `gpu.py` times, on TensorFlow or exported. They hold no variables."""

import functools
import pathlib
from collections.abc import Callable, Sequence

import tensorflow as tf

import sampled_seq_loss
from gpu_suite.cases import Case
from workloads.losses import matmuls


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
    labels: tf.Tensor,
    weights: tf.Tensor,
    hidden: tf.Tensor,
    table: tf.Tensor,
    bias: tf.Tensor,
    seed: tf.Tensor,
    *,
    num_sampled: int,
) -> list[tf.Tensor]:
    """Its results end with the draw, so that they can be checked."""
    draw: list[tf.Tensor] = []

    def sampler(request: sampled_seq_loss.SampleRequest) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        ids, label_counts, counts = sampled_seq_loss.LogUniformSampler()(request)
        draw.extend([ids, label_counts, counts])
        return ids, label_counts, counts

    def loss(hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return sampled_seq_loss.sampled_softmax_loss(
            labels,
            hidden,
            table,
            bias,
            num_sampled=num_sampled,
            weights=weights,
            seed=seed,
            sampler=sampler,
        )

    return with_gradients(loss, hidden, table, bias) + draw


def guided(
    labels: tf.Tensor,
    weights: tf.Tensor,
    hidden: tf.Tensor,
    table: tf.Tensor,
    bias: tf.Tensor,
    seed: tf.Tensor,
    *,
    num_sampled: int,
) -> list[tf.Tensor]:
    loss = functools.partial(
        sampled_seq_loss.sampled_softmax_loss,
        labels,
        num_sampled=num_sampled,
        weights=weights,
        seed=seed,
        sampler=sampled_seq_loss.GuidedSampler(),
    )
    return with_gradients(loss, hidden, table, bias)


def exact(
    labels: tf.Tensor, weights: tf.Tensor, hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor
) -> list[tf.Tensor]:
    def loss(hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return sampled_seq_loss.full_softmax_loss(labels, hidden, table, bias, weights=weights)

    return with_gradients(loss, hidden, table, bias)


def dense(
    labels: tf.Tensor, weights: tf.Tensor, hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor
) -> list[tf.Tensor]:
    def loss(hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        logits = tf.cast(tf.einsum("bth,vh->btv", hidden, table) + bias, tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return tf.reduce_sum(losses * weights) / tf.reduce_sum(weights)

    return with_gradients(loss, hidden, table, bias)


def compiled(case: Case) -> tf.types.experimental.PolymorphicFunction:
    programs: dict[str, Callable[..., list[tf.Tensor]]] = {
        "sampled": functools.partial(sampled, num_sampled=case.shape.num_sampled),
        "guided": functools.partial(guided, num_sampled=case.shape.num_sampled),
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
