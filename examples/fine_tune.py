"""Fine-tunes a pretrained KerasHub language model on a text file, with each of four losses.

    python examples/fine_tune.py --train=text.txt
    python examples/fine_tune.py --train=text.txt --model=my_folder --losses=guided --save=tuned

Each loss starts from the same weights, and takes the same steps. `tuning/training.py` shows
`from_model`.
"""

import concurrent.futures
import multiprocessing
import pathlib

from absl import flags

from launching import command_line
from text_data.errors import InputError
from tuning import corpus, training
from tuning.training import LOSSES, Job, Result

TRAIN = flags.DEFINE_string("train", None, "The training file: UTF-8, gzipped if it ends in .gz.")
VALID = flags.DEFINE_string(
    "valid", None, "The validation file. By default, the last 2% of --train."
)
MODEL = flags.DEFINE_string(
    "model", "hf://distilbert/distilgpt2", "A folder, or a KerasHub preset."
)
CHOSEN = flags.DEFINE_list(
    "losses",
    list(LOSSES),
    f"Some of {', '.join(LOSSES)}. dense is the model's own loss with Keras's Adam. The others are "
    "ours with RowAdam, and static draws by the text's counts.",
)
STEPS = flags.DEFINE_integer("steps", 100, "Steps with each loss.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 8, "Windows in a step.", 1, 4096)
WINDOW = flags.DEFINE_integer("window", 128, "Tokens in a window.", 1, 131_072)
VALID_TOKENS = flags.DEFINE_integer("valid_tokens", 16_384, "The most to score.", lower_bound=1)
NUM_SAMPLED = flags.DEFINE_integer("num_sampled", 4096, "Negatives in a step.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float(
    "learning_rate",
    5e-5,
    "The rate after a tenth of the steps. It then falls along a cosine.",
    0,
    1,
)
SEED = flags.DEFINE_integer("seed", 0, "Seeds batches, dropout and negatives.", 0, 2**31 - 1)
FREEZE_TABLE = flags.DEFINE_bool(
    "freeze_table", False, "Leave the token embedding, and so the output table, as it is."
)
SAVE = flags.DEFINE_string(
    "save", None, "A new or empty folder for the last loss's model, as a KerasHub preset."
)

flags.register_validator(CHOSEN, lambda x: x and set(x) <= set(LOSSES), f"must be among {LOSSES}")
flags.register_validator(LEARNING_RATE, lambda x: x >= 0, "must be a number")


def make_job() -> Job:
    tokenize = corpus.load_tokenizer(MODEL.value)
    train, valid = corpus.read_windows(TRAIN.value, VALID.value, tokenize, WINDOW.value)
    valid = valid[: max(VALID_TOKENS.value // WINDOW.value, 1)]
    print(f"Training: {train[:, 1:].size:,} tokens. Validation: {valid[:, 1:].size:,}.", flush=True)
    sizes = STEPS.value, BATCH_SIZE.value, NUM_SAMPLED.value
    return Job(
        MODEL.value, train, valid, *sizes, LEARNING_RATE.value, SEED.value, FREEZE_TABLE.value
    )


def new_folder(name: str) -> str:
    """Fails now, rather than after the training."""
    folder = pathlib.Path(name).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"--save must be a new or empty folder, but {name} has files in it.")
    except OSError as error:
        raise InputError(f"Cannot write to --save: {error}") from None
    return str(folder)


def in_own_process(job: Job, loss: str, validates_first: bool, folder: str | None) -> Result:
    """So that the peak of its memory is its own."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(training.fine_tune, job, loss, validates_first, folder).result()


def main() -> None:
    folder = new_folder(SAVE.value) if SAVE.value else None
    job, losses = make_job(), CHOSEN.value
    print(f"\n{'loss':10}{'perplexity':>12}{'seconds a step':>16}{'peak MiB':>10}", flush=True)
    for number, loss in enumerate(losses, 1):
        result = in_own_process(job, loss, number == 1, folder if number == len(losses) else None)
        if result.before is not None:
            print(f"{'untrained':10}{result.before:12.2f}")
        print(
            f"{loss:10}{result.after:12.2f}{result.seconds:16.2f}{result.peak:10,.0f}", flush=True
        )


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    command_line.run(main)
