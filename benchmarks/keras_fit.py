"""Times a step through `fit` against one in a custom loop: `python benchmarks/keras_fit.py`."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf
from absl import app, flags

import sampled_seq_loss
from measuring import on_tensorflow, timing
from workloads.inputs import LossInputs, make_inputs
from workloads.losses import NUM_SAMPLED, SAMPLER

TURNS = flags.DEFINE_integer("turns", 200, "Timed steps of each side.", lower_bound=1)

OPTIMIZERS = {
    "RowAdam": sampled_seq_loss.RowAdam,
    "SGD": keras.optimizers.SGD,
    "Adam": keras.optimizers.Adam,
}


def make_model(inputs: LossInputs) -> sampled_seq_loss.SequenceModel:
    """A body that does nothing, so that it hides none of the cost of `fit`."""
    vocab_size, hidden_size = inputs.table.shape
    body = keras.Sequential([keras.Input([None, hidden_size]), keras.layers.Identity()])
    head = sampled_seq_loss.SampledSoftmax(vocab_size, NUM_SAMPLED, sampler=SAMPLER, seed=0)
    model = sampled_seq_loss.SequenceModel(body, head)
    head.embeddings.assign(inputs.table)
    return model


def fit(
    inputs: LossInputs, optimizer: str, steps: int, after_step: Callable[[], None]
) -> keras.Variable:
    """Trains with one call of `fit`, and returns the table."""
    model = make_model(inputs)
    metrics = [sampled_seq_loss.Perplexity()]
    model.compile(OPTIMIZERS[optimizer](), metrics=metrics, jit_compile=False)
    batch = inputs.hidden, inputs.labels, inputs.weights

    class AfterStep(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
            after_step()

    batches = tf.data.Dataset.from_tensors(batch).repeat(steps)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[AfterStep()])
    return model.head.embeddings


def custom_step(inputs: LossInputs, optimizer: str) -> Callable[[], keras.Variable]:
    """The same step with the bare function: no layer, no dataset and no logs. Returns the table."""
    variables = [keras.Variable(x.numpy()) for x in (inputs.table, inputs.bias)]
    update = OPTIMIZERS[optimizer]()
    update.build(variables)

    @tf.function
    def step(labels: tf.Tensor, hidden: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = sampled_seq_loss.sampled_softmax_loss(
                labels,
                hidden,
                variables[0],
                variables[1],
                num_sampled=NUM_SAMPLED,
                sampler=SAMPLER,
                weights=weights,
                seed=tf.stack([0, tf.cast(update.iterations, tf.int32)]),
            )
        update.apply(tape.gradient(loss, variables), variables)
        return loss

    def run() -> keras.Variable:
        float(step(inputs.labels, inputs.hidden, inputs.weights))  # Waits for a GPU too.
        return variables[0]

    return run


def compare(inputs: LossInputs, optimizer: str) -> timing.Medians:
    through_fit = functools.partial(fit, inputs, optimizer)
    rounds = timing.scaled(TURNS.value)
    return timing.compare_loop(through_fit, custom_step(inputs, optimizer), rounds)


def main(_: list[str]) -> None:
    timing.check_only(OPTIMIZERS)
    inputs = make_inputs()
    print(f"{on_tensorflow.describe_machine()}; Keras {keras.__version__}")
    print("A step through fit / in a custom loop; medians.")
    for optimizer in filter(timing.is_selected, OPTIMIZERS):
        timing.show(optimizer, compare(inputs, optimizer))


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
