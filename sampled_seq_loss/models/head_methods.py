"""The head's searches and scores: each is a public function, with the head's table and options."""

from collections.abc import Callable
from typing import Any

from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    RaggedLike,
    Similarity,
    TensorLike,
    Variable,
)
from sampled_seq_loss.batch.id_sets import with_shared_ids
from sampled_seq_loss.losses.full import token_log_probs
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.search.decoding import Decoded, decode
from sampled_seq_loss.search.ranks import label_ranks
from sampled_seq_loss.search.stepping import State, Step
from sampled_seq_loss.search.top_classes import TopK, top_k


class HeadMethods:
    """A part of `SampledSoftmax`, which provides these attributes."""

    built: bool
    bias: Variable  # Or None.
    similarity: Similarity
    temperature: float
    soft_cap: float | None
    exclude: tuple[int, ...] | None
    ignore_class: int | None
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
        own = self._search_arguments(exclude, ignore_class=self.ignore_class)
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
        own = self._search_arguments(exclude, ignore_class=self.ignore_class)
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
                `beam_width`. A `temperature` takes the place of the layer's.
        """
        if not self.built:
            raise ValueError("`decode` needs a built layer. Received: one that was never called.")
        return decode(step, start_ids, state, **self._search_arguments(exclude) | options)

    def _search_arguments(self, exclude: RaggedLike | None, **further: object) -> dict[str, Any]:
        return further | {
            "embeddings": self._embeddings(),
            "bias": self.bias,
            "similarity": self.similarity,
            "temperature": self.temperature,
            "soft_cap": self.soft_cap,
            "exclude": with_shared_ids("exclude", exclude, self.exclude or ()),
        }
