"""The size of the sample, where the caller names none. docs/quality.md has the evidence."""

import tensorflow as tf

from sampled_seq_loss.base.types import Negatives, Size

_LEAST, _MOST, _CLASSES_PER_DRAWN = 4096, 8192, 10
# Up to here even the least sample is a quarter of the classes, and would save little.
MOST_EXACT_CLASSES = 4 * _LEAST
# Each of many draws has its own rows to read.
_FOR_EACH_OF_MANY = 1024
# At any V, since the exact softmax is another objective, and would not keep Z at 1.
NCE_SIZE = 1024


def default_size(vocab_size: int, negatives: Negatives) -> int:
    """For more than `MOST_EXACT_CLASSES` classes."""
    if negatives != "batch":
        return _FOR_EACH_OF_MANY
    return min(max(vocab_size // _CLASSES_PER_DRAWN, _LEAST), _MOST)


def guided_size(vocab_size: int, num_tokens: Size) -> tf.Tensor:
    """All tokens share the draw, so at a fixed size the gradient's error grows with them.

    At a third of the classes, a step already costs two thirds of an exact one.
    """
    return tf.clip_by_value(2 * num_tokens, _LEAST, vocab_size // 3)
