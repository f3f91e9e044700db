"""A GRU that predicts the next word or item: its data, its training, and what it generates."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import sampled_seq_loss as seq
from common import checkpoints, options, text, training
from common.batches import Example, Ids
from common.program import InputError
from common.text import Words
from common.vocabulary import PAD, UNKNOWN, Vocabulary

WINDOW = flags.DEFINE_integer("window", 64, "Longer lines are cut into pieces.", 1, 4096)

Lines = list[Words]


def read_splits(read: Callable[[str], Lines], make_up: Callable[[], Lines]) -> list[Lines]:
    """The training and the validation lines. Without --train, `make_up` gives them."""
    if options.VALID.value:
        if not options.TRAIN.value:
            raise InputError("--valid needs --train.")
        return [read(options.TRAIN.value), read(options.VALID.value)]
    lines = read(options.TRAIN.value) if options.TRAIN.value else make_up()
    held_out = text.held_out(len(lines))
    return [[x for i, x in enumerate(lines) if i not in held_out], [lines[i] for i in held_out]]


def windows(lines: Lines, vocabulary: Vocabulary) -> list[Example]:
    """They overlap by one id, so that every token is a label exactly once."""
    size, rows = WINDOW.value, map(vocabulary.encode, lines)
    return [(ids[i : i + size + 1],) for ids in rows for i in range(0, len(ids) - 1, size)]


def encode(splits: list[Lines], vocabulary: Vocabulary) -> list[list[Example]]:
    train, valid = (windows(lines, vocabulary) for lines in splits)
    options.describe(len(train), sum(len(ids) - 1 for (ids,) in train), valid, len(vocabulary))
    return [train, valid]


def make_model(vocab_size: int, examples: Sequence[Example], loss: str) -> seq.SequenceModel:
    """One GRU layer, with the output table tied to the input embedding."""
    keras.utils.set_random_seed(options.SEED.value)
    ids, width = keras.Input([None], dtype="int32"), options.HIDDEN_SIZE.value
    short_rows = keras.initializers.RandomNormal(stddev=0.5 * width**-0.5)
    embed = keras.layers.Embedding(vocab_size, width, short_rows)
    # Padding comes last, so it reaches no real step and needs no mask.
    states = keras.layers.GRU(width, return_sequences=True)(embed(ids) * width**0.5)
    hidden = keras.layers.LayerNormalization()(keras.layers.Dense(width)(states))

    size, sampler = options.sampling(loss, vocab_size)
    head = seq.SampledSoftmax(vocab_size, size, sampler=sampler, tie_to=embed, ignore_class=PAD)
    model = seq.SequenceModel(keras.Model(ids, hidden), head)
    head.adapt(np.concatenate([row[1:] for (row,) in examples]))
    model.compile(
        options.OPTIMIZERS[options.OPTIMIZER.value](options.LEARNING_RATE.value, clipnorm=1.0),
        metrics=[seq.Perplexity(ignore_class=UNKNOWN)],
        steps_per_execution=training.STEPS_PER_EXECUTION,
        jit_compile=False,  # XLA would compile each shape of batch.
    )
    return model


def train(program: str, splits: list[Lines], vocabulary: Vocabulary) -> seq.SequenceModel:
    checkpoint, parts = options.checkpoint_of(program), encode(splits, vocabulary)
    model = make_model(len(vocabulary), parts[0], options.LOSS.value)
    settings = {"--window": WINDOW.value, "training text": checkpoints.digest(parts[0])}
    settings["vocabulary"] = [vocabulary.words]
    callback, valid, last = options.resume(model, parts, checkpoint, settings)
    for batches in callback.until(last):
        model.fit(batches, validation_data=valid, callbacks=[callback], shuffle=False, verbose=0)
    return model


def generate(model: seq.SequenceModel, prompts: Ids, **rules: Any) -> Ids:
    """The `[B, T]` ids that follow `[B, P]` prompts. `rules` are arguments of `decode`."""
    *_, recur, project, normalize = model.body.layers

    def step(ids: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        state, _ = recur.cell(model.head.tie_to(ids) * recur.units**0.5, [state])
        return normalize(project(state[:, None])), state

    *earlier, last = tf.unstack(prompts, axis=1)
    state = tf.zeros([len(last), recur.units])
    for ids in earlier:
        _, state = step(ids, state)
    return model.head.decode(step, last, state, **rules).ids.numpy()
