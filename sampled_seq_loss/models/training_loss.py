"""The cross-entropy that `fit` logs, where a step minimises something else.

Each step has a rough estimate of it, from its own sample. Now and then a few tokens are scored
exactly, and what the estimate missed for them is added to it until the next time.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.replicas import variable_of_each_replica
from sampled_seq_loss.base.seeds import next_seed, uniform
from sampled_seq_loss.batch.picking import pick_evenly
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.losses.scoring import Estimate

# With fewer, reading the table would cost more than their products with it.
PROBED_TOKENS = 128
# The share of the loss's own work that they may add, if a backward pass takes two forward ones.
_BUDGET, _PASSES = 0.01, 3
# No step takes less time than this many logits, however small its sample.
_LEAST_LOGITS = 2**20
# An exact loss holds all of a tower's rows, for which training alone needs no room.
_MOST_COMPUTED = 2**28

# From `[B, T]` flags to the exact losses of those tokens.
ExactLosses = Callable[[tf.Tensor], tuple[tf.Tensor, Tokens]]


class TrainingLoss:
    """To Keras this is a plain object, so its state is not among the weights, and is not saved."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        # The last gap between the exact loss and the estimate, and the steps until the next.
        self.state, self._copies = variable_of_each_replica(np.zeros(2, np.float64), strategy)

    def reset(self) -> None:
        """The next step is scored exactly."""
        for copy in self._copies:
            copy.assign(tf.zeros_like(copy))

    def mean(
        self,
        estimate: Estimate,
        tokens: Tokens,
        exact_losses: ExactLosses,
        head: SampledSoftmax,
        step: tf.Tensor,
    ) -> tf.Tensor:
        """The weighted mean over this replica's tokens."""
        rough, total = tokens.unpack(estimate.cross_entropies), tf.reduce_sum(tokens.weights)
        mean = tf.math.divide_no_nan(tf.reduce_sum(rough), total)
        if head.tower is not None and head.vocab_size * tokens.hidden.shape[1] > _MOST_COMPUTED:
            return mean

        def probe() -> tf.Tensor:
            stands_for = _pick(tokens, step)
            losses, picked = exact_losses(stands_for > 0)
            gaps = picked.unweighted().unpack(losses) * tokens.weights - rough
            gap = tf.reduce_sum(gaps * stands_for) / total
            # The gap changes fastest early in training.
            spacing = tf.minimum(_spacing(estimate, tokens, head), tf.cast(step, tf.float64) + 1)
            return tf.stack([tf.cast(gap, tf.float64), spacing])

        last = self.state.read_value()
        is_due = (last[1] < 1) & (total > 0) & tf.math.is_finite(mean)
        state = tf.cond(is_due, probe, lambda: last)
        # A NaN is this batch's alone, so the next one tries again.
        self.state.assign(tf.where(tf.math.is_finite(state[0]), state - [0, 1], last))
        logged = mean + tf.cast(state[0], mean.dtype)
        return nan_where(tf.maximum(logged, 0), tf.math.is_nan(logged))


def _pick(tokens: Tokens, step: tf.Tensor) -> tf.Tensor:
    """On the `[B, T]` grid, how many tokens each picked one stands for, and 0 elsewhere."""
    seed = next_seed(tf.stack([tf.cast(step, tf.int64), 0]))
    picks = pick_evenly(tokens.real, uniform([PROBED_TOKENS], seed), tokens.runtime)
    lengths = tf.scatter_nd(picks.places[:, None], picks.run_lengths, [tf.size(tokens.real) + 1])
    places = tf.stack([tokens.rows, tokens.steps], 1)
    return tf.scatter_nd(
        places, tf.cast(lengths[:-1], tokens.weights.dtype), tf.shape(tokens.weights)
    )


def _spacing(estimate: Estimate, tokens: Tokens, head: SampledSoftmax) -> tf.Tensor:
    """How many steps like this one pay for a probe."""
    count = tf.cast(tf.math.count_nonzero(tokens.real), tf.float64)
    logits = tf.maximum(count * (_PASSES * estimate.classes_scored), _LEAST_LOGITS)
    ratio = PROBED_TOKENS * head.vocab_size / logits
    if head.tower is not None:  # Its rows may outweigh the logits.
        ratio = tf.maximum(ratio, head.vocab_size / (_PASSES * (count + estimate.classes_scored)))
    return tf.math.ceil(ratio / _BUDGET)
