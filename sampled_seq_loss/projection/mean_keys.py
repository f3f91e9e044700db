"""The queries' gradient from the forward pass, so that a frozen table costs two products.

That gradient is the mean of the keys under the softmax, less the labels' keys. The mean is summed
beside Z, on the scale of the same running peak, as in flash attention.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.softmax import Softmax, Terms
from sampled_seq_loss.projection.spans import Span
from sampled_seq_loss.projection.targets import Sums


def forward_with_mean_keys(
    softmax: Softmax, spans: Sequence[Span]
) -> tuple[Sums, Callable[[tf.Tensor], tf.Tensor]]:
    """The sums, and the function from the losses' gradient to the queries'. Without smoothing."""
    scorer, targets = softmax.projection.scorer, softmax.targets

    def add_keys(block: Block, terms: Terms, key_sums: tf.Tensor) -> tf.Tensor:
        weights = block.logits_backward(terms.values)
        # A likely label's two parts nearly cancel, so both stay out of the rounded product.
        weights = softmax.add_at_labels(block, weights, -softmax.at_labels(block, weights))
        rescaling = tf.exp(terms.before.peak - terms.after.peak)
        return key_sums * rescaling[:, None] + scorer.spread_over(weights, block.keys)

    sums, key_sums = softmax.no_sums(), tf.zeros_like(softmax.queries)
    for span in spans:
        sums, key_sums = softmax.forward(softmax.walk(span), sums, add_keys, key_sums)

    def backward(d_losses: tf.Tensor) -> tf.Tensor:
        log_total = sums.total.result()
        slopes = targets.slopes(log_total, d_losses)
        chances = tf.exp(sums.label_logits - targets.per_label(log_total))
        d_labels = chances * targets.per_label(slopes.log_total) + slopes.label_logits
        keys, offsets = _read_labels(softmax, spans)
        products = tf.reduce_sum(targets.per_label(softmax.queries) * keys, 1)
        d_products = scorer.logits(products, offsets)[1](d_labels)
        of_others = key_sums * tf.math.divide_no_nan(slopes.log_total, sums.total.mass)[:, None]
        return of_others + targets.per_token(keys * d_products[:, None], of_others)

    return sums, backward


def _read_labels(softmax: Softmax, spans: Sequence[Span]) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[L, H]` keys and `[L]` offsets of the labels."""
    rows, offsets = [], []
    for span in spans:
        columns = span.columns_of(softmax.targets.ids)
        inside = (columns >= 0) & (columns < span.size)
        columns = tf.where(inside, columns, 0)
        found = tf.gather(span.rows, columns)
        rows.append(tf.where(inside[:, None], found, tf.zeros([], found.dtype)))
        offsets.append(tf.where(inside, tf.gather(span.offsets, columns), 0))
    return softmax.projection.scorer.keys(tf.add_n(rows)), tf.add_n(offsets)
