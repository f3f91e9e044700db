"""Time and memory with soft targets, against dense logits: `python benchmarks/soft_targets.py`.

No batch has padding, and each step gives the gradients of the states, the table and the bias.
"""

import functools
from collections.abc import Callable, Iterator

import tensorflow as tf
from absl import app, flags

import sampled_seq_loss as seq
import step
from measuring import on_tensorflow, peak_memory, timing
from measuring.on_tensorflow import Comparison
from measuring.timing import Contender
from workloads import traced
from workloads.inputs import LossInputs, make_inputs

MEMORY = flags.DEFINE_bool("memory", True, "Also measure the peak of memory, in new processes.")

NUM_TOKENS, HIDDEN_SIZE, VOCAB_SIZE, NUM_SAMPLED, NUM_ACCUMULATED = 2048, 512, 50_000, 2048, 4
_ENTROPY_BONUS = 0.01

Loss = Callable[[LossInputs, seq.Teacher], tf.Tensor]


def _logits(hidden: tf.Tensor, table: tf.Variable, bias: tf.Variable) -> tf.Tensor:
    flat = tf.reshape(hidden, [-1, table.shape[1]])
    return tf.nn.bias_add(tf.matmul(flat, table, transpose_b=True), bias)


def dense_statistics(inputs: LossInputs, _: seq.Teacher) -> tf.Tensor:
    log_probs = tf.nn.log_softmax(_logits(inputs.hidden, inputs.table, inputs.bias))
    labels = tf.reshape(inputs.labels, [-1])
    own = tf.gather_nd(log_probs, tf.stack([tf.range(tf.size(labels, tf.int64)), labels], 1))
    entropy = -tf.reduce_sum(tf.exp(log_probs) * log_probs, 1)
    return -tf.reduce_mean(own + _ENTROPY_BONUS * entropy)


def statistics(inputs: LossInputs, _: seq.Teacher) -> tf.Tensor:
    found = seq.token_statistics(inputs.labels, inputs.hidden, inputs.table, inputs.bias)
    return -tf.reduce_mean(found.log_probs + _ENTROPY_BONUS * found.entropy)


def dense_distillation(inputs: LossInputs, teacher: seq.Teacher) -> tf.Tensor:
    """With TensorFlow's fused op, whose result has the gradient ready."""
    logits = _logits(teacher.hidden, teacher.embeddings, teacher.bias)
    log_probs = tf.stop_gradient(tf.nn.log_softmax(logits))
    target, own = tf.exp(log_probs), _logits(inputs.hidden, inputs.table, inputs.bias)
    cross_entropy = tf.nn.softmax_cross_entropy_with_logits(target, own)
    return tf.reduce_mean(cross_entropy + tf.reduce_sum(target * log_probs, 1))


def distillation(
    inputs: LossInputs, teacher: seq.Teacher, num_sampled: int | None = None
) -> tf.Tensor:
    arguments = inputs.hidden, inputs.table, inputs.bias
    return seq.distillation_loss(teacher, *arguments, num_sampled=num_sampled)


# Each of ours, and its baseline.
PAIRS: dict[str, tuple[Loss, Loss]] = {
    "log-probabilities and entropy": (statistics, dense_statistics),
    "exact distillation": (distillation, dense_distillation),
    "sampled distillation": (
        functools.partial(distillation, num_sampled=NUM_SAMPLED),
        dense_distillation,
    ),
}


def make_step(
    loss: Loss, num_tokens: int = NUM_TOKENS, width: int = HIDDEN_SIZE, size: int = VOCAB_SIZE
) -> Contender:
    inputs = make_inputs(32, num_tokens // 32, width, size, real_share=1)
    # In variables, so that TensorFlow cannot fold the teacher's logits into a constant.
    arrays = (tf.roll(x, 1, 0) for x in (inputs.hidden, inputs.table, inputs.bias))
    teacher = seq.Teacher(*(tf.Variable(x, trainable=False) for x in arrays))
    return traced.forward_and_backward(inputs, lambda x: loss(x, teacher))


def accumulated_update(size: int, width: int = HIDDEN_SIZE) -> Contender:
    """Four batches with 1,024 log-uniform samples each, and the update."""
    optimizer = functools.partial(
        seq.RowAdam, sparse_only=[".*"], gradient_accumulation_steps=NUM_ACCUMULATED
    )
    inputs = make_inputs(32, NUM_TOKENS // 32, width, size, real_share=1)
    one = step.make_step(inputs, step.Setup(optimizer=optimizer))
    return lambda: [one() for _ in range(NUM_ACCUMULATED)]


def comparisons() -> Iterator[Comparison]:
    for title, pair in PAIRS.items():
        yield f"{title} / dense", 3, functools.partial(lambda x: [*map(make_step, x)], pair)
    sizes = 10 * VOCAB_SIZE, VOCAB_SIZE
    yield "four accumulated batches, ten times V", 20, lambda: [*map(accumulated_update, sizes)]


def show_memory() -> None:
    print("MiB beyond the inputs and the gradients: dense, ours, and ours with twice the tokens")
    measure = functools.cache(_beyond_gradients)
    for title, (ours, dense) in PAIRS.items():
        if timing.is_selected(title):
            found = measure(dense, NUM_TOKENS), *(measure(ours, x * NUM_TOKENS) for x in (1, 2))
            print(f"{title:48}" + "".join(f"{x:8,.0f}" for x in found), flush=True)
    if timing.is_selected(title := "four accumulated batches, at V and ten times V"):
        builds = (functools.partial(accumulated_update, x * VOCAB_SIZE) for x in (1, 10))
        print(f"{title:56}" + "".join(f"{peak_memory.first_step_mib(x):8,.0f}" for x in builds))


def _beyond_gradients(loss: Loss, num_tokens: int) -> float:
    """A sparse gradient is not taken off."""
    rows = num_tokens + (0 if isinstance(loss, functools.partial) else VOCAB_SIZE)
    peak = peak_memory.first_step_mib(functools.partial(make_step, loss, num_tokens))
    return peak - rows * HIDDEN_SIZE * tf.float32.size / 2**20


def main(_: list[str]) -> None:
    print(f"{on_tensorflow.describe_machine()}; N={NUM_TOKENS}, H={HIDDEN_SIZE}, V={VOCAB_SIZE}")
    on_tensorflow.report(comparisons())
    if MEMORY.value:
        show_memory()


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
