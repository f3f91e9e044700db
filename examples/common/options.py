"""The flags of the programs that train on text or playlists, and what they choose."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf
from absl import flags

import sampled_seq_loss as seq
from common import batches, checkpoints, folders
from common.batches import Example
from common.checkpoints import Checkpoint, Settings
from common.program import InputError
from common.training import Training
from common.vocabulary import UNKNOWN

TRAIN = flags.DEFINE_string("train", None, "The training file: UTF-8, gzipped if it ends in .gz.")
VALID = flags.DEFINE_string("valid", None, "By default every 50th line of --train, to about 3,000.")
TOKENIZED = flags.DEFINE_bool("tokenized", False, "Split the text at white space only.")
LOSS = flags.DEFINE_enum("loss", "sampled", ["sampled", "guided", "full"], "The training loss.")
NUM_SAMPLED = flags.DEFINE_integer("num_sampled", None, "By default the library chooses.", 1)
LOG_UNIFORM = flags.DEFINE_bool("log_uniform", False, "Sample by each word's frequency rank.")
HIDDEN_SIZE = flags.DEFINE_integer("hidden_size", 256, "The model's width.", 2, 8192)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "If given, the rows of a batch.", 1)
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 1536, "Otherwise, its padded size.", 1, 2**24)
OPTIMIZER = flags.DEFINE_enum("optimizer", "row_adam", ["row_adam", "adam"], "Ours, or Keras's.")
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-3, "The optimiser's rate.", 0, 1)
EPOCHS = flags.DEFINE_integer("epochs", 1, "Epochs in all, earlier runs included.", 0)
STEPS = flags.DEFINE_integer("steps", None, "Stop sooner, at this step.", 0)
SEED = flags.DEFINE_integer("seed", 0, "Seeds weights, batches and negatives.", 0, 2**31 - 1)
CHECKPOINT_DIR = flags.DEFINE_string("checkpoint_dir", None, "By default runs/PROGRAM-LOSS.")

flags.register_validator(LEARNING_RATE, math.isfinite, "must be a number")
OPTIMIZERS = {"row_adam": seq.RowAdam, "adam": keras.optimizers.Adam}


def sampling(loss: str, vocab_size: int) -> tuple[int | None, seq.Sampler | None]:
    """The sample's size and its sampler, or None for the library's own."""
    if loss == "full":  # A sample of every class is the full softmax.
        return vocab_size, None
    static = seq.LogUniformSampler() if LOG_UNIFORM.value else None
    return NUM_SAMPLED.value, seq.GuidedSampler() if loss == "guided" else static


def checkpoint_of(program: str, trains: bool = True) -> Checkpoint:
    folder = CHECKPOINT_DIR.value or f"runs/{program}-{LOSS.value}"
    if trains:
        folders.claim(folder)
    return Checkpoint(folder)


def rows(saved: Settings) -> int | None:
    """None for batches by tokens. A run keeps the kind that it began with."""
    if BATCH_SIZE.present and MAX_TOKENS.present:
        raise InputError("Pass --batch_size or --max_tokens, but not both.")
    by_rows = BATCH_SIZE.present or (saved.get("--batch_size") and not MAX_TOKENS.present)
    return BATCH_SIZE.value if by_rows else None


def describe(sequences: int, tokens: int, valid: Sequence[Example], vocab_size: int) -> None:
    labels = [i for example in valid for i in example[-1][1:]]
    print(f"Training: {sequences:,} sequences, {tokens:,} target tokens, V={vocab_size:,}")
    unknown = labels.count(UNKNOWN)
    print(f"Validation: {len(labels):,} tokens; {unknown:,} are unknown words, and not scored")


def resume(
    model: keras.Model, parts: Sequence[Sequence[Example]], checkpoint: Checkpoint, own: Settings
) -> tuple[Training, tf.data.Dataset, int]:
    """For training and validation `parts`: the callback, the validation data and the last step.

    `own` are the program's further settings, which a resumed run must not change.
    """
    size = rows(checkpoint.saved)
    settings = {f"--{x.name}": x.value for x in (HIDDEN_SIZE, OPTIMIZER, SEED, TOKENIZED)}
    settings |= {"--batch_size": size, "--max_tokens": None if size else MAX_TOKENS.value}
    if checkpoint.is_older:
        checkpoint.require(settings | own | {"training text": checkpoints.digest(parts[0])})
    training = Training(model, batches.Epochs(parts[0], size, MAX_TOKENS.value, SEED.value))
    training.resume(checkpoint, settings | own)
    if isinstance(model.optimizer.learning_rate, keras.Variable):  # The checkpoint has set it.
        model.optimizer.learning_rate = LEARNING_RATE.value
    valid = batches.as_dataset(training.epochs.batch(parts[1]))
    last = EPOCHS.value * sum(training.epochs.steps)
    last = last if STEPS.value is None else min(last, STEPS.value)
    if training.step >= last:
        training.report(model.evaluate(valid, verbose=0, return_dict=True)["perplexity"])
    return training, valid, last
