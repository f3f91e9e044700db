"""From the sampling arguments of a loss to its candidates."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import get_args

from sampled_seq_loss.base.checks import is_integer, one_of, require_positive_int
from sampled_seq_loss.base.seeds import next_seed
from sampled_seq_loss.base.types import Flag, Negatives, RaggedLike, SeedLike
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.sampling.candidates import Candidates, merge_copies
from sampled_seq_loss.sampling.groups import Groups, group
from sampled_seq_loss.sampling.guided import GuidedSampler, refuse_options
from sampled_seq_loss.sampling.likely import with_likely
from sampled_seq_loss.sampling.request import Sampler, SampleRequest
from sampled_seq_loss.sampling.samplers import LogUniformSampler
from sampled_seq_loss.sampling.valid_draws import empty_draw, from_sampler, from_values


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The arguments of a loss that choose its candidates, as the caller passed them."""

    num_sampled: int
    sampler: Sampler | None = None
    negatives: Negatives = "batch"
    seed: SeedLike | None = None
    sampled_values: Sequence[RaggedLike] | None = None
    likely: RaggedLike | None = None

    def __post_init__(self) -> None:
        check_sampling(self.num_sampled, self.negatives, self.sampler)
        if self.sampler is not None and self.sampled_values is not None:
            raise ValueError("Pass either `sampler` or `sampled_values`. Received: both.")
        if isinstance(self.sampler, GuidedSampler):
            refuse_options({"`likely`": self.likely is not None})


def draw(tokens: Tokens, projection: Projection, sampling: Sampling, training: Flag) -> Candidates:
    """The classes that each token's label is scored against."""
    size, vocab_size = int(sampling.num_sampled), projection.table.vocab_size
    if not size and sampling.likely is None:
        raise ValueError("Without `likely`, `num_sampled` must be 1 or more. Received: 0.")
    with tokens.runtime.on_host():
        groups = group(tokens, sampling.negatives)
    if sampling.sampled_values is not None:
        drawn = from_values(sampling.sampled_values, size, vocab_size, tokens, groups)
    elif size:
        sampler = LogUniformSampler() if sampling.sampler is None else sampling.sampler
        request = _request(tokens, projection, groups, sampling, training)
        drawn = from_sampler(sampler, request, tokens, groups)
    else:
        drawn = empty_draw(tokens, groups)
    with tokens.runtime.on_host():
        if sampling.likely is not None:
            drawn = with_likely(drawn, sampling.likely, vocab_size, tokens, groups)
        return merge_copies(drawn, tokens, groups)


def check_sampling(num_sampled: int, negatives: Negatives, sampler: Sampler | None) -> None:
    """Validates the options of the draw."""
    if not is_integer(num_sampled) or num_sampled:  # `draw` judges a zero.
        require_positive_int("num_sampled", num_sampled)
    one_of("negatives", negatives, get_args(Negatives))
    if isinstance(sampler, GuidedSampler):
        refuse_options(
            {f"negatives={negatives!r}": negatives != "batch", "num_sampled=0": not num_sampled}
        )
    if sampler is not None and (isinstance(sampler, type) or not _takes_one_argument(sampler)):
        raise TypeError(
            "`sampler` must be a sampler object such as UniformSampler(), or a function of a "
            "SampleRequest. The result of TensorFlow's own samplers goes in `sampled_values`. "
            f"Received: {sampler!r}."
        )


def _request(
    tokens: Tokens, projection: Projection, groups: Groups, sampling: Sampling, training: Flag
) -> SampleRequest:
    return SampleRequest(
        num_sampled=int(sampling.num_sampled),
        vocab_size=projection.table.vocab_size,
        labels=tokens.labels,
        seed=next_seed(sampling.seed),
        num_groups=groups.count,
        groups=tokens.per_label(groups.of_token),
        streams=groups.streams,
        hidden=tokens.per_label(tokens.hidden),
        real=tokens.real_labels(),
        embeddings=projection.given.embeddings,
        bias=projection.given.bias,
        training=training,
    )


def _takes_one_argument(sampler: Sampler) -> bool:
    try:
        inspect.signature(sampler).bind(None)
    except TypeError:
        return False
    return True
