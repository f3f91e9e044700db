"""The queries' gradient from the forward pass, so that a frozen table costs two products.

That gradient is the mean of the keys under the softmax, less the labels' keys. The mean is summed
beside Z, on the scale of the same running peak, as in flash attention.
"""

from collections.abc import Callable

import tensorflow as tf

from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.softmax import Softmax, Terms
from sampled_seq_loss.projection.spans import Span
from sampled_seq_loss.projection.targets import Sums


def forward_with_mean_keys(
    softmax: Softmax, span: Span
) -> tuple[Sums, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]]:
    """The span's sums, and the function to its part of the queries' gradient. Without smoothing.

    That function takes log Z of all spans, and the gradient of the losses.
    """
    scorer, targets = softmax.projection.scorer, softmax.targets

    def add_keys(block: Block, terms: Terms, key_sums: tf.Tensor) -> tf.Tensor:
        weights = block.logits_backward(terms.values)
        # A likely label's two parts nearly cancel, so both stay out of the rounded product.
        weights = softmax.add_at_labels(block, weights, -softmax.at_labels(block, weights))
        rescaling = tf.exp(terms.before.peak - terms.after.peak)
        return key_sums * rescaling[:, None] + scorer.spread_over(weights, block.keys)

    sums, key_sums = softmax.forward(softmax.walk(span), add_keys, tf.zeros_like(softmax.queries))

    def backward(log_total: tf.Tensor, d_losses: tf.Tensor) -> tf.Tensor:
        slopes, (rows, offsets, inside) = targets.slopes(log_total, d_losses), span.at(targets.ids)
        chances = tf.exp(sums.label_logits - targets.per_label(log_total))
        d_labels = chances * targets.per_label(slopes.log_total) + slopes.label_logits
        keys = scorer.keys(rows)
        products = tf.reduce_sum(targets.per_label(softmax.queries) * keys, 1)
        d_products = tf.where(inside, scorer.logits(products, offsets)[1](d_labels), 0)
        of_others = key_sums * (slopes.log_total * tf.exp(sums.total.peak - log_total))[:, None]
        return of_others + targets.per_token(keys * d_products[:, None], of_others)

    return sums, backward
