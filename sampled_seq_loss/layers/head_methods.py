"""The head's searches and scores: each is a public function, with the head's table and options."""

from collections.abc import Callable
from typing import Any

from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    RaggedLike,
    TensorLike,
    Variable,
)
from sampled_seq_loss.batch.id_sets import with_shared_ids
from sampled_seq_loss.losses.distillation import distillation_loss
from sampled_seq_loss.losses.full import token_log_probs
from sampled_seq_loss.losses.options import LogitOptions, LossOptions
from sampled_seq_loss.losses.statistics import TokenStatistics, token_statistics
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.logits import divided
from sampled_seq_loss.projection.teachers import StoredTop, Teacher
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
    _next_seed: Callable[[], TensorLike]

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
    def token_statistics(
        self,
        labels: RaggedLike,
        hidden: RaggedLike,
        exclude: RaggedLike | None = None,
        **options: Any,
    ) -> TokenStatistics:
        """Each label's log-probability, the entropy and log Z by this layer's logits.

        Args:
            labels: `[B, T]` ids, or `[B]` for each row's last real step.
            hidden: `[B, T, H]` or `[B, H]`.
            exclude: `[K]` or `[B, K]` ids that get no probability, beside the layer's own.
            **options: Any other keyword of `token_statistics`, such as `weights`.
        """
        self._build_for(hidden)
        own = self._search_arguments(exclude, ignore_class=self._options.ignore_class)
        return token_statistics(labels, hidden, **own | options)

    @without_autograph
    def distillation_loss(
        self,
        teacher: Teacher | StoredTop,
        hidden: RaggedLike,
        exclude: RaggedLike | None = None,
        *,
        training: bool = True,
        **options: Any,
    ) -> DenseOrRagged:
        """The divergence of this layer's softmax from a teacher's.

        Args:
            teacher: A `Teacher`, such as another head's `as_teacher`, or a stored `TopK`.
            hidden: `[B, T, H]` or `[B, H]`.
            exclude: `[K]` or `[B, K]` ids that get no probability, beside the layer's own.
            training: The mode in which a `tower` runs.
            **options: Any other keyword of `distillation_loss`. With `labels`, the layer's
                `ignore_class` marks padding. A `temperature` divides the logits that the layer
                gives. It is exact unless you pass `num_sampled`.
        """
        self._build_for(hidden)
        own = self._search_arguments(exclude)
        own |= {"embeddings": self._embeddings(training), "student_temperature": own["temperature"]}
        del own["temperature"]
        if options.get("labels") is not None:
            own["ignore_class"] = self._options.ignore_class
        if options.get("num_sampled") is not None and "seed" not in options:
            own["seed"] = self._next_seed()
        return distillation_loss(teacher, hidden, **own | options)

    def as_teacher(self, hidden: RaggedLike) -> Teacher:
        """This layer's logits for `[B, T, H]` states, as `distillation_loss` takes them."""
        self._build_for(hidden)
        own = self._options
        return Teacher(
            hidden,
            self._embeddings(),
            self.bias,
            own.similarity,
            own.temperature,
            own.soft_cap,
            own.exclude,
        )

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
            own = self._options.temperature, arguments["soft_cap"]
            arguments["temperature"], arguments["soft_cap"] = divided(*own, options["temperature"])
        return decode(step, start_ids, state, **arguments)

    def _search_arguments(self, exclude: RaggedLike | None, **further: object) -> dict[str, Any]:
        own = self._options.keywords(LogitOptions) | further
        own["exclude"] = with_shared_ids("exclude", exclude, self._options.exclude or ())
        return own | {"embeddings": self._embeddings(), "bias": self.bias}
