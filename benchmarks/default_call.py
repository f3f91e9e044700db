"""What the defaults cost, and how true the logged loss is: `python benchmarks/default_call.py`."""

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import sampled_seq_loss as seq
from measuring import on_tensorflow, timing
from measuring.on_tensorflow import Comparison
from measuring.timing import Contender
from workloads import losses, traced
from workloads.inputs import REAL_SHARE, VOCAB_SIZE, make_inputs

ROWS, STEPS, WIDTH = 60, 25, 64  # 1,500 tokens.
_DEFAULT_SIZE = 4096  # At `VOCAB_SIZE`.
_LONG_EPOCH, _EARLIER_STEPS = 700, 10_000

Batch = tuple[np.ndarray, np.ndarray]


def against(baseline: losses.Loss, num_sampled: int | None, real_share: float) -> list[Contender]:
    inputs = make_inputs(real_share=real_share)
    ours = functools.partial(losses.default, num_sampled=num_sampled)
    return [traced.forward_and_backward(inputs, loss) for loss in (baseline, ours)]


def against_counts() -> list[Contender]:
    """The table is random, so the default seldom draws a label, and reads a row for each."""
    inputs = make_inputs(ROWS, STEPS, real_share=1)
    samplers = None, seq.UnigramSampler(1 / np.arange(1, VOCAB_SIZE + 1))
    return [
        traced.forward_and_backward(
            inputs, functools.partial(losses.sampled, num_sampled=2048, sampler=x)
        )
        for x in samplers
    ]


def batches(vocab_size: int) -> Iterator[Batch]:
    """Zipfian ids in no order. Half of the labels follow from their inputs."""
    rng = np.random.default_rng(0)
    ids = rng.permutation(vocab_size).astype(np.int32)
    while True:
        x, other = (vocab_size ** rng.random([2, ROWS, STEPS])).astype(np.int32) - 1
        yield ids[x], ids[np.where(rng.random(x.shape) < 0.5, x ^ 1, other) % vocab_size]


def make_model(
    vocab_size: int, num_sampled: int | None = None, sampler: seq.Sampler | None = None
) -> seq.SequenceModel:
    """Its body is a tied embedding and one layer, so it hides little of the head's cost."""
    keras.utils.set_random_seed(0)
    embed = keras.layers.Embedding(vocab_size, WIDTH)
    mix = keras.layers.Dense(WIDTH, use_bias=False)
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed, mix])
    head = seq.SampledSoftmax(vocab_size, num_sampled, sampler=sampler, tie_to=embed)
    model = seq.SequenceModel(body, head)
    model.compile(seq.RowAdam(0.01, sparse_only=["embeddings", "bias"]), jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    return model


def stepping(step: Callable[[Batch], object], vocab_size: int) -> Contender:
    source = batches(vocab_size)
    return lambda: step(next(source))


def layer_step(vocab_size: int) -> Contender:
    return stepping(tf.function(make_model(vocab_size).train_step, autograph=False), vocab_size)


def function_step(vocab_size: int) -> Contender:
    inputs = make_inputs(ROWS, STEPS, WIDTH, vocab_size, real_share=1)
    return traced.forward_and_backward(inputs, losses.default)


def comparisons() -> Iterator[Comparison]:
    flattened = functools.partial(losses.flattened, num_sampled=_DEFAULT_SIZE)
    for name, share in {"padded": REAL_SHARE, "no padding": 1.0}.items():
        yield f"dense / default, {name}", 7, functools.partial(against, losses.dense, None, share)
        yield f"tf.nn / default, {name}", 30, functools.partial(against, flattened, None, share)
    small = functools.partial(against, losses.flattened, losses.NUM_SAMPLED, REAL_SHARE)
    yield "tf.nn / default, padded, S=1,024", 100, small
    yield "default / UnigramSampler", 100, against_counts
    for name, step in {"layer": layer_step, "function": function_step}.items():
        title = f"{name}, V=10,000,000 / 100,000"
        yield title, 60, functools.partial(lambda step: [step(10**7), step(10**5)], step)


def cost_of_logging(vocab_size: int, steps: int) -> float:
    """A ratio of whole times, since a median would miss the few steps that score exactly."""
    logging, silent = make_model(vocab_size), make_model(vocab_size)
    silent._untracked.training_loss = None
    for model in (logging, silent):  # A run's first steps are scored more often.
        model.optimizer.iterations.assign(_EARLIER_STEPS)
    pair = [
        stepping(tf.function(x.train_step, autograph=False), vocab_size) for x in (logging, silent)
    ]
    first, second = (sum(times[1:]) for times in timing.take_turns(pair, steps + 1))
    return first / second


def logged_and_exact(model: seq.SequenceModel, steps: int) -> tuple[float, float]:
    """The loss that `fit` logs, and the mean of each batch's exact loss just before its step."""
    source = batches(model.head.vocab_size)
    epoch, exact = [next(source) for _ in range(steps)], []
    score = tf.function(lambda x, y: model.head.loss(y, model.body(x), training=False))

    class Score(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
            exact.append(float(score(*epoch[batch])))

    x, y = (np.concatenate(column) for column in zip(*epoch, strict=True))
    history = model.fit(x, y, ROWS, shuffle=False, verbose=0, callbacks=[Score()]).history
    return history["loss"][0], float(np.mean(exact))


def main(_: list[str]) -> None:
    timed, steps = [*comparisons()], timing.scaled(_LONG_EPOCH)
    timing.check_only([*(title for title, _, _ in timed), "logging", "logged loss"])
    print(on_tensorflow.describe_machine())
    if any(timing.is_selected(title) for title, _, _ in timed):
        on_tensorflow.report(timed)
    if timing.is_selected("logging"):
        for size in (VOCAB_SIZE, 10**6):
            print(f"logging / not, V={size:,}: {cost_of_logging(size, steps):.3f}x", flush=True)
    if timing.is_selected("logged loss"):
        poor = make_model(VOCAB_SIZE, 256, seq.UniformSampler())
        for name, model in {"default": make_model(VOCAB_SIZE), "uniform, S=256": poor}.items():
            logged, exact = logged_and_exact(model, steps)
            print(
                f"logged loss, {name}: {logged:.3f}, exact {exact:.3f}, {logged / exact - 1:+.2%}"
            )


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
