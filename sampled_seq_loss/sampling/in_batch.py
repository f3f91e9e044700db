"""Negatives from the batch's other labels, alone or mixed with drawn ones."""

import dataclasses

import keras
import numpy.typing as npt
import tensorflow as tf

from sampled_seq_loss.base.checks import require_int, require_number
from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.runtime import Runtime, current_runtime
from sampled_seq_loss.base.seeds import other_seed
from sampled_seq_loss.base.tensors import EMPTY
from sampled_seq_loss.base.types import Config
from sampled_seq_loss.batch.picking import pick_evenly
from sampled_seq_loss.sampling.frequencies import (
    decode_counts,
    encode_counts,
    read_counts,
    require_classes,
    without_zeros,
)
from sampled_seq_loss.sampling.mixing import join
from sampled_seq_loss.sampling.request import Draw, SampleRequest, jitter
from sampled_seq_loss.sampling.samplers import (
    Constants,
    StaticSampler,
    UniformSampler,
    check_static,
)


@serializable
class InBatchSampler:
    """Takes the batch's own labels as negatives, with the log-Q correction.

    Of n labels, a class with frequency `p` is among them with probability `1 - (1 - p) ** n`,
    and that is its expected count: each class is a candidate once. If the batch has more labels
    than the draw has places for them, a random part is taken.

    That count assumes independent labels. If they come in bursts, as when one user repeats an
    item, the loss underestimates the other classes' mass. `sampling_report` says when they do.

    Args:
        counts: `[V]`, how often each class is a label. A zero is read as half of the smallest
            positive count, and at most 0.5.
        share: The part of `num_sampled` that is for the batch's labels. Below 1, `base` fills the
            rest, which reaches the classes that are never labels: mixed negative sampling.
        base: A static sampler; by default `UniformSampler()`.

    Attributes:
        counts: As given, read-only.

    Examples:
        >>> request = SampleRequest(num_sampled=3, vocab_size=4, labels=[2, 0], seed=[1, 2])
        >>> ids, true_count, _ = InBatchSampler([5, 3, 1, 1])(request)
        >>> ids.numpy().tolist(), true_count.numpy().round(2).tolist()
        ([[2, 0, -1]], [0.19, 0.75])

    References: Yi et al. 2019, "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item
    Recommendations"; Yang et al. 2020, "Mixed Negative Sampling for Learning Two-tower Neural
    Networks in Recommendations".
    """

    def __init__(
        self, counts: npt.ArrayLike, *, share: float = 1.0, base: StaticSampler | None = None
    ) -> None:
        require_number("share", share, "above 0 and at most 1", lambda x: 0 < x <= 1)
        if share == 1 and base is not None:
            raise ValueError(f"With `base`, `share` must be below 1. Received: {share!r}.")
        self._base, self._share = check_static(base, UniformSampler()), float(share)
        self.counts = read_counts(counts)
        frequencies = without_zeros(self.counts)
        self._constants = Constants(frequencies=frequencies / frequencies.sum())

    def __call__(self, request: SampleRequest) -> Draw:
        """Ids `[G, S]`, and the expected counts of the labels `[N]` and of the ids `[G, S]`."""
        require_classes(self.counts, request.vocab_size)
        require_int("num_sampled", request.num_sampled, 1, tf.int32.max)
        labels, places = tf.cast(request.labels, tf.int32), request.num_sampled
        if self._share < 1:
            places = min(max(round(places * self._share), 1), places - 1)
        runtime = current_runtime()
        chosen, taken = _pick_labels(request, labels, places, runtime)

        rest = dataclasses.replace(request, num_sampled=request.num_sampled - places)
        drawn = self._base(rest)[0] if rest.num_sampled else chosen[:, :0]
        ids = join(chosen, drawn, labels[:0], labels[:0], runtime)[0]

        def expected_count(ids: tf.Tensor) -> tf.Tensor:
            frequencies = tf.gather(self._constants["frequencies"], ids)
            chance = -tf.math.expm1(tf.math.xlog1py(tf.cast(taken, tf.float64), -frequencies))
            if not rest.num_sampled:
                return chance
            return chance + (1 - chance) * self._base(dataclasses.replace(rest, labels=ids))[1]

        return ids, expected_count(labels), expected_count(tf.maximum(ids, 0))

    def get_config(self) -> Config:
        """What a `.keras` file needs to make the sampler again."""
        base = keras.saving.serialize_keras_object(self._base) if self._share < 1 else None
        return {"counts": encode_counts(self.counts), "share": self._share, "base": base}

    @classmethod
    def from_config(cls, config: Config) -> "InBatchSampler":
        """The inverse of `get_config`."""
        return cls(**decode_counts(config) | {"base": restore(config["base"])})


def _pick_labels(
    request: SampleRequest, labels: tf.Tensor, places: int, runtime: Runtime
) -> tuple[tf.Tensor, tf.Tensor]:
    """`[G, places]` real labels, one from each of equal runs of them, and how many that is."""
    real = tf.ones_like(labels, tf.bool) if request.real is None else request.real
    offsets = jitter(dataclasses.replace(request, seed=other_seed(request.seed)), places)
    picks = pick_evenly(real, offsets, runtime)
    picked = tf.gather(tf.pad(labels, [[0, 1]], constant_values=EMPTY), picks.places)
    return picked, tf.math.count_nonzero(picks.run_lengths)
