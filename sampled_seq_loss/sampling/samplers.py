"""Samplers of negative classes, written in ordinary ops so that XLA compiles them."""

import abc
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from sampled_seq_loss.base.checks import require_number
from sampled_seq_loss.base.devices import current_device
from sampled_seq_loss.base.keras_objects import serializable
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.types import Config
from sampled_seq_loss.sampling.frequencies import (
    Floats,
    decode_counts,
    encode_counts,
    read_counts,
    require_classes,
    without_zeros,
)
from sampled_seq_loss.sampling.request import Draw, SampleRequest, jitter

_Sampler = TypeVar("_Sampler", bound="StaticSampler")
_TopMasses: TypeAlias = tuple[Floats | tf.Tensor, Floats | tf.Tensor]
# Of the largest, which is 1. Shared among any number of classes, it is still a positive float32.
_LEAST_MASS = 1e-28


class Constants:
    """Arrays that become tensors once on each device, so that no call or trace copies V numbers."""

    def __init__(self, **arrays: npt.ArrayLike) -> None:
        self._arrays = arrays
        self._tensors: dict[tuple[str, str], tf.Tensor] = {}

    def __getitem__(self, name: str) -> tf.Tensor:
        device = current_device()
        with tf.init_scope():
            if tf.executing_eagerly():
                if (name, device) not in self._tensors:
                    with tf.device(device):  # A constant alone would stay on the host.
                        self._tensors[name, device] = tf.identity(self._arrays[name])
                return self._tensors[name, device]
        return tf.constant(self._arrays[name])


class StaticSampler(abc.ABC):
    """Draws from a fixed distribution whose classes are ranked from likeliest to rarest.

    A class that would be expected more than once is taken exactly once, since copies add
    nothing, and the loss's removal of hits would bias them. The other draws are stratified: the
    remaining mass is cut into equal parts, with one independent draw from each. So expected
    counts are known exactly, and none is above 1.
    """

    def __call__(self, request: SampleRequest) -> Draw:
        """Ids `[G, S]`, and the expected counts of the labels `[N]` and of the ids `[G, S]`."""
        size, vocab_size = request.num_sampled, request.vocab_size
        if not 0 < size < vocab_size:
            raise ValueError(
                f"`num_sampled` must be from 1 to V - 1, with V={vocab_size}. Received: {size}."
            )
        masses, tails = self._top_masses(size, vocab_size)
        columns, left = tf.range(size), np.arange(size, 0.0, -1)
        certain = tf.reduce_min(tf.where(masses * left <= tails, columns, size - 1))
        stratum = tf.gather(tails / left, certain)
        beyond = (left - jitter(request, size)) * stratum
        drawn = tf.clip_by_value(self._rank_at(beyond, vocab_size), certain, vocab_size - 1)
        ids = self._id_of(tf.where(columns < certain, columns, drawn))
        labels = tf.cast(request.labels, tf.int32)
        label_counts, counts = (tf.minimum(self._mass_of(x) / stratum, 1.0) for x in (labels, ids))
        return ids, label_counts, counts

    def get_config(self) -> Config:
        """What a `.keras` file needs to make the sampler again."""
        return {}

    @classmethod
    def from_config(cls: type[_Sampler], config: Config) -> _Sampler:
        """The inverse of `get_config`."""
        return cls(**config)

    @abc.abstractmethod
    def _top_masses(self, size: int, vocab_size: int) -> _TopMasses:
        """For the first `size` ranks: the mass of each, and that of it and all rarer ranks."""

    @abc.abstractmethod
    def _rank_at(self, beyond: tf.Tensor, vocab_size: int) -> tf.Tensor:
        """The rank at the point that has the mass `beyond` after it."""

    @abc.abstractmethod
    def _mass_of(self, ids: tf.Tensor) -> tf.Tensor:
        """The unnormalised probabilities of `ids`."""

    def _id_of(self, ranks: tf.Tensor) -> tf.Tensor:
        return ranks


@serializable
class LogUniformSampler(StaticSampler):
    """Draws id `k` in proportion to `log(k + 2) - log(k + 1)`, as in Zipf's law.

    It needs no counts and never reads the table, but it is only for ids that are sorted from most
    to least frequent. On any other order it trains a far worse model.

    Examples:
        >>> ids = [0, 9999]
        >>> request = SampleRequest(num_sampled=100, vocab_size=40000, labels=ids, seed=[1, 2])
        >>> LogUniformSampler()(request)[1].numpy().round(4).tolist()
        [1.0, 0.0011]
    """

    def _top_masses(self, size: int, vocab_size: int) -> _TopMasses:
        places = np.arange(1.0, size + 1)
        return np.log1p(1 / places), np.log((vocab_size + 1) / places)

    def _rank_at(self, beyond: tf.Tensor, vocab_size: int) -> tf.Tensor:
        return tf.cast(tf.exp(-beyond) * (vocab_size + 1) - 1, tf.int32)

    def _mass_of(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.math.log1p(1 / (tf.cast(ids, tf.float64) + 1))


@serializable
class UniformSampler(StaticSampler):
    """Draws every class equally often. For classes that are about equally frequent.

    Examples:
        >>> ids = [0, 9999]
        >>> request = SampleRequest(num_sampled=100, vocab_size=40000, labels=ids, seed=[1, 2])
        >>> UniformSampler()(request)[1].numpy().tolist()
        [0.0025, 0.0025]
    """

    def _top_masses(self, size: int, vocab_size: int) -> _TopMasses:
        return np.ones(size), vocab_size - np.arange(size, dtype=np.float64)

    def _rank_at(self, beyond: tf.Tensor, vocab_size: int) -> tf.Tensor:
        return tf.cast(vocab_size - beyond, tf.int32)

    def _mass_of(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(ids, tf.float64)


class SortedSampler(StaticSampler):
    """Draws from any distribution, given three `[V]` tensors."""

    @abc.abstractmethod
    def _tensor(self, name: str) -> tf.Tensor:
        """The `"ids"` by rank, the `"masses"` by id, or the `"tails"`.

        Those are summed from the rare end, so that a large mass cannot swallow a small one.
        """

    def _top_masses(self, size: int, vocab_size: int) -> _TopMasses:
        ranks = tf.range(size)
        tails = tf.gather(self._tensor("tails"), vocab_size - 1 - ranks)
        return self._mass_of(self._id_of(ranks)), tails

    def _rank_at(self, beyond: tf.Tensor, vocab_size: int) -> tf.Tensor:
        return vocab_size - 1 - current_runtime().count_below(self._tensor("tails"), beyond)

    def _mass_of(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._tensor("masses"), ids)

    def _id_of(self, ranks: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self._tensor("ids"), ranks), tf.int32)


@serializable
class UnigramSampler(SortedSampler):
    """Draws each class in proportion to `count ** power`. Ids may be in any order.

    Build it once, outside the training step: construction sorts the counts.

    Args:
        counts: `[V]`, how often each class is a label. A zero is read as half of the smallest
            positive count, and at most 0.5. The exact softmax includes that class, so it must
            be drawn now and then for the model to learn that it is rare.
        power: Below 1 it flattens the distribution, so that rare classes are drawn more often.
            0.75 is the value from word2vec.

    Attributes:
        counts: As given, read-only.

    Examples:
        >>> sampler = UnigramSampler([1, 90, 2, 1], power=1.0)
        >>> request = SampleRequest(num_sampled=2, vocab_size=4, labels=[0, 1, 2], seed=[1, 2])
        >>> sampler(request)[1].numpy().round(4).tolist()
        [0.25, 1.0, 0.5]
    """

    def __init__(self, counts: npt.ArrayLike, power: float = 0.75) -> None:
        require_number("power", power, "from 0 on", lambda x: x >= 0)
        self.counts, self._power = read_counts(counts), float(power)
        frequencies = without_zeros(self.counts)
        masses = (frequencies / frequencies.max()) ** power
        if masses.min() < np.finfo(np.float32).tiny:
            raise ValueError(
                "`counts ** power` must span less than 38 orders of magnitude. Received: counts "
                f"from {frequencies.min()} to {frequencies.max()} with power={power}."
            )
        masses = np.maximum(masses, _LEAST_MASS)
        ids = np.argsort(-masses, kind="stable")  # int64, as int32 always stays on the host.
        self._constants = Constants(ids=ids, masses=masses, tails=np.cumsum(masses[ids[::-1]]))

    def get_config(self) -> Config:
        return {"counts": encode_counts(self.counts), "power": self._power}

    @classmethod
    def from_config(cls, config: Config) -> "UnigramSampler":
        return cls(**decode_counts(config))

    def _tensor(self, name: str) -> tf.Tensor:
        return self._constants[name]

    def _top_masses(self, size: int, vocab_size: int) -> _TopMasses:
        require_classes(self.counts, vocab_size)
        return super()._top_masses(size, vocab_size)


def check_static(base: StaticSampler | None, default: StaticSampler) -> StaticSampler:
    """The static sampler that another one mixes in."""
    if base is not None and not isinstance(base, StaticSampler):
        raise TypeError(
            "`base` must be a LogUniformSampler, UniformSampler or UnigramSampler object. "
            f"Received: {base!r}."
        )
    return default if base is None else base
