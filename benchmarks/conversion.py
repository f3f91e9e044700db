"""A step through `from_model`, over one of a `SequenceModel`: `python benchmarks/conversion.py`."""

import keras
import tensorflow as tf
from absl import app, flags

import sampled_seq_loss
from measuring import on_tensorflow, timing
from measuring.timing import Contender
from workloads.inputs import LossInputs, make_inputs
from workloads.losses import NUM_SAMPLED, SAMPLER

SAMPLERS: dict[str, tuple[sampled_seq_loss.Sampler, int]] = {  # With the rounds of each.
    "static": (SAMPLER, 200),
    "guided": (sampled_seq_loss.GuidedSampler(), 30),
}


def make_step(inputs: LossInputs, sampler: sampled_seq_loss.Sampler, converts: bool) -> Contender:
    """The body does nothing, so that it hides no cost. Each step returns the table."""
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
    model.make_train_function()
    batch = inputs.hidden, inputs.labels, inputs.weights
    batches = iter(tf.data.Dataset.from_tensors(batch).repeat())

    def step() -> keras.Variable:
        float(model.train_function(batches)["loss"])  # What `fit` calls for each batch.
        return model.head.embeddings

    return step


def main(_: list[str]) -> None:
    timing.check_only(SAMPLERS)
    inputs = make_inputs()
    print(f"{on_tensorflow.describe_machine()}; Keras {keras.__version__}")
    print("A step through from_model / of a SequenceModel made by hand; medians.")
    for name in filter(timing.is_selected, SAMPLERS):
        sampler, rounds = SAMPLERS[name]
        pair = [make_step(inputs, sampler, converts) for converts in (True, False)]
        timing.show(name, timing.compare(pair, timing.scaled(rounds)))


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
