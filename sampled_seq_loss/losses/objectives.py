"""What a token's loss is, given the logits of its true classes and of its candidates."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.indexing import pair_keys
from sampled_seq_loss.base.tensors import EMPTY, drop
from sampled_seq_loss.base.types import Objective
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.log_sum_exp import LogSumExp
from sampled_seq_loss.projection.targets import Penalties
from sampled_seq_loss.sampling.candidates import Candidates

# Some `[N]` numbers, and the function from their gradients to that of the `[N, S]` logits.
Summary = tuple[list[tf.Tensor], Callable[..., tf.Tensor]]


class Scored(NamedTuple):
    """The result of a sampled objective."""

    losses: tf.Tensor  # [N]
    estimate: Callable[[], tf.Tensor]  # Gives `Softmax.estimates`, which few callers need.


class Softmax:
    """Cross-entropy among the true classes and the other candidates."""

    removes_hits = True  # Unless the caller chooses.

    def __init__(self, tokens: Tokens, candidates: Candidates, penalties: Penalties) -> None:
        self.tokens, self.groups, self.candidates = tokens, candidates.groups, candidates
        (self.smoothing, self.z_loss), self.corrections = penalties, self._corrections()

    def _corrections(self) -> tf.Tensor:
        """`[G, S]`, added to the candidates' logits."""
        return tf.math.log(self.candidates.weights)

    def summarise(self, logits: tf.Tensor) -> Summary:
        """Reduces the corrected logits, which are minus infinity where dropped."""
        smoothing_terms = []
        if self.smoothing:
            live = logits > logits.dtype.min
            weights = tf.where(live, self.groups.per_token(self.candidates.weights), 0)
            uncorrected = tf.where(live, logits - self.groups.per_token(self.corrections), 0)
            smoothing_terms = [tf.reduce_sum(x, 1) for x in (weights * uncorrected, weights)]
        total, masses = LogSumExp.of(logits)

        def backward(d_log_mass: tf.Tensor, *d_terms: tf.Tensor) -> tf.Tensor:
            d_logits = masses * tf.math.divide_no_nan(d_log_mass, total.mass)[:, None]
            return d_logits + weights * d_terms[0][:, None] if self.smoothing else d_logits

        return [total.result(), *smoothing_terms], backward

    def losses(self, label_logits: tf.Tensor, summary: list[tf.Tensor]) -> tf.Tensor:
        """The `[N]` losses, from the `[L]` uncorrected logits of the labels."""
        losses = self._cross_entropies(label_logits, summary)
        if not self.z_loss:
            return losses
        return losses + self.z_loss * tf.square(self._log_total(label_logits, summary))

    def estimates(self, label_logits: tf.Tensor, summary: list[tf.Tensor]) -> tf.Tensor:
        """The `[N]` cross-entropies of the full softmax, as far as the sample tells."""
        return self._log_total(label_logits, summary) - self.tokens.mean_over_labels(label_logits)

    def _log_total(self, label_logits: tf.Tensor, summary: list[tf.Tensor]) -> tf.Tensor:
        # The labels are there for certain, so without a correction this estimates Z without bias.
        return tf.reduce_logsumexp(tf.stack([summary[0], self._log_sum(label_logits)]), 0)

    def _cross_entropies(self, label_logits: tf.Tensor, summary: list[tf.Tensor]) -> tf.Tensor:
        tokens, (log_mass, *smoothing_terms) = self.tokens, summary
        corrected = label_logits - tf.math.log(self.candidates.label_counts)
        log_true_mass = self._log_sum(corrected)
        losses = over_true_mass = tf.math.softplus(log_mass - log_true_mass)
        if tokens.several is not None:
            losses += log_true_mass - tokens.mean_over_labels(corrected)
        if not self.smoothing:
            return losses

        # The smoothing term is `log Z - mean(logits)`. Its target is not the label, so the label
        # joins the estimate of Z only as often as it would be drawn; always adding it, at weight
        # 1 / Q, would smooth rare words many times too much. Several labels join as one class.
        weighted_logits, weight = smoothing_terms
        count, size = tf.exp(self._log_sum(label_logits) - log_true_mass), tokens.count_labels()
        # Below the label's share of the mean logit, raising that logit would always lower the loss.
        drawn_share = tf.stop_gradient(tf.clip_by_value(count, size / (size + weight), 1))
        without_label = tf.where(weight > 0, log_mass, 0)
        with_label = log_true_mass + over_true_mass
        log_total = drawn_share * with_label + (1 - drawn_share) * without_label
        total = tokens.mean_over_labels(label_logits) * size + weighted_logits
        return losses + self.smoothing * (log_total - total / (size + weight) - losses)

    def _log_sum(self, logits: tf.Tensor) -> tf.Tensor:
        """Over each token's true classes, of which a repeated one counts once."""
        tokens = self.tokens
        if tokens.several is None:
            return logits
        owners, index = tokens.several.owners, tf.range(tf.size(logits))
        ids = tf.where(tokens.several.used, tokens.labels, EMPTY)
        kinds = tokens.runtime.distinct(pair_keys(owners, ids))[1]
        firsts = tf.gather(tf.math.unsorted_segment_min(index, kinds, tf.size(index)), kinds)
        logits = drop(logits, tf.not_equal(firsts, index) | ~tokens.several.used)
        peaks = tf.math.unsorted_segment_max(logits, owners, tf.size(tokens.rows))
        peaks = tf.stop_gradient(tf.maximum(peaks, logits.dtype.min))
        return peaks + tf.math.log(tokens.sum_over_labels(tf.exp(logits - tokens.per_label(peaks))))


class NoiseContrast(Softmax):
    """Noise-contrastive estimation: a logistic loss for each true class and each candidate.

    A label that is drawn stays among the noise, or its logit would not tend to its log-probability.
    """

    removes_hits = False

    def _corrections(self) -> tf.Tensor:
        return tf.math.log(self.candidates.weights / tf.maximum(self.candidates.copies, 1))

    def summarise(self, logits: tf.Tensor) -> Summary:
        copies = self.groups.per_token(self.candidates.copies)
        noise = tf.reduce_sum(tf.math.softplus(logits) * copies, 1)
        return [noise], lambda d_noise: tf.sigmoid(logits) * copies * d_noise[:, None]

    def losses(self, label_logits: tf.Tensor, summary: list[tf.Tensor]) -> tf.Tensor:
        corrected, tokens = label_logits - tf.math.log(self.candidates.label_counts), self.tokens
        losses = summary[0] + tokens.mean_over_labels(tf.math.softplus(-corrected))
        if tokens.several is None:
            return losses
        # As in TensorFlow, each of k true classes is a positive with probability 1 / k.
        as_noise = tokens.mean_over_labels(tf.math.softplus(corrected))
        return losses + (tokens.count_labels() - 1) * as_noise

    def estimates(self, label_logits: tf.Tensor, summary: list[tf.Tensor]) -> tf.Tensor:
        """NCE teaches a model to keep Z at 1."""
        return -self.tokens.mean_over_labels(label_logits)


OBJECTIVES: dict[Objective, type[Softmax]] = {"softmax": Softmax, "nce": NoiseContrast}
