"""Fine-tunes a pretrained KerasHub language model on a text file, with each of four losses.

    python examples/fine_tune.py --train=text.txt
    python examples/fine_tune.py --train=text.txt --model=my_folder --losses=guided --save=tuned

Each loss starts from the same weights, and takes the same steps. `make_trainer` shows `from_model`.
"""

import concurrent.futures
import itertools
import math
import multiprocessing
import os
import pathlib
import re
import resource
import sys
import time

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from absl import flags

import sampled_seq_loss as seq
from common import folders, program, text
from common.batches import Ids
from common.program import InputError

_LOSSES = ["dense", "exact", "guided", "static"]

TRAIN = flags.DEFINE_string("train", None, "The training file: UTF-8, gzipped if it ends in .gz.")
VALID = flags.DEFINE_string("valid", None, "The validation file. By default, --train's last 2%.")
MODEL = flags.DEFINE_string("model", "hf://distilbert/distilgpt2", "A folder, or a preset.")
LOSSES = flags.DEFINE_list("losses", _LOSSES, "dense is the model's own; static draws by counts.")
STEPS = flags.DEFINE_integer("steps", 100, "Steps with each loss.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 8, "Windows in a step.", 1, 4096)
WINDOW = flags.DEFINE_integer("window", 128, "Tokens in a window.", 1, 131_072)
VALID_TOKENS = flags.DEFINE_integer("valid_tokens", 16_384, "The most to score.", lower_bound=1)
NUM_SAMPLED = flags.DEFINE_integer("num_sampled", None, "By default the library chooses.", 1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 5e-5, "At a tenth of the steps.", 0, 1)
SEED = flags.DEFINE_integer("seed", 0, "Seeds batches, dropout and negatives.", 0, 2**31 - 1)
FREEZE_TABLE = flags.DEFINE_bool("freeze_table", False, "Leave the token embedding as it is.")
SAVE = flags.DEFINE_string("save", None, "A new or empty folder for the last loss's model.")


def load(kind: type[keras.Layer] = keras_hub.models.CausalLM) -> keras.Layer:
    keras.utils.set_random_seed(SEED.value)
    try:
        return kind.from_preset(os.path.expanduser(MODEL.value))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load --model={MODEL.value}: {error}") from None


def read_windows(path: str) -> Ids:
    """Rows of one id more than `--window`. They overlap by one, and have no padding."""
    tokenize, size = load(keras_hub.tokenizers.Tokenizer), WINDOW.value
    lines, parts = (f"{line}\n" for _, line in text.read_lines(path)), [np.zeros(0, np.int32)]
    while some := list(itertools.islice(lines, 1000)):
        parts += [np.asarray(ids, np.int32) for ids in tokenize(some)]
    if len(ids := np.concatenate(parts)) <= size:
        raise InputError(f"{path} must have over --window={size} tokens, but has {len(ids)}.")
    return np.lib.stride_tricks.sliding_window_view(ids, size + 1)[::size].copy()


def as_dataset(windows: Ids) -> tf.data.Dataset:
    inputs = {"token_ids": windows[:, :-1], "padding_mask": np.ones_like(windows[:, 1:])}
    return tf.data.Dataset.from_tensor_slices((inputs, windows[:, 1:])).batch(BATCH_SIZE.value)


def make_trainer(model: keras.Model, loss: str, train: Ids) -> keras.Model:
    """What to call `fit` on. It shares the variables of `model`."""
    if (longest := getattr(model.backbone, "max_sequence_length", 0)) and WINDOW.value > longest:
        raise InputError(f"--window must be at most {longest}. Received: {WINDOW.value}.")
    embedding, vocab_size = model.backbone.token_embedding, model.backbone.vocabulary_size
    embedding.trainable, warm_up = not FREEZE_TABLE.value, math.ceil(STEPS.value / 10)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, max(STEPS.value - warm_up, 1), warmup_target=LEARNING_RATE.value, warmup_steps=warm_up
    )
    if loss == "dense":
        own = keras.Model(model.input, model.output)  # Its `fit` takes ids, and not text.
        own.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(True))
        return own

    size = vocab_size if loss == "exact" else NUM_SAMPLED.value  # Every class is the full softmax.
    counts = np.bincount(train[:, 1:].ravel(), minlength=vocab_size)
    trainer = seq.from_model(model, size, seq.UnigramSampler(counts) if loss == "static" else None)
    # A table that gets only sparse gradients needs no momentum, which saves a copy of it.
    is_sparse = vocab_size > (size or 16_384) and embedding.trainable
    trainer.compile(
        seq.RowAdam(rate, sparse_only=[re.escape(embedding.embeddings.path)] * is_sparse)
    )
    return trainer


def fine_tune(
    argv: list[str], number: int, train: Ids, valid: Ids, save: pathlib.Path | None
) -> None:
    """Prints a row for one loss. It runs in its own process, so the peak of memory is its own."""
    flags.FLAGS(argv)
    loss, model = LOSSES.value[number], load()
    trainer, rng = make_trainer(model, loss, train), np.random.default_rng(SEED.value)
    if number == 0:
        print(f"{'untrained':10}{np.exp(trainer.evaluate(as_dataset(valid), verbose=0)):12.2f}")
    size, ends = STEPS.value * BATCH_SIZE.value, [time.perf_counter()]
    order = np.concatenate([rng.permutation(len(train)) for _ in range(-(-size // len(train)))])

    def after_step(_: int, logs: dict[str, float]) -> None:
        if not math.isfinite(logs["loss"]):
            raise InputError(f"The {loss} loss is {logs['loss']}. Lower --learning_rate.")
        ends.append(time.perf_counter())
        bar.update()

    with program.progress_bar(loss, STEPS.value) as bar:
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=after_step)
        trainer.fit(as_dataset(train[order[:size]]), shuffle=False, verbose=0, callbacks=[clock])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # In KiB, but on macOS in bytes.
    peak //= 2**20 if sys.platform == "darwin" else 2**10
    if save and number == len(LOSSES.value) - 1:
        with folders.publishing(save) as new:
            model.save_to_preset(str(new))
    perplexity = np.exp(trainer.evaluate(as_dataset(valid), verbose=0))
    print(f"{loss:10}{perplexity:12.2f}{np.median(np.diff(ends)):16.2f}{peak:10,}", flush=True)


def main() -> None:
    save = folders.claim(SAVE.value) if SAVE.value else None
    if save and any(save.glob("[!.]*")):
        raise InputError(f"--save must be a new or empty folder, but {save} has files in it.")
    train = read_windows(TRAIN.value)
    if VALID.value:
        valid = read_windows(VALID.value)
    elif len(train) < 2:
        raise InputError("--train has one window, too few to hold some out. Add text, or --valid.")
    else:
        train, valid = np.split(train, [-max(round(len(train) / 50), 1)])
    valid = valid[: max(VALID_TOKENS.value // WINDOW.value, 1)]
    print(f"Training: {train[:, 1:].size:,} tokens. Validation: {valid[:, 1:].size:,}.")
    print(f"\n{'loss':10}{'perplexity':>12}{'seconds a step':>16}{'peak MiB':>10}")
    for number in range(len(LOSSES.value)):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            pool.submit(fine_tune, sys.argv, number, train, valid, save).result()


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    flags.register_validator(LOSSES, lambda x: x and {*x} <= {*_LOSSES}, f"must be among {_LOSSES}")
    flags.register_validator(LEARNING_RATE, lambda x: x >= 0, "must be a number")
    program.run(main)
