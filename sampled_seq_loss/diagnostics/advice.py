"""What `sampling_report` advises, in words."""

import math
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

# From this cosine on, the models in docs/quality.md end within about 1% of the full softmax.
_GOOD_COSINE = 0.97
# The least share of the expected distinct labels that passes for independent.
_LEAST_VARIETY = 0.8

ADVICE_ON_GUIDED = (
    "A guided gradient has no bias, so a cosine below 1 is noise that later steps average out. "
    "A sample of up to a twentieth of V adds little to the time of a step."
)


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
