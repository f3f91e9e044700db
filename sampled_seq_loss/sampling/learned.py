"""A unigram sampler that counts the labels as they come."""

from typing import Any

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from sampled_seq_loss.base.checks import require_number
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, serializable
from sampled_seq_loss.base.private_apis import unwrap_variable
from sampled_seq_loss.base.replicas import local_copy
from sampled_seq_loss.base.types import Config
from sampled_seq_loss.projection.table import check_vocab_size
from sampled_seq_loss.sampling.frequencies import extend_counts
from sampled_seq_loss.sampling.request import Draw, SampleRequest
from sampled_seq_loss.sampling.samplers import SortedSampler

# Ranking sorts all V counts, so it waits until the labels seen have grown by this factor.
_GROWTH = 1.1


@serializable
class LearnedUnigramSampler(keras.layers.Layer):
    """`UnigramSampler` for when the counts are not known: it learns them from the labels.

    It starts uniform. Make it once, outside the step and inside any strategy's scope. Its state
    is non-trainable weights, which a `SampledSoftmax` or a `tf.train.Checkpoint` saves.

    It ranks the classes anew whenever the number of labels so far has grown by a tenth. The state
    takes 32 bytes a class. Each replica counts its own labels, and the first one's are saved.

    Args:
        vocab_size: V, the number of classes.
        power: From 0 to 1. A class is drawn in proportion to `count ** power`, so a lower value
            draws rare classes more often.
        **kwargs: Those of `keras.layers.Layer`, such as `name`.

    Attributes:
        counts: `[V]`, how often each class has been a label.

    Examples:
        >>> sampler = LearnedUnigramSampler(4, power=1.0)
        >>> request = SampleRequest(num_sampled=1, vocab_size=4, labels=[3, 3, 1], seed=[1, 2])
        >>> sampler(request)[1].numpy().tolist(), sampler(request)[1].numpy().tolist()
        ([0.25, 0.25, 0.25], [0.5, 0.5, 0.25])
    """

    def __init__(self, vocab_size: int, power: float = 0.75, **kwargs: Any) -> None:
        require_tensorflow_backend("LearnedUnigramSampler")
        check_vocab_size(vocab_size)
        require_number("power", power, "from 0 to 1", lambda x: 0 <= x <= 1)
        super().__init__(**kwargs)
        self.vocab_size, self.power = int(vocab_size), float(power)

        def add(name: str, start: npt.ArrayLike, dtype: str = "float64") -> keras.Variable:
            # Each replica counts its own labels: a draw's counts need be true of that draw only.
            return self.add_weight(
                shape=np.shape(start),
                initializer=lambda shape, dtype: tf.constant(start, dtype),
                dtype=dtype,
                trainable=False,
                autocast=False,
                aggregation="none",
                name=name,
            )

        ranks = np.arange(self.vocab_size)
        self.counts, self._until_ranking = add("counts", ranks * 0.0), add("until_ranking", 0.0)
        self._ids, self._masses = add("ids", ranks, "int64"), add("masses", np.ones(len(ranks)))
        self._tails = add("tails", ranks + 1.0)
        self.built = True

    def __call__(self, request: SampleRequest) -> Draw:
        """Draws, and only then counts the labels, so that a draw does not depend on them."""
        if request.vocab_size != self.vocab_size:
            raise ValueError(
                f"The sampler's `vocab_size` must be V={request.vocab_size}. "
                f"Received: {self.vocab_size}."
            )
        draw = _Snapshot(*map(_local, (self._ids, self._masses, self._tails)))(request)
        labels = tf.cast(request.labels, tf.int32)
        seen = tf.cast(tf.ones_like(labels) if request.real is None else request.real, tf.float64)
        seen *= tf.cast(request.training, tf.float64)
        _local(self.counts).scatter_add(tf.IndexedSlices(seen, labels))
        is_due = _local(self._until_ranking).assign_sub(tf.reduce_sum(seen)) < 0
        # XLA would copy the ranking at every step for a `tf.cond`, or if this loop of at most one
        # turn did not depend on the draw that reads it. The added condition is always true.
        is_due &= tf.reduce_sum(draw[1]) + tf.reduce_sum(draw[2]) >= 0
        tf.while_loop(tf.identity, lambda _: [self._rank()], [is_due])
        return draw

    def _rank(self) -> tf.Tensor:
        """Ranks the classes, and says that no further ranking is due."""
        counts = tf.convert_to_tensor(_local(self.counts))
        masses = tf.maximum(counts, 0.5) ** self.power
        ids = tf.argsort(counts, direction="DESCENDING", stable=True)
        _local(self._ids).assign(tf.cast(ids, tf.int64))
        _local(self._masses).assign(masses)
        _local(self._tails).assign(tf.cumsum(tf.gather(masses, ids[::-1])))
        _local(self._until_ranking).assign(tf.reduce_sum(counts) * (_GROWTH - 1))
        return tf.constant(False)

    def get_config(self) -> Config:
        return super().get_config() | {"vocab_size": self.vocab_size, "power": self.power}


def count_new_classes(sampler: LearnedUnigramSampler, first: int) -> None:
    """Gives the classes from `first` on a typical count, and a place in the ranking."""
    counts = extend_counts(sampler.counts.numpy()[:first], sampler.vocab_size)
    sampler.counts.assign(counts)
    sampler._rank()


def _local(variable: keras.Variable) -> tf.Variable:
    return local_copy(unwrap_variable(variable))


class _Snapshot(SortedSampler):
    """The ranking as one call finds it."""

    def __init__(self, ids: tf.Variable, masses: tf.Variable, tails: tf.Variable) -> None:
        named = {"ids": ids, "masses": masses, "tails": tails}
        self._tensors = {name: tf.convert_to_tensor(value) for name, value in named.items()}

    def _tensor(self, name: str) -> tf.Tensor:
        return self._tensors[name]
