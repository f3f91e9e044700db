"""The head's searches and scores: each is a public function, with the head's table and options."""

from collections.abc import Callable
from typing import Any

from sampled_seq_loss.base.checks import as_tensor, is_number
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    RaggedLike,
    ScalarLike,
    TensorLike,
    Variable,
)
from sampled_seq_loss.batch.id_sets import with_shared_ids
from sampled_seq_loss.losses.full import token_log_probs
from sampled_seq_loss.losses.options import LogitOptions, LossOptions
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.logits import check_logit_options
from sampled_seq_loss.search.decoding import Decoded, decode
from sampled_seq_loss.search.ranks import label_ranks
from sampled_seq_loss.search.stepping import State, Step
from sampled_seq_loss.search.top_classes import TopK, top_k


class HeadMethods:
    """A part of `SampledSoftmax`, which provides these attributes."""

    built: bool
    bias: Variable  # Or None.
    _options: LossOptions
    _embeddings: Callable[..., Embeddings]
    _build_for: Callable[..., None]

    @without_autograph
    def top_k(
        self, hidden: RaggedLike, k: int = 10, exclude: RaggedLike | None = None, **options: Any
    ) -> TopK:
        """The `k` classes with the highest of this layer's logits, without holding them all.

        Args:
            hidden: `[B, H]`, or `[B, T, H]` for a result at every step.
            k: How many classes, from 1 to V.
            exclude: `[K]` or `[B, K]` ids to leave out, beside the layer's own. -1 is filling.
            **options: Any other keyword of `top_k`, such as `shortlist`.

        Returns:
            `(values, indices)`, each `[B, k]` or `[B, T, k]`, best first.
        """
        self._build_for(hidden)
        return top_k(hidden, k=k, **self._search_arguments(exclude) | options)

    @without_autograph
    def ranks(
        self,
        labels: RaggedLike,
        hidden: RaggedLike,
        exclude: RaggedLike | None = None,
        **options: Any,
    ) -> DenseOrRagged:
        """Each label's rank by this layer's logits, from 1, with infinity at padding.

        Args:
            labels: `[B, T]` ids, or `[B]` for each row's last real step.
            hidden: `[B, T, H]` or `[B, H]`.
            exclude: `[K]` or `[B, K]` ids to leave out, beside the layer's own. -1 is filling.
            **options: Any other keyword of `label_ranks`, such as `weights`.
        """
        self._build_for(hidden)
        own = self._search_arguments(exclude, ignore_class=self._options.ignore_class)
        return label_ranks(labels, hidden, **own | options)

    @without_autograph
    def log_probs(
        self,
        labels: RaggedLike,
        hidden: RaggedLike,
        exclude: RaggedLike | None = None,
        **options: Any,
    ) -> DenseOrRagged:
        """The exact log of each label's probability by this layer's logits, with 0 at padding.

        Args:
            labels: `[B, T]` ids, or `[B]` for each row's last real step.
            hidden: `[B, T, H]` or `[B, H]`.
            exclude: `[K]` or `[B, K]` ids that get no probability, beside the layer's own.
            **options: Any other keyword of `token_log_probs`, such as `weights`.
        """
        self._build_for(hidden)
        own = self._search_arguments(exclude, ignore_class=self._options.ignore_class)
        return token_log_probs(labels, hidden, **own | options)

    @without_autograph
    def decode(
        self,
        step: Step[State],
        start_ids: TensorLike,
        state: State,
        *,
        exclude: RaggedLike | None = None,
        **options: Any,
    ) -> Decoded:
        """Generates a sequence for each start id, from this layer's logits.

        Args:
            step: `step(ids, state)` returns `(hidden, state)`, for `[N]` ids and `[N, H]` states.
            start_ids: `[B]`, the first input of `step`.
            state: The first state: any nested structure of tensors and None.
            exclude: `[K]` or `[B, K]` ids never to pick, beside the layer's own. -1 is filling.
            **options: `max_length`, and any other keyword of `decode`, such as `end_id` and
                `beam_width`. A `temperature` divides the logits that the layer gives.
        """
        if not self.built:
            raise ValueError("`decode` needs a built layer. Received: one that was never called.")
        arguments = self._search_arguments(exclude) | options
        if "temperature" in options:
            arguments |= _divided(self._options, options["temperature"], arguments["soft_cap"])
        return decode(step, start_ids, state, **arguments)

    def _search_arguments(self, exclude: RaggedLike | None, **further: object) -> dict[str, Any]:
        own = self._options.keywords(LogitOptions) | further
        own["exclude"] = with_shared_ids("exclude", exclude, self._options.exclude or ())
        return own | {"embeddings": self._embeddings(), "bias": self.bias}


def _divided(own: LossOptions, divisor: ScalarLike, cap: float | None) -> dict[str, object]:
    """The options whose logits are those of `own` over `divisor`."""
    check_logit_options(own.similarity, divisor, cap)
    if is_number(divisor):
        return {"temperature": own.temperature * divisor, "soft_cap": cap and cap / divisor}
    if cap is not None:
        raise TypeError(
            f"With a `soft_cap`, `temperature` must be a number. Received: {divisor!r}."
        )
    return {"temperature": own.temperature * as_tensor("temperature", divisor)}
