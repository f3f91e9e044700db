"""What `sampling_report` and `fit` advise, in words."""

import math
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

# From this cosine on, the models in docs/quality.md end within about 1% of the full softmax.
_GOOD_COSINE = 0.97
# An id is misplaced if it comes this often, and this many times as often as any sorted id could.
_LEAST_COUNT, _EXCESS = 3, 10
# Low ids are drawn often in any order, and many vocabularies reserve some.
_HARMLESS_IDS = 256
# A text dwells on a few rare words, so some misplaced labels are normal: from each number of
# labels on, this share.
_MISPLACED_SHARES = {0: 0.2, 1024: 0.1, 8192: 0.05}
# The mean of log(V / id) is 1 for uniform labels, and 2 for a sorted catalogue with a flat tail.
_LEAST_DEPTH = 1.8
# The least share of the expected distinct labels that passes for independent.
_LEAST_VARIETY = 0.8

ADVICE_ON_GUIDED = (
    "A guided gradient has no bias, so a cosine below 1 is noise that later steps average out. "
    "A sample of up to a twentieth of V adds little to the time of a step."
)


def advise_on_ids(labels: npt.NDArray[np.integer], vocab_size: int) -> list[str]:
    """A warning if the labels do not suit the log-uniform sampler."""
    evidence = describe_unsorted(labels, vocab_size)
    if evidence is None:
        return []
    return [
        f"{evidence} The default sampler seldom draws high ids. Pass "
        "sampler=UnigramSampler(counts), with counts from count_labels, or sort the vocabulary "
        "from most to least frequent."
    ]


def describe_unsorted(labels: npt.NDArray[np.integer], vocab_size: int) -> str | None:
    """What shows that low ids are not the frequent ones, or None if nothing does."""
    ids, counts = np.unique(labels, return_counts=True)
    # In sorted order, id k has at most 1 / (k + 1) of the labels.
    misplaced = (counts >= _LEAST_COUNT) & (counts > _EXCESS * len(labels) / (ids + 1.0))
    misplaced &= ids >= min(_HARMLESS_IDS, vocab_size // 10)
    normal_share = min(share for least, share in _MISPLACED_SHARES.items() if len(labels) >= least)
    if counts[misplaced].sum() > normal_share * len(labels):
        worst = np.argmax(counts * misplaced)
        return (
            f"The ids are not sorted by frequency: id {ids[worst]} is "
            f"{counts[worst] / len(labels):.0%} of the labels."
        )
    # A table may have many more rows than there are classes in use.
    in_use = ids[-1] + 1 if ids[-1] >= 2 * _HARMLESS_IDS else vocab_size
    depths = np.log(in_use / (labels + 0.5))
    highest_mean = depths.mean() + 3 * depths.std() / math.sqrt(len(labels))
    if len(labels) > _LEAST_COUNT and highest_mean < _LEAST_DEPTH:
        return (
            "The ids are not sorted by frequency, or all are about equally frequent: the median "
            f"label is {np.median(labels):.0f}, and the highest {ids[-1]}."
        )
    return None


def advise_on_bursts(labels: npt.NDArray[np.integer], counts: npt.NDArray[np.float64]) -> list[str]:
    """A warning if the labels repeat more than `InBatchSampler`'s correction allows for."""
    chances = 1 - (1 - counts / counts.sum()) ** len(labels)
    found, expected = len(np.unique(labels)), chances.sum()
    # The number of distinct ids varies by less than the root of its mean.
    if found >= min(_LEAST_VARIETY * expected, expected - 3 * math.sqrt(expected)):
        return []
    return [
        f"The labels come in bursts: the batch has {found} distinct ids, where independent labels "
        f"would give {expected:.0f}. InBatchSampler then underestimates the other classes' mass by "
        "about that ratio. Shuffle single events into the batches, or use UnigramSampler."
    ]


def advise_on_size(cosines: Mapping[int, float], vocab_size: int) -> list[str]:
    """Which of the ascending sizes to use, given the cosine of each one's gradient."""
    poor = [size for size, cosine in cosines.items() if cosine < _GOOD_COSINE]
    enough = next((size for size in cosines if size > max(poor, default=-1)), None)
    if enough is not None and enough < vocab_size:
        return [
            f"num_sampled={enough} is enough for this batch: its gradient is close to the exact "
            f"one (a hidden cosine of {_GOOD_COSINE} or more).",
            "A model needs more samples as it learns, so check again late in training.",
        ]
    if not poor:
        return [f"With V={vocab_size}, each of these sizes is the full softmax."]
    return [
        f"Even num_sampled={poor[-1]} gives a gradient far from the exact one (a hidden cosine "
        f"below {_GOOD_COSINE}), so the model may end worse than with the full softmax. Draw more "
        "samples, from a sampler that reaches every class, or list more of the classes that the "
        "input makes likely in `likely`."
    ]
