"""The warning for a model that trains with the default sampler on ids that do not suit it."""

import warnings

import numpy as np
import tensorflow as tf

from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.diagnostics.advice import describe_unsorted
from sampled_seq_loss.models.findings import Findings, StepFunction
from sampled_seq_loss.models.head import SampledSoftmax
from sampled_seq_loss.sampling.samplers import LogUniformSampler

# A text dwells on its topic, so the labels come from many steps.
_LABELS_PER_STEP, _ENOUGH_LABELS, _LEAST_LABELS = 256, 8192, 32
# In a smaller vocabulary, or with a larger share drawn, every class is drawn often enough.
_LEAST_VOCAB_SIZE, _LARGEST_SHARE = 256, 0.5
# Its multiples spread evenly, and never fall into step with the time axis.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class IdOrderCheck:
    """Looks at the labels of the first training steps, and warns at most once."""

    def __init__(self, head: SampledSoftmax) -> None:
        self._findings = Findings([_LABELS_PER_STEP], tf.int64)  # Ids counted from 1.
        self._seen, self._vocab_size = np.zeros([0], np.int64), head.vocab_size
        self._open = (
            (head.sampler is None or isinstance(head.sampler, LogUniformSampler))
            and head.vocab_size >= _LEAST_VOCAB_SIZE
            and 0 < head.num_sampled < head.vocab_size * _LARGEST_SHARE
        )

    def inspect(self, tokens: Tokens) -> None:
        """Leaves some of a step's real labels for the host."""
        if not self._open:
            return
        # The real labels first, and then at least one zero. Under XLA padding is among them.
        real = tf.cast(tokens.real_labels(), tf.int32)
        order = tf.cumsum(real, exclusive=True)[:, None]
        ids = tf.scatter_nd(order, (tokens.labels + 1) * real, [tf.size(real) + 1])
        size, numbers = tf.reduce_sum(real), np.arange(_LABELS_PER_STEP, dtype=np.int32)
        spread = tf.cast(numbers * _GOLDEN_RATIO % 1 * tf.cast(size, tf.float64), tf.int32)
        places = tf.where(size > _LABELS_PER_STEP, spread, tf.minimum(numbers, size))
        self._findings.keep(tf.cast(tf.gather(ids, places), tf.int64))

    def warning(self, function: StepFunction, strategy: tf.distribute.Strategy) -> StepFunction:
        """Wraps a Keras step function, to collect its labels until they are enough."""
        if not self._open:
            return function
        return self._findings.reading(function, strategy, self._add, lambda: self._open)

    def judge(self) -> None:
        """Warns if the labels so far show that the ids are not sorted by frequency."""
        if not self._open or len(self._seen) < _LEAST_LABELS:
            return
        evidence = describe_unsorted(self._seen, self._vocab_size)
        self._open = evidence is None and len(self._seen) < _ENOUGH_LABELS
        if evidence is not None:
            warnings.warn(
                f"{evidence} The default sampler seldom draws high ids, so the model will end "
                "worse than its training loss suggests. Give the head "
                f"sampler=UnigramSampler(count_labels(dataset, {self._vocab_size})), or "
                f"sampler=LearnedUnigramSampler({self._vocab_size}), which counts as it trains.",
                stacklevel=2,
            )

    def _add(self, findings: list[np.ndarray]) -> None:
        self._seen = np.concatenate([self._seen, *(ids[ids > 0] - 1 for ids in findings)])
        if len(self._seen) >= _ENOUGH_LABELS:
            self.judge()
