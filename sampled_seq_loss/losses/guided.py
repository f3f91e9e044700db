"""The exact loss, with a gradient from the labels and a sample of the other classes."""

from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.guiding import Guide, log_mass, real_ids
from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.collectors import Collected, collector_for
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.softmax import Gradients, Needs, Softmax, Terms, with_gradients
from sampled_seq_loss.projection.spans import Span, on_each
from sampled_seq_loss.projection.targets import Penalties, Sums, Targets
from sampled_seq_loss.sampling.drawing import Sampling


class Guided(NamedTuple):
    """The `[N]` losses, and what a report needs to know of their sample."""

    losses: tf.Tensor
    softmax: Softmax
    kept: list[Span]
    log_total: tf.Tensor

    def coverage(self) -> tf.Tensor:
        """The `[N]` shares of the probability that lie on the kept classes."""
        return tf.exp(log_mass(self.softmax.walk, self.kept, self.log_total) - self.log_total)


def guided_losses(
    tokens: Tokens,
    projection: Projection,
    sampling: Sampling,
    penalties: Penalties,
    targets: Targets | None = None,
) -> Guided:
    """Scores all classes, draws some of them, and ties the gradient to those.

    `targets` replace the tokens' labels.
    """
    # Reading rows of a variable while the pass holds all of them would make TensorFlow copy it.
    projection = projection.read_once()
    queries, collector = projection.scorer.queries(tokens.hidden), collector_for(projection.runtime)
    targets = targets or Targets.of(tokens, projection, penalties)
    spans = [span.without_gradient() for span in projection.spans()]
    softmax = Softmax(tf.stop_gradient(queries), targets, projection).for_training(spans)
    guide = Guide(tokens, projection, real_ids(targets.ids, targets.per_label(tokens.real)))
    squares_of = guide.sizer(softmax.walk)
    spread = (
        0 if targets.spread is None else tf.reduce_sum(tf.square(guide.weights * targets.spread))
    )

    def add_squares(block: Block, terms: Terms, squares: Collected) -> Collected:
        return collector.write(squares, block, squares_of(terms))

    def survey(span: Span) -> tuple[Sums, tf.Tensor]:
        walk = softmax.walk(span)
        sums, squares = softmax.forward(walk, add_squares, collector.blank(span.offsets, walk))
        return sums, collector.whole(squares, span.offsets) + spread

    all_sums, squares = zip(*on_each(spans, survey), strict=True)
    sums, (kept, factors, origin) = Sums.merged(all_sums), guide.draw(spans, squares, sampling)
    log_total = sums.total.result()

    def backward(number: int, span: Span, d_losses: tf.Tensor) -> Gradients:
        walk = softmax.walk(span)
        gradients = softmax.backward(walk, log_total, d_losses, Needs(), factors[number], origin)
        if origin is None or not penalties.z_loss or number:
            return gradients
        # Only the z-loss keeps a token's gradient from summing to zero over its logits.
        of_origin = (d_losses * 2 * penalties.z_loss * log_total)[:, None] * origin
        return gradients._replace(queries=gradients.queries + of_origin)

    losses = with_gradients(targets.losses(sums), queries, kept, backward)
    return Guided(losses, softmax, [span.without_gradient() for span in kept], log_total)
