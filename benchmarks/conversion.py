"""Training through `from_model`, over a `SequenceModel`: `python benchmarks/conversion.py`."""

import functools
import pathlib
import tempfile
from collections.abc import Callable

import keras
import tensorflow as tf
from absl import app, flags

import sampled_seq_loss
from measuring import on_tensorflow, timing
from measuring.timing import Contender
from workloads.inputs import LossInputs, make_inputs
from workloads.losses import NUM_SAMPLED, SAMPLER

Callbacks = Callable[[pathlib.Path], list[keras.callbacks.Callback]]


def of_keras(folder: pathlib.Path) -> list[keras.callbacks.Callback]:
    checkpoint = keras.callbacks.ModelCheckpoint(folder / "model.keras")
    return [checkpoint, keras.callbacks.TensorBoard(str(folder), update_freq=1, write_graph=False)]


def of_the_user(_: pathlib.Path) -> list[keras.callbacks.Callback]:
    return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]


# The sampler, the steps of a turn, and the callbacks of `fit`, or None for `train_on_batch`.
CASES: dict[str, tuple[sampled_seq_loss.Sampler, int, Callbacks | None]] = {
    "plain fit": (SAMPLER, 200, lambda _: []),
    "fit, guided": (sampled_seq_loss.GuidedSampler(), 15, lambda _: []),
    "fit with ModelCheckpoint and TensorBoard": (SAMPLER, 200, of_keras),
    "fit with a user's batch callback": (SAMPLER, 30, of_the_user),
    "train_on_batch": (SAMPLER, 30, None),
}


def make_model(
    inputs: LossInputs, sampler: sampled_seq_loss.Sampler, converts: bool
) -> sampled_seq_loss.SequenceModel:
    """The body does nothing, so that it hides no cost."""
    vocab_size, hidden_size = inputs.table.shape
    body = [keras.Input([None, hidden_size]), keras.layers.Identity()]
    if converts:
        plain = keras.Sequential([*body, keras.layers.Dense(vocab_size)])
        plain.layers[-1].kernel.assign(tf.transpose(inputs.table))
        model = sampled_seq_loss.from_model(plain, NUM_SAMPLED, sampler, seed=0)
    else:
        head = sampled_seq_loss.SampledSoftmax(vocab_size, NUM_SAMPLED, sampler=sampler, seed=0)
        model = sampled_seq_loss.SequenceModel(keras.Sequential(body), head)
        head.embeddings.assign(inputs.table)
    model.compile(sampled_seq_loss.RowAdam(), jit_compile=False)
    return model


def make_turn(
    model: keras.Model,
    inputs: LossInputs,
    steps: int,
    callbacks: Callbacks | None,
    folder: pathlib.Path,
) -> Contender:
    """A whole `fit` of one epoch, so that filling the cache and writing it back count too."""
    batch = inputs.hidden, inputs.labels, inputs.weights
    if callbacks is None:
        return lambda: [model.train_on_batch(*batch) for _ in range(steps)]
    options = tf.data.Options()
    options.autotune.enabled = False  # Or `fit` ends by waiting, for seconds, until that wakes up.
    batches = tf.data.Dataset.from_tensors(batch).repeat(steps).with_options(options)
    return functools.partial(
        model.fit, batches, shuffle=False, verbose=0, callbacks=callbacks(folder)
    )


def main(_: list[str]) -> None:
    timing.check_only(CASES)
    inputs = make_inputs()
    print(f"{on_tensorflow.describe_machine()}; Keras {keras.__version__}")
    print("A step through from_model / of a SequenceModel made by hand; medians.")
    for name in filter(timing.is_selected, CASES):
        sampler, steps, callbacks = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            models = [make_model(inputs, sampler, converts) for converts in (True, False)]
            pair = [make_turn(x, inputs, steps, callbacks, pathlib.Path(folder)) for x in models]
            first, second, ratio = timing.compare(pair, timing.scaled(5))
        timing.show(name, timing.Medians(first / steps, second / steps, ratio))


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
