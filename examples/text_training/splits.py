"""The training and validation data that the flags name."""

from collections.abc import Callable, Sequence

from text_data import files
from text_data.batching import Example
from text_data.files import Item
from text_data.vocabulary import UNKNOWN
from text_training import options


def read_splits(read: Callable[[str], list[Item]]) -> tuple[list[Item], list[Item]]:
    """The items of `--train`, and those of `--valid` or else a held-out part."""
    items = read(options.TRAIN.value)
    return (items, read(options.VALID.value)) if options.VALID.value else files.hold_out(items)


def describe(train: Sequence[Example], valid: Sequence[Example], vocab_size: int) -> None:
    """Prints the size of the data."""
    tokens = [sum(len(example[-1]) - 1 for example in part) for part in (train, valid)]
    unknown = sum(example[-1].count(UNKNOWN) for example in valid)
    print(f"Training: {len(train):,} sequences, {tokens[0]:,} target tokens, V={vocab_size:,}")
    print(f"Validation: {tokens[1]:,} tokens; {unknown:,} are unknown words, and not scored")
    if vocab_size <= (num_sampled := options.NUM_SAMPLED.value or 0):
        print(f"V is within --num_sampled={num_sampled}, so the sampled loss is the full one")
