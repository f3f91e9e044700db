"""Lines as pieces of at most `--window` labels, for the next-token model."""

from collections.abc import Sequence

from absl import flags

from text_data.batching import Example
from text_data.files import Words
from text_data.vocabulary import Vocabulary

WINDOW = flags.DEFINE_integer("window", 64, "Longer lines are cut into pieces.", 1, 4096)


def encode(lines: Sequence[Words], vocabulary: Vocabulary) -> list[Example]:
    """Windows that overlap by one id, so that every token is a label exactly once."""
    return [
        (ids[start : start + WINDOW.value + 1],)
        for ids in map(vocabulary.encode, lines)
        for start in range(0, len(ids) - 1, WINDOW.value)
    ]


def settings() -> dict[str, int]:
    """A resumed run must have the same."""
    return {"--window": WINDOW.value}
