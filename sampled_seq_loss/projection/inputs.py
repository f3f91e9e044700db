"""The output layer's arguments, validated: alone for a search, and with a batch for a loss."""

import dataclasses

import tensorflow as tf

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
from sampled_seq_loss.projection.exclusion import TokenExclusion, read_exclusion
from sampled_seq_loss.projection.logits import Scorer, read_scorer
from sampled_seq_loss.projection.spans import ListedSpan, Span
from sampled_seq_loss.projection.table import Table, first_ids, read_stored_table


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
        return self.scorer.offsets(self.table.whole_bias(self.scorer.dtype))

    def spans(self, dropped: tf.Tensor | None = None) -> list[Span]:
        """All classes, a span for each shard. `dropped` flags some of the V for all queries."""
        spans, shards, offsets = [], self.table.shards, self.offsets()
        for shard, first in zip(shards, first_ids(shards), strict=True):
            own = slice(first, first + int(shard.shape[0]))
            flags = None if dropped is None else dropped[own]
            spans.append(Span(tf.convert_to_tensor(shard), offsets[own], first, flags))
        return spans

    def read_once(self) -> "Projection":
        """For a caller that needs all rows, and some of them by their ids."""
        return dataclasses.replace(self, table=self.table.in_tensors())

    def for_ranking(self) -> "Projection":
        """Gives logits in the same order, but before the cap, which rounds large ones to ties."""
        return dataclasses.replace(self, scorer=dataclasses.replace(self.scorer, soft_cap=None))

    def listed(self, ids: tf.Tensor) -> ListedSpan:
        """The classes among `ids`, each once. Their rows have a sparse gradient."""
        with self.runtime.on_host():
            ids = tf.sort(self.runtime.distinct(ids)[0])
        rows, bias = self.table.read(ids, self.scorer.dtype)
        offsets, is_copy = self.scorer.offsets(bias), ~starts_run(ids)
        return ListedSpan(rows, offsets, dropped=is_copy, ids=ids, runtime=self.runtime)

    def walk(self, span: Span, queries: tf.Tensor, block_size: BlockSize | None = None) -> Walk:
        """The tokens' pass over a span."""
        exclusions = [] if self.exclusion is None else [self.exclusion]
        block_size = block_size or fastest_block_size(self.runtime, self.table.hidden_size)
        return Walk(span, queries, self.scorer, exclusions, block_size)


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
