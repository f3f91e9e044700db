"""Exact perplexity in a custom loop, where no Keras metric gathers it."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss
from text_data.vocabulary import PAD, UNKNOWN

Score = tuple[tf.Tensor, tf.Tensor]  # The summed loss of a batch's tokens, and their number.


def score_known_words(
    labels: tf.Tensor, hidden: tf.Tensor, table: keras.Variable, bias: keras.Variable
) -> Score:
    """Scores `[B, T]` labels with the full softmax. Padding and unknown words are left out."""
    known = (labels != PAD) & (labels != UNKNOWN)
    total = sampled_seq_loss.full_softmax_loss(
        labels, hidden, table, bias, weights=known, reduction="sum"
    )
    return total, tf.math.count_nonzero(known)


def perplexity(scores: Sequence[Score]) -> float:
    """Every token counts alike. A mean of the batches' means would favour short batches."""
    total, count = np.array(scores, np.float64).sum(0)
    return float(np.exp(total / count))
