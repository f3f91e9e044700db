"""Times the translation example's GRU model: `python benchmarks/translation.py --train=FILE`."""

import pathlib
import sys
from collections.abc import Callable, Sequence

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import sampled_seq_loss
from common import batches as batching
from common import options, program
from common.batches import Batch
from common.program import InputError
from common.vocabulary import PAD
from contest.bitext import Bitext
from measuring import on_tensorflow, timing
from measuring.timing import Contender
from translating.gru import RecurrentTranslator
from translating.pairs import Pairs
from translating.splitting import WholeWords
from workloads import losses
from workloads.inputs import LossInputs

_WARM_UP, _STEPS = 2, 40


def no_loss(inputs: LossInputs) -> tf.Tensor:
    """Costs next to nothing, and still needs the whole backward pass."""
    return tf.reduce_sum(inputs.hidden[..., 0] * inputs.weights)


def make_step(model: RecurrentTranslator, loss: losses.Loss, batches: Sequence[Batch]) -> Contender:
    """A step on the next batch: with `RowAdam` for our loss, and Keras's Adam for the others."""
    variables, remaining, ours = model.trainable_variables, iter(batches), loss is losses.sampled
    optimizer = sampled_seq_loss.RowAdam(global_clipnorm=1.0) if ours else keras.optimizers.Adam()
    optimizer.build(variables)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 2)
    def step(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor | list[tf.Tensor]:
        labels = tf.cast(target[:, 1:], tf.int64)
        weights = tf.cast(labels != PAD, tf.float32)
        with tf.GradientTape() as tape:
            hidden = model((source, target[:, :-1]))
            value = loss(
                LossInputs(labels, hidden, weights, model.embed.embeddings.value, model.bias.value)
            )
        gradients = tape.gradient(value, variables)
        if loss is no_loss:
            return gradients
        # Quicker than the `global_clipnorm` of Keras's Adam, which makes them dense.
        optimizer.apply(gradients if ours else tf.clip_by_global_norm(gradients, 1.0)[0])
        return value

    return lambda: step(*next(remaining))


def report(title: str, batches: list[Batch], make_model: Callable[[], RecurrentTranslator]) -> None:
    contenders: dict[str, losses.Loss] = {
        "ours": losses.sampled,
        "flattened tf.nn and Adam": losses.flattened,
        "dense softmax and Adam": losses.dense,
        "no loss and no update": no_loss,
    }
    steps = [make_step(make_model(), loss, batches) for loss in contenders.values()]
    milliseconds = np.array(timing.take_turns(steps, len(batches), on_tensorflow.wait))
    seconds = milliseconds[:, _WARM_UP:].sum(1) / 1000
    labels = [target[:, 1:] for _, target in batches[_WARM_UP:]]
    tokens = sum(map(np.count_nonzero, labels))
    print(f"{title}: {tokens / sum(x.size for x in labels):.0%} real tokens")
    for name, time in zip(contenders, seconds, strict=True):
        print(f"  {name:26}{tokens / time:8,.0f} tokens/s{time / seconds[0]:8.2f}x", flush=True)


def main() -> None:
    data = Bitext(Pairs(options.TRAIN.value), [], WholeWords())
    examples, source, target = data.train, data.source, data.target
    size, count = options.BATCH_SIZE.value, _WARM_UP + timing.scaled(_STEPS)
    if len(target) <= losses.NUM_SAMPLED or len(examples) < size * count:
        raise InputError(
            f"--train must have {size * count:,} pairs and over {losses.NUM_SAMPLED:,} target "
            f"words. Received: {len(examples):,} and {len(target):,}."
        )

    def make_model() -> RecurrentTranslator:
        keras.utils.set_random_seed(0)
        return RecurrentTranslator(len(source), target.counts, options.HIDDEN_SIZE.value)

    print(f"{on_tensorflow.describe_machine()}; V={len(target):,}")
    picks = np.random.default_rng(0).permutation(len(examples))[: size * count].reshape(count, -1)
    report("Random batches", [batching.pad([examples[i] for i in x]) for x in picks], make_model)
    similar = batching.by_rows(examples, size)[:count]
    report("Batches of similar lengths", similar, make_model)


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    program.run(main)
