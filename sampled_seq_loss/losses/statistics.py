"""What a policy or preference loss needs of each token's distribution, from one pass."""

from typing import NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.gradients import noting_use
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    RaggedLike,
    ScalarLike,
    Similarity,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import reduce
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.projection.blocks import Block
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.inputs import OutputLayer, Projection, pack_inputs
from sampled_seq_loss.projection.softmax import (
    Gradients,
    Needs,
    Softmax,
    Terms,
    weighted_mean,
    with_gradients,
)
from sampled_seq_loss.projection.spans import Span, on_each
from sampled_seq_loss.projection.targets import Penalties, Sums, Targets


class TokenStatistics(NamedTuple):
    """The result of `token_statistics`. Each part is `[B, T]`, and zero at padding.

    Attributes:
        log_probs: The natural log of each label's probability.
        entropy: That of the softmax, in nats.
        log_z: The log of the sum of the exponentials of the logits.

    Examples:
        >>> log_probs, entropy, log_z = token_statistics([1], [[0.0]], [[1.0], [2.0]])
        >>> round(float(entropy[0]), 3)  # ln 2
        0.693
    """

    log_probs: DenseOrRagged
    entropy: DenseOrRagged
    log_z: DenseOrRagged


@without_autograph
def token_statistics(
    labels: RaggedLike,
    hidden: RaggedLike,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    weights: RaggedLike | None = None,
    lengths: TensorLike | None = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
    exclude: RaggedLike | None = None,
) -> TokenStatistics:
    """Each label's log-probability, the entropy and log Z, exactly and without `[B, T, V]` logits.

    All three have a gradient, and share one pass over the classes each way. In a `tf.function`, a
    result that you do not use costs nothing.

    Args:
        labels: `[B, T]` ids, dense or ragged; `[B]` for each row's last real step; or `[N]` with
            `hidden` of `[N, H]`. A further axis holds several true classes a step, and the result
            is the mean over the real ones.
        hidden: `[B, T, H]`, dense or ragged: the input of the output projection. Its time axis
            may differ from that of `labels` by padding. A Keras mask on it marks padding.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        weights: A scalar, `[B, 1]` or `[B, T]`. Zero or False marks padding; nothing is scaled.
        lengths: `[B]`, the number of real steps in each row. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        max_tokens: The most real tokens that a batch may have. Under XLA the call then pays for
            that many, and not for all `B * T` positions.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.
        exclude: Ids that get no probability: `[K]` for the batch or `[B, K]` for each row, dense
            or ragged. -1 is padding.

    Returns:
        `(log_probs, entropy, log_z)`, each `[B, T]` and zero at padding. They are ragged for ragged
        input, and `[N]` for `hidden` of `[N, H]`.

    Raises:
        ValueError: For a bad option or shape.
        TypeError: For a bad type.
        tf.errors.InvalidArgumentError: For a bad value. Under XLA its token's result is NaN.

    Examples:
        >>> labels, hidden, table = [[3, 1], [2, 0]], tf.ones([2, 2, 8]), tf.zeros([4, 8])
        >>> entropy = token_statistics(labels, hidden, table, ignore_class=0).entropy
        >>> tf.exp(entropy).numpy().round(3).tolist()
        [[4.0, 4.0], [4.0, 1.0]]
    """
    layer = OutputLayer(embeddings, bias, similarity, temperature, soft_cap)
    padding = Padding(weights, lengths, ignore_class, max_tokens)
    tokens, projection = pack_inputs(labels, hidden, layer, padding, exclude)
    found = _statistics(tokens, projection)
    return TokenStatistics(*(reduce(x, tokens.unweighted(), "none") for x in found))


def _statistics(tokens: Tokens, projection: Projection) -> TokenStatistics:
    """For the packed tokens."""
    queries, spans = projection.scorer.queries(tokens.hidden), projection.spans()
    needs, targets = (
        Needs.recorded(queries, spans).or_later(),
        Targets.of(tokens, projection, Penalties()),
    )
    softmax = Softmax(tf.stop_gradient(queries), targets, projection)

    def add_logits(block: Block, terms: Terms, sums: tf.Tensor) -> tf.Tensor:
        return terms.add_weighted(sums, block.logits)

    def forward(span: Span) -> tuple[Sums, tf.Tensor]:
        return softmax.forward(
            softmax.walk(span.without_gradient()), add_logits, softmax.no_total().mass
        )

    all_sums, logit_sums = zip(*on_each(spans, forward), strict=True)
    sums = Sums.merged(all_sums)
    log_total = sums.total.result()
    uses: list[bool] = []  # Of the entropy's gradient.
    mean_logit = weighted_mean([part.total for part in all_sums], logit_sums)

    def backward(_: int, span: Span, *upstream: tf.Tensor) -> Gradients:
        d_log_probs, d_entropy, d_log_total = upstream

        def d_logits(block: Block) -> tf.Tensor:
            factors = (d_log_total - d_log_probs)[:, None]
            if uses:
                factors += d_entropy[:, None] * (mean_logit[:, None] - block.logits)
            of_all = tf.math.multiply_no_nan(factors, tf.exp(block.logits - log_total[:, None]))
            return softmax.add_at_labels(
                block, of_all, targets.per_label(d_log_probs) * targets.shares
            )

        return softmax.gradients(softmax.walk(span), d_logits, needs)

    # The entropy joins later. Going through the same op would keep a graph from dropping its sums.
    values = [-targets.losses(sums), tf.zeros_like(log_total), log_total]
    log_probs, with_entropy, log_z = with_gradients(values, queries, spans, backward)
    entropy = noting_use(with_entropy, lambda: uses.append(True)) + (log_total - mean_logit)
    return TokenStatistics(log_probs, entropy, log_z)
