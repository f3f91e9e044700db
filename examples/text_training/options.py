"""The flags that all text examples take."""

import math
from typing import Literal, cast

from absl import flags

import sampled_seq_loss
from text_data.errors import InputError
from text_training.checkpoints import Settings

LossName = Literal["sampled", "guided", "full"]

TRAIN = flags.DEFINE_string("train", None, "The training file: UTF-8, gzipped if it ends in .gz.")
VALID = flags.DEFINE_string(
    "valid", None, "The validation file. By default, every 50th line of --train, up to about 3,000."
)
TOKENIZED = flags.DEFINE_bool("tokenized", False, "Split the text at white space only.")
LOSS = flags.DEFINE_enum("loss", "sampled", ["sampled", "guided", "full"], "The training loss.")
NUM_SAMPLED = flags.DEFINE_integer(
    "num_sampled", None, "Negatives in a step. By default the library chooses.", lower_bound=1
)
LOG_UNIFORM = flags.DEFINE_bool(
    "log_uniform", False, "Draw them by each word's frequency rank, with a LogUniformSampler."
)
HIDDEN_SIZE = flags.DEFINE_integer("hidden_size", 256, "The model's width.", 2, 8192)
BATCH_SIZE = flags.DEFINE_integer(
    "batch_size", 128, "If given, the rows of a batch.", lower_bound=1
)
MAX_TOKENS = flags.DEFINE_integer(
    "max_tokens",
    1536,
    "Otherwise, its padded size. It grows to fit the longest sequence.",
    1,
    2**24,
)
OPTIMIZER = flags.DEFINE_enum("optimizer", "row_adam", ["row_adam", "adam"], "Ours, or Keras's.")
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-3, "The optimiser's rate.", 0, 1)
EPOCHS = flags.DEFINE_integer("epochs", 1, "Epochs in all, earlier runs included.", lower_bound=0)
STEPS = flags.DEFINE_integer("steps", None, "Stop sooner, at this step.", lower_bound=0)
SEED = flags.DEFINE_integer("seed", 0, "Seeds weights, batches and negatives.", 0, 2**31 - 1)
CHECKPOINT_DIR = flags.DEFINE_string(
    "checkpoint_dir", None, "Where to save and resume. By default, runs/PROGRAM-LOSS."
)

flags.register_validator(LEARNING_RATE, math.isfinite, "must be a number")


def loss_name() -> LossName:
    """`--loss`, which absl has checked but types as any string."""
    return cast(LossName, LOSS.value)


def sampling(loss: LossName, vocab_size: int) -> tuple[int | None, sampled_seq_loss.Sampler | None]:
    """The sample's size and its sampler, or None for the library's own."""
    if loss == "guided":
        return NUM_SAMPLED.value, sampled_seq_loss.GuidedSampler()
    if loss == "full":  # A sample of every class is the full softmax.
        return vocab_size, None
    return NUM_SAMPLED.value, sampled_seq_loss.LogUniformSampler() if LOG_UNIFORM.value else None


def max_tokens(saved: Settings) -> int | None:
    """None for batches of `--batch_size` rows, which a run that began with them keeps."""
    if BATCH_SIZE.present and MAX_TOKENS.present:
        raise InputError("Pass --batch_size or --max_tokens, but not both.")
    began_by_rows = saved.get("--batch_size") is not None and not MAX_TOKENS.present
    return None if BATCH_SIZE.present or began_by_rows else MAX_TOKENS.value
