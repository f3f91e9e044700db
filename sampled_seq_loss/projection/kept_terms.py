"""All gradients in three products, as for dense logits, in a bounded amount of memory.

A chunk of tokens goes forward, keeps its terms of Z, and goes backward at once. So the gradient of
the losses must be known in advance, as it is up to a factor when they are summed.
"""

import tensorflow as tf

from sampled_seq_loss.base.tensors import size_of
from sampled_seq_loss.projection.blocks import Block, Walk, fastest_block_size
from sampled_seq_loss.projection.collectors import Collected, Collector, accumulator_for
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.softmax import Gradients, Needs, Softmax, Terms
from sampled_seq_loss.projection.spans import Span

_KEPT_BYTES = 180 * 2**20
# Each chunk adds into the whole gradient of the table, and each term is stored and read. With
# fewer tokens in a chunk, or narrower rows, computing the logits again is faster.
_LEAST_TOKENS, _LEAST_HIDDEN_SIZE = 256, 128

_Kept = tuple[tf.TensorArray, tf.TensorArray]  # Each block's terms, and their peaks.


def keeping_pays(projection: Projection) -> bool:
    """Whether this way is possible and faster. On a GPU, products are cheap beside memory."""
    return (
        list(projection.table.devices) == [""]
        and projection.scorer.is_linear
        and projection.table.hidden_size >= _LEAST_HIDDEN_SIZE
        and _most_tokens(projection) >= _LEAST_TOKENS
        and not projection.runtime.prefers_large_ops
    )


def forward_and_backward(
    softmax: Softmax, span: Span, d_losses: tf.Tensor
) -> tuple[tf.Tensor, Gradients]:
    """The `[N]` losses, and the gradients for `d_losses`."""
    projection, num_tokens = softmax.projection, size_of(softmax.queries, 0)
    count = tf.maximum(num_tokens - 1, 0) // _most_tokens(projection) + 1
    size = (num_tokens + count - 1) // count
    # All chunks have the same blocks, so that their gradients line up.
    fastest = fastest_block_size(projection.runtime, projection.table.hidden_size)
    block_size = fastest.fixed_for(size)

    def add_chunk(
        index: tf.Tensor, by_token: list[tf.TensorArray], by_class: tuple[Collected, Collected]
    ) -> tuple[tf.Tensor, list[tf.TensorArray], tuple[Collected, Collected]]:
        start, stop = (tf.minimum(x * size, num_tokens) for x in (index, index + 1))
        part = softmax.of_tokens(start, stop)
        losses, (d_queries, d_rows, d_offsets) = _run_chunk(
            part,
            part.walk(span, block_size),
            d_losses[start:stop],
            accumulator_for(projection.runtime, index > 0, span.rows, d_losses.dtype),
            by_class,
        )
        pairs = zip(by_token, (losses, d_queries), strict=True)
        with tf.control_dependencies([d_queries]):  # One chunk's terms at a time.
            return index + 1, [array.write(index, x) for array, x in pairs], (d_rows, d_offsets)

    collector = accumulator_for(projection.runtime, tf.constant(False), span.rows, d_losses.dtype)
    likes = span.rows, span.offsets
    by_token = [
        tf.TensorArray(d_losses.dtype, count, infer_shape=False, element_shape=[None, *rest])
        for rest in ([], [projection.table.hidden_size])
    ]
    by_class = tuple(collector.blank(like, softmax.walk(span, block_size)) for like in likes)
    start = tf.constant(0), by_token, by_class
    _, by_token, by_class = tf.while_loop(
        lambda index, *_: index < count, add_chunk, start, parallel_iterations=1
    )
    results = [*(array.concat() for array in by_token), *map(collector.whole, by_class, likes)]
    losses, *gradients = map(tf.stop_gradient, results)  # See `opaque_gradient`.
    return losses, Gradients(*gradients)


def _most_tokens(projection: Projection) -> int:
    return _KEPT_BYTES // (projection.table.vocab_size * projection.scorer.dtype.size)


def _run_chunk(
    softmax: Softmax,
    walk: Walk,
    d_losses: tf.Tensor,
    collector: Collector,
    collected: tuple[Collected, Collected],
) -> tuple[tf.Tensor, Gradients]:
    def keep(block: Block, terms: Terms, kept: _Kept) -> _Kept:
        return kept[0].write(block.index, terms.values), kept[1].write(
            block.index, terms.after.peak
        )

    room = tuple(
        tf.TensorArray(d_losses.dtype, walk.count, infer_shape=False, element_shape=[None] * rank)
        for rank in (2, 1)
    )
    sums, (values, peaks) = softmax.forward(walk, keep, room)
    log_total = sums.total.result()
    slopes = softmax.targets.slopes(log_total, d_losses)

    def d_products(block: Block) -> tf.Tensor:
        scales = tf.exp(peaks.read(block.index) - log_total) * slopes.log_total
        return softmax.with_targets(block, values.read(block.index) * scales[:, None], slopes)

    gradients = softmax.backpropagate(walk, d_products, collector, collected, Needs())
    return softmax.targets.losses(sums), gradients
