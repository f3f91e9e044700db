"""From the sampling arguments of a loss to its candidates."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import get_args

from sampled_seq_loss.base.checks import is_integer, one_of, require_positive_int
from sampled_seq_loss.base.seeds import next_seed
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Flag, Negatives, RaggedLike, SeedLike, Size
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.sampling.candidates import Candidates, merge_copies
from sampled_seq_loss.sampling.groups import Groups, group
from sampled_seq_loss.sampling.guided import GuidedSampler, refuse_options
from sampled_seq_loss.sampling.likely import with_likely
from sampled_seq_loss.sampling.request import Sampler, SampleRequest
from sampled_seq_loss.sampling.scouts import scouted_draw
from sampled_seq_loss.sampling.sizes import MOST_EXACT_CLASSES, default_size, guided_size
from sampled_seq_loss.sampling.valid_draws import empty_draw, from_sampler, from_values


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The arguments of a loss that choose its candidates, as the caller passed them."""

    num_sampled: int | None
    sampler: Sampler | None = None
    negatives: Negatives = "batch"
    seed: SeedLike | None = None
    sampled_values: Sequence[RaggedLike] | None = None
    likely: RaggedLike | None = None

    def __post_init__(self) -> None:
        _check_draw(self.num_sampled, self.negatives, self.sampler)
        if self.sampler is not None and self.sampled_values is not None:
            raise ValueError("Pass either `sampler` or `sampled_values`. Received: both.")
        if self.num_sampled is None and self.sampled_values is not None:
            raise ValueError(
                "With `sampled_values`, `num_sampled` must be their number of ids. Received: None."
            )
        if self.is_guided:
            refuse_options(
                {
                    f"negatives={self.negatives!r}": self.negatives != "batch",
                    "num_sampled=0": self.num_sampled == 0,
                    "`likely`": self.likely is not None,
                }
            )

    @property
    def is_guided(self) -> bool:
        """Whether the estimator scores all classes first, and draws only for the gradient."""
        return isinstance(self.sampler, GuidedSampler)

    def is_exact(self, vocab_size: int) -> bool:
        """Whether the full softmax takes the sample's place."""
        return vocab_size <= (MOST_EXACT_CLASSES if self.num_sampled is None else self.num_sampled)

    def size(self, vocab_size: int, tokens: Tokens) -> Size:
        """S. Only that of a guided sample may be a tensor."""
        if self.num_sampled is not None:
            return int(self.num_sampled)
        if self.is_exact(vocab_size):
            return vocab_size
        if self.is_guided:
            return guided_size(vocab_size, size_of(tokens.rows, 0))
        return default_size(vocab_size, self.negatives)


def draw(tokens: Tokens, projection: Projection, sampling: Sampling, training: Flag) -> Candidates:
    """The classes that each token's label is scored against."""
    vocab_size = projection.table.vocab_size
    size = int(sampling.size(vocab_size, tokens))
    if not size and sampling.likely is None:
        raise ValueError("Without `likely`, `num_sampled` must be 1 or more. Received: 0.")
    with tokens.runtime.on_host():
        groups = group(tokens, sampling.negatives)
    if sampling.sampled_values is not None:
        drawn = from_values(sampling.sampled_values, size, vocab_size, tokens, groups)
    elif size:
        request = _request(size, tokens, projection, groups, sampling.seed, training)
        if sampling.sampler is None:
            drawn = scouted_draw(request, tokens, projection)
        else:
            drawn = from_sampler(sampling.sampler, request, tokens, groups)
    else:
        drawn = empty_draw(tokens, groups)
    with tokens.runtime.on_host():
        if sampling.likely is not None:
            drawn = with_likely(drawn, sampling.likely, vocab_size, tokens, groups)
        return merge_copies(drawn, tokens, groups)


def _check_draw(num_sampled: int | None, negatives: Negatives, sampler: Sampler | None) -> None:
    is_zero = is_integer(num_sampled) and num_sampled == 0  # `draw` judges that.
    if num_sampled is not None and not is_zero:
        require_positive_int("num_sampled", num_sampled)
    one_of("negatives", negatives, get_args(Negatives))
    if sampler is not None and (isinstance(sampler, type) or not _takes_one_argument(sampler)):
        raise TypeError(
            "`sampler` must be a sampler object such as UniformSampler(), or a function of a "
            "SampleRequest. The result of TensorFlow's own samplers goes in `sampled_values`. "
            f"Received: {sampler!r}."
        )


def _request(
    size: int,
    tokens: Tokens,
    projection: Projection,
    groups: Groups,
    seed: SeedLike | None,
    training: Flag,
) -> SampleRequest:
    return SampleRequest(
        num_sampled=size,
        vocab_size=projection.table.vocab_size,
        labels=tokens.labels,
        seed=next_seed(seed),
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
