"""One call's validated input, and the losses that can be computed from it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sampled_seq_loss.base.checks import is_integer, one_of, require_positive_int
from sampled_seq_loss.base.seeds import next_seed
from sampled_seq_loss.batch.packing import Tokens, pack, read_hidden
from sampled_seq_loss.losses.fused import fused_losses
from sampled_seq_loss.losses.objectives import Softmax
from sampled_seq_loss.projection.exact import exact_losses
from sampled_seq_loss.projection.exclusion import Exclusion, read_exclusion
from sampled_seq_loss.projection.logits import Scoring, read_scoring
from sampled_seq_loss.projection.table import Table, read_table
from sampled_seq_loss.sampling import candidates as _candidates
from sampled_seq_loss.sampling.candidates import Candidates
from sampled_seq_loss.sampling.groups import AXES, Groups, group
from sampled_seq_loss.sampling.likely import read_likely
from sampled_seq_loss.sampling.samplers import LogUniformSampler, SampleRequest


@dataclasses.dataclass(frozen=True)
class Problem:
    """Packed tokens, and how to score them."""

    tokens: Tokens
    table: Table
    scoring: Scoring
    exclusion: Exclusion | None
    ignore_class: int | None
    for_sampler: dict[str, Any]  # The fields of a `SampleRequest` that are the caller's own.

    def exact(self, wanted: Any = True) -> tf.Tensor:
        """See `exact_losses`."""
        return exact_losses(self.tokens, self.table, self.scoring, self.exclusion, wanted)

    def sampled(self, groups: Groups, candidates: Candidates, kind: type[Softmax]) -> tf.Tensor:
        """The `[N]` losses of an objective."""
        objective = kind(self.tokens, groups, candidates, self.scoring.smoothing)
        return fused_losses(self.table, self.scoring, self.exclusion, objective)

    def draw(
        self,
        num_sampled: int,
        negatives: str,
        sampler: Callable[[SampleRequest], Any] | None,
        seed: Any,
        likely: Any,
        sampled_values: Any = None,
        training: Any = True,
    ) -> tuple[Groups, Candidates]:
        """The candidates, from the arguments of `sampled_softmax_loss`."""
        if not num_sampled and likely is None:
            raise ValueError("Without `likely`, `num_sampled` must be 1 or more. Received: 0.")
        tokens, vocab_size = self.tokens, self.table.vocab_size
        groups = group(tokens, negatives)
        if sampled_values is not None:
            draw = _candidates.from_values(
                sampled_values, negatives, num_sampled, vocab_size, tokens, groups
            )
        elif num_sampled:
            request = SampleRequest(
                num_sampled=num_sampled,
                vocab_size=vocab_size,
                labels=tokens.labels,
                seed=next_seed(seed),
                num_groups=groups.count,
                groups=tokens.per_label(groups.of_token),
                streams=groups.streams,
                hidden=tokens.per_label(tokens.hidden),
                real=tokens.real_labels(),
                training=training,
                **self.for_sampler,
            )
            chosen = LogUniformSampler() if sampler is None else sampler
            draw = _candidates.from_sampler(chosen, request, tokens, groups)
        else:
            draw = _candidates.nothing(tokens, groups)
        if likely is not None:
            ids, bad = read_likely(likely, tokens, groups, negatives, vocab_size, self.ignore_class)
            draw = _candidates.with_certain(draw, ids, bad, tokens, groups)
        return groups, _candidates.merge_copies(draw, tokens, groups)


def prepare(
    labels: Any,
    hidden: Any,
    embeddings: Any,
    bias: Any,
    *,
    ignore_class: int | None,
    label_smoothing: float,
    similarity: str,
    temperature: Any,
    exclude: Any,
    several: bool = True,
    **padding: Any,
) -> Problem:
    """Validates and packs the arguments that all losses have."""
    hidden, mask = read_hidden(hidden)
    table = read_table(embeddings, bias, hidden)
    tokens = pack(
        labels,
        hidden,
        mask,
        vocab_size=table.vocab_size,
        hidden_size=table.hidden_size,
        table_dtype=table.dtype,
        ignore_class=ignore_class,
        several=several,
        **padding,
    )
    exclusion, tokens = read_exclusion(exclude, tokens, table.vocab_size, ignore_class)
    scoring = read_scoring(hidden.dtype, table.dtype, similarity, temperature, label_smoothing)
    own = {"embeddings": embeddings, "bias": bias}
    return Problem(tokens, table, scoring, exclusion, ignore_class, own)


def check_sampling(num_sampled: int, negatives: str, sampler: Any) -> None:
    """Validates the options of the draw."""
    if not is_integer(num_sampled) or num_sampled:  # `draw` judges a zero.
        require_positive_int("num_sampled", num_sampled)
    one_of("negatives", negatives, AXES)
    if sampler is not None and (isinstance(sampler, type) or not _takes_one_argument(sampler)):
        raise TypeError(
            "`sampler` must be a sampler object such as UniformSampler(), or a function of a "
            "SampleRequest. The result of TensorFlow's own samplers goes in `sampled_values`. "
            f"Received: {sampler!r}."
        )


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True
