"""Times `top_k`, `ctc_loss` and the checks of a step: `python benchmarks/around.py`."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import sampled_seq_loss
from measuring import on_tensorflow, timing
from measuring.timing import Contender
from workloads.inputs import HIDDEN_SIZE, VOCAB_SIZE, make_inputs
from workloads.losses import NUM_SAMPLED, SAMPLER
from workloads.traced import top_k_pair


def ctc_pair() -> list[Contender]:
    """Forward and backward. TensorFlow's gets sparse labels and the blank last, for speed."""
    rng = np.random.default_rng(0)
    logits = tf.constant(rng.standard_normal([32, 3598, 64], np.float32))
    labels, frames = rng.integers(63, size=[32, 600], dtype=np.int32), tf.fill([32], 3598)
    sparse = tf.RaggedTensor.from_tensor(labels).to_sparse()

    def step(loss: Callable[[tf.Tensor], tf.Tensor]) -> Contender:
        @tf.function
        def run(logits: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(logits)
                value = loss(logits)
            return tape.gradient(value, logits)

        return lambda: run(logits)

    return [
        step(lambda x: sampled_seq_loss.ctc_loss(labels, x, blank=-1)),
        step(lambda x: tf.nn.ctc_loss(sparse, x, None, frames, False, blank_index=-1)),
    ]


def make_head() -> sampled_seq_loss.SampledSoftmax:
    return sampled_seq_loss.SampledSoftmax(VOCAB_SIZE, NUM_SAMPLED, sampler=SAMPLER, ignore_class=0)


def fit_pair() -> list[Contender]:
    """A body of an embedding and one `Dense` layer, which hides little of the check."""
    inputs = make_inputs()

    def step(check_finite: bool) -> Contender:
        embed = keras.layers.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        body = keras.Sequential([embed, keras.layers.Dense(HIDDEN_SIZE)])
        model = sampled_seq_loss.SequenceModel(body, make_head(), check_finite=check_finite)
        model.compile(sampled_seq_loss.RowAdam())
        return lambda: model.train_on_batch(inputs.labels, inputs.labels)

    return [step(True), step(False)]


class Unguarded(sampled_seq_loss.SequenceModel):
    """A step that updates the weights whatever its input is."""

    def train_step(self, data: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs, labels, _ = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = self.head.loss(labels, self(inputs, training=True, logits=False))
        variables = self.trainable_weights
        # Keras's own method, since that of `RowAdam` looks at the gradients first.
        keras.optimizers.Optimizer.apply(self.optimizer, tape.gradient(loss, variables), variables)
        return {"loss": loss}


def guarded_pair(jit_compile: bool) -> list[Contender]:
    """The body of `fit_pair`, with the check that every step has and without it."""
    labels = make_inputs().labels

    def step(kind: type[sampled_seq_loss.SequenceModel]) -> Contender:
        embed = keras.layers.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        body = keras.Sequential([embed, keras.layers.Dense(HIDDEN_SIZE)])
        model = kind(body, make_head())
        model.compile(sampled_seq_loss.RowAdam(), jit_compile=jit_compile)
        model(labels[:1])
        return lambda: model.train_on_batch(labels, labels)

    return [step(sampled_seq_loss.SequenceModel), step(Unguarded)]


def loop_pair() -> list[Contender]:
    """No model at all: the states, the loss and the gradients are checked."""
    inputs, optimizer = make_inputs(), sampled_seq_loss.RowAdam()
    table, bias = variables = [inputs.table, inputs.bias]

    def step(check: Callable[..., tf.Tensor | list[tf.Tensor]]) -> Contender:
        @tf.function
        def run(hidden: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(hidden)
                states = check(hidden, "hidden", mask=inputs.weights)
                loss = sampled_seq_loss.sampled_softmax_loss(
                    inputs.labels,
                    states,
                    table,
                    bias,
                    num_sampled=NUM_SAMPLED,
                    sampler=SAMPLER,
                    weights=inputs.weights,
                )
                loss = check(loss, "loss")
            d_hidden, *gradients = tape.gradient(loss, [hidden, *variables])
            optimizer.apply(check(gradients, gradients_of=variables), variables)
            return d_hidden

        return lambda: run(inputs.hidden)

    return [step(sampled_seq_loss.check_finite), step(lambda x, *_, **__: x)]


def main(_: list[str]) -> None:
    print(on_tensorflow.describe_machine())
    on_tensorflow.report(
        [
            ("top_k, k=10 / matmul and tf.math.top_k", 3, functools.partial(top_k_pair, 10)),
            ("top_k, k=100 / matmul and tf.math.top_k", 3, functools.partial(top_k_pair, 100)),
            ("ctc_loss / tf.nn.ctc_loss", 3, ctc_pair),
            ("check_finite in SequenceModel / without", 150, fit_pair),
            ("check_finite in a custom step / without", 150, loop_pair),
            ("step that skips bad input / one that cannot", 150, lambda: guarded_pair(False)),
            ("the same step under XLA", 150, lambda: guarded_pair(True)),
        ]
    )


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
