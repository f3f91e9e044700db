"""The output layer's arguments, validated: alone for a search, and with a batch for a loss."""

import dataclasses

import tensorflow as tf

from sampled_seq_loss.base.devices import on_device
from sampled_seq_loss.base.gradients import placed
from sampled_seq_loss.base.indexing import starts_run
from sampled_seq_loss.base.names import LOSS_NAMES, ArgumentNames
from sampled_seq_loss.base.runtime import Runtime, current_runtime
from sampled_seq_loss.base.types import DenseOrRagged, RaggedLike, ScalarLike, Similarity, TableLike
from sampled_seq_loss.batch.last_steps import states_of_labels
from sampled_seq_loss.batch.packing import Classes, pack
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import BlockSize, Walk, fastest_block_size
from sampled_seq_loss.projection.computed import ComputedTable, Embeddings, read_computed_table
from sampled_seq_loss.projection.exclusion import Exclusion, TokenExclusion, read_exclusion
from sampled_seq_loss.projection.logits import Scorer, divided, read_scorer
from sampled_seq_loss.projection.spans import ListedSpan, Span
from sampled_seq_loss.projection.table import Table, first_ids, pieces, read_stored_table, rows_at


@dataclasses.dataclass(frozen=True)
class OutputLayer:
    """The arguments that say how logits are made, as the caller passed them.

    None has a default, so that an entry point cannot forget a new one.
    """

    embeddings: Embeddings
    bias: TableLike | None
    similarity: Similarity
    temperature: ScalarLike
    soft_cap: float | None

    def divided(self, divisor: ScalarLike) -> "OutputLayer":
        """The layer whose logits are these over `divisor`."""
        temperature, cap = divided(self.temperature, self.soft_cap, divisor)
        return dataclasses.replace(self, temperature=temperature, soft_cap=cap)


@dataclasses.dataclass(frozen=True)
class Projection:
    """A validated `OutputLayer`."""

    given: OutputLayer
    table: Table
    scorer: Scorer
    runtime: Runtime
    exclusion: TokenExclusion | None = None

    def offsets(self) -> tf.Tensor:
        """Those of all V classes."""
        return self.scorer.offsets(self.table.bias.whole(self.scorer.dtype))

    def spans(self, dropped: Exclusion | None = None) -> list[Span]:
        """All classes, a span for each shard. `dropped` has some that no query may pick."""
        spans, shards = [], self.table.shards
        for shard, first, device in zip(shards, first_ids(shards), self.table.devices, strict=True):
            size = int(shard.shape[0])
            offsets = self.offsets_on(device, first, size)
            with on_device(device):
                flags = None if dropped is None else dropped.mask(first, size)
                spans.append(Span(tf.convert_to_tensor(shard), offsets, first, flags, device))
        return spans

    def offsets_on(self, device: str, first: int, size: int) -> tf.Tensor:
        """Those of `size` ids from `first` on."""
        bias = pieces(self.table.bias, first, size)

        def offsets(*inputs: tf.Tensor) -> tf.Tensor:
            whole = tf.cast(tf.concat(inputs[: len(bias)], 0), self.scorer.dtype)
            return dataclasses.replace(self.scorer, temperature=inputs[-1]).offsets(whole)

        if not bias:
            with on_device(device):
                return tf.zeros([size], self.scorer.dtype)
        given = self.scorer.temperature
        return placed(
            device, offsets, *bias, tf.ones([], self.scorer.dtype) if given is None else given
        )

    def read_once(self) -> "Projection":
        """For a caller that needs all rows, and some of them by their ids."""
        return dataclasses.replace(self, table=self.table.in_tensors())

    def of_tokens(self, start: tf.Tensor, stop: tf.Tensor) -> "Projection":
        """For a range of the tokens."""
        if self.exclusion is None or (sets := self.exclusion.set_of_query) is None:
            return self
        exclusion = dataclasses.replace(self.exclusion, set_of_query=sets[start:stop])
        return dataclasses.replace(self, exclusion=exclusion)

    def for_scores(self) -> "Projection":
        """Gives the same logits with and without a tape, as ratios of probabilities need."""
        return dataclasses.replace(self, scorer=dataclasses.replace(self.scorer, rounds=False))

    def for_ranking(self) -> "Projection":
        """Gives logits in the same order, but before the cap, which rounds large ones to ties."""
        return dataclasses.replace(self, scorer=dataclasses.replace(self.scorer, soft_cap=None))

    def listed(self, ids: tf.Tensor) -> list[ListedSpan]:
        """The classes among `ids`, each once: a span on each shard's device, or else one.

        Their rows have a sparse gradient. The table must have been `read_once`.
        """
        table, runtime, dtype = self.table, self.runtime, self.scorer.dtype
        with runtime.on_host():
            ids = tf.sort(runtime.distinct(ids)[0])
        offsets = self.scorer.offsets(table.bias.read(ids, dtype))
        if not any(table.devices):
            rows, _ = table.read(ids, dtype)
            return [ListedSpan(rows, offsets, dropped=~starts_run(ids), ids=ids, runtime=runtime)]

        def on_shard(shard: tf.Tensor, first: int, device: str) -> ListedSpan:
            """It ends in a class that is dropped, so that it is never empty."""
            with runtime.on_host():
                low, high = tf.unstack(tf.searchsorted(ids, [first, first + shard.shape[0]]), 2)
                own = ids[low:high]
                listed = tf.pad(own, [[0, 1]], constant_values=table.vocab_size)
            rows = placed(
                device, lambda x: tf.pad(rows_at(x, own - first), [[0, 1], [0, 0]]), shard
            )
            own_offsets, is_spare = tf.pad(offsets[low:high], [[0, 1]]), listed >= table.vocab_size
            return ListedSpan(
                rows, own_offsets, dropped=is_spare, device=device, ids=listed, runtime=runtime
            )

        return [*map(on_shard, table.shards, first_ids(table.shards), table.devices)]

    def walk(
        self,
        span: Span,
        queries: tf.Tensor,
        block_size: BlockSize | None = None,
        near: tf.Tensor | None = None,
        labels: tf.Tensor | None = None,
    ) -> Walk:
        """The tokens' pass over a span."""
        exclusions = [] if self.exclusion is None else [self.exclusion]
        block_size = block_size or fastest_block_size(self.runtime, self.table.hidden_size)
        return Walk(span, queries, self.scorer, exclusions, block_size, near=near, labels=labels)


def read_projection(
    layer: OutputLayer, hidden: DenseOrRagged, names: ArgumentNames = LOSS_NAMES
) -> Projection:
    """Validates `layer`, against the shape and type of `hidden` too."""
    runtime = current_runtime()
    if isinstance(layer.embeddings, ComputedTable):
        table = read_computed_table(layer.embeddings, layer.bias, hidden, runtime, names)
    else:
        table = read_stored_table(layer.embeddings, layer.bias, hidden.shape, runtime, names)
    scorer = read_scorer(
        layer.similarity, layer.temperature, layer.soft_cap, hidden.dtype, table.dtype, runtime
    )
    return Projection(layer, table, scorer, runtime)


def pack_inputs(
    labels: RaggedLike,
    hidden: RaggedLike,
    layer: OutputLayer,
    padding: Padding,
    exclude: RaggedLike | None,
    names: ArgumentNames = LOSS_NAMES,
    *,
    several: bool = True,
) -> tuple[Tokens, Projection]:
    """The packed tokens of a batch, and the projection that scores them."""
    states = read_states(hidden, names)
    projection = read_projection(layer, states.values, names)
    states = states_of_labels(labels, states, padding, names)
    table = projection.table
    classes = Classes(table.vocab_size, table.hidden_size, table.dtype)
    tokens = pack(labels, states, classes, padding, names, several=several)
    if exclude is None:
        return tokens, projection
    exclusion, tokens = read_exclusion(exclude, tokens, table.vocab_size)
    return tokens, dataclasses.replace(projection, exclusion=exclusion)
