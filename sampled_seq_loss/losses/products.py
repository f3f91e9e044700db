"""Each token's dot products with its group's candidates, and their gradients."""

from collections.abc import Callable

import tensorflow as tf

from sampled_seq_loss.base.indexing import after_zeros
from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.base.types import Size
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.sampling.groups import Groups

# Candidates' rows are gathered for a few tiles at a time, as all would take G * S * H numbers.
# On the CPU a chunk should stay in the cache; elsewhere few, large products are best.
_CHUNK_NUMBERS, _LARGE_CHUNK_NUMBERS = 2**20, 2**27

_LoopValues = tuple[tf.Tensor | tf.TensorArray, ...]
Backward = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def read_rows(
    projection: Projection, ids: tf.Tensor, tokens: Tokens
) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows and biases of distinct `ids`. Reading each once puts it once in the gradient."""
    with tf.control_dependencies([tokens.hidden]):  # See `Runtime.allow_shared_reads`.
        return projection.table.read(ids, projection.scorer.dtype)


def candidate_products(
    projection: Projection,
    groups: Groups,
    queries: tf.Tensor,
    keys: tf.Tensor,
    drawn_at: tf.Tensor,
    near: tf.Tensor | None,
) -> tuple[tf.Tensor, Backward]:
    """`queries[n] . keys[drawn_at[group of n, s]]` as `[N, S]`.

    Also returns the function from that result's gradient to those of `queries` and `keys`. For
    `near` see `Scorer.products_near`.
    """
    if groups.slots is not None:
        chunks = _Chunks(projection, groups, queries, keys, drawn_at)
        return chunks.forward(), chunks.backward
    scorer, compiled = projection.scorer, projection.runtime.compiled
    # Outside XLA a single draw has no copies and its rows were read first, so they lead `keys`.
    if compiled:
        drawn = tf.gather(keys, drawn_at[0])
    else:
        drawn, others = tf.split(keys, [tf.size(drawn_at), -1])

    def backward(d_products: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        d_queries, d_drawn = scorer.backpropagate(d_products, queries, drawn)
        if compiled:
            return d_queries, tf.scatter_nd(drawn_at[0, :, None], d_drawn, tf.shape(keys))
        return d_queries, tf.concat([d_drawn, tf.zeros_like(others)], 0)

    return scorer.products_near(queries, drawn, near), backward


class _Chunks:
    """The tiles of many groups, in equal chunks that each take one batched product."""

    def __init__(
        self,
        projection: Projection,
        groups: Groups,
        queries: tf.Tensor,
        keys: tf.Tensor,
        drawn_at: tf.Tensor,
    ) -> None:
        self.scorer, self.runtime = projection.scorer, projection.runtime
        self.slots, self.keys = groups.slots, keys
        self.queries = after_zeros(queries)
        self.num_sampled, self.hidden_size = size_of(drawn_at, 1), int(keys.shape[1])
        numbers = _LARGE_CHUNK_NUMBERS if self.runtime.prefers_large_ops else _CHUNK_NUMBERS
        if tf.executing_eagerly():
            # Eagerly, every chunk copies the keys' gradient; larger chunks keep that linear.
            numbers = max(numbers, keys.shape.num_elements())
        most = tf.maximum(min(numbers // self.hidden_size, tf.int32.max) // self.num_sampled, 1)
        num_tiles = tf.size(groups.of_tile)
        self.count = tf.maximum((num_tiles + most - 1) // most, 1)
        size = (num_tiles + self.count - 1) // self.count

        def in_chunks(tiles: tf.Tensor, columns: Size) -> tf.Tensor:
            filled_up = tf.pad(tiles, [[0, self.count * size - num_tiles], [0, 0]])
            return tf.reshape(filled_up, [self.count, size, columns])

        self.drawn_at = in_chunks(groups.per_tile(drawn_at), self.num_sampled)
        self.token_at = in_chunks(groups.tile(tf.range(tf.size(groups.of_token)) + 1), groups.width)

    def forward(self) -> tf.Tensor:
        def step(chunk: tf.Tensor, products: tf.TensorArray) -> _LoopValues:
            queries, drawn = self._operands(chunk)
            # The CPU's batched product is three times slower with `transpose_b`.
            flipped = self.scorer.product(drawn, tf.linalg.matrix_transpose(queries))
            return chunk + 1, products.write(chunk, tf.linalg.matrix_transpose(flipped))

        (products,) = self._loop(step)
        products = self._per_token(products, self.num_sampled)
        # See `opaque_gradient`.
        return tf.stop_gradient(products) if self.runtime.compiled else products

    def backward(self, d_products: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        d_products = after_zeros(d_products)

        def step(chunk: tf.Tensor, d_queries: tf.TensorArray, d_keys: tf.Tensor) -> _LoopValues:
            d_chunk = tf.gather(d_products, self.token_at[chunk])
            more_d_queries, d_drawn = self.scorer.backpropagate(d_chunk, *self._operands(chunk))
            d_keys = self.runtime.add_at(d_keys, self.drawn_at[chunk][..., None], d_drawn)
            return chunk + 1, d_queries.write(chunk, more_d_queries), d_keys

        d_queries, d_keys = self._loop(step, tf.zeros_like(self.keys))
        return self._per_token(d_queries, self.hidden_size), d_keys

    def _operands(self, chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        queries = tf.gather(self.queries, self.token_at[chunk])
        return queries, tf.gather(self.keys, self.drawn_at[chunk])

    def _loop(self, step: Callable[..., _LoopValues], *sums: tf.Tensor) -> _LoopValues:
        start = (0, tf.TensorArray(self.keys.dtype, self.count), *sums)
        return tf.while_loop(lambda i, *_: i < self.count, step, start, parallel_iterations=2)[1:]

    def _per_token(self, chunks: tf.TensorArray, columns: Size) -> tf.Tensor:
        return tf.gather(tf.reshape(chunks.stack(), [-1, columns]), self.slots)
