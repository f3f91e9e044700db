"""The exact softmax over all classes: as a loss, and as scores."""

from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    RaggedLike,
    Reduction,
    ScalarLike,
    Similarity,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import is_sum, reduce
from sampled_seq_loss.losses.scoring import Scoring
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.exact import exact_losses
from sampled_seq_loss.projection.inputs import OutputLayer, pack_inputs


@without_autograph
def full_softmax_loss(
    labels: RaggedLike,
    hidden: RaggedLike,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    weights: RaggedLike | None = None,
    class_weights: TensorLike | None = None,
    lengths: TensorLike | None = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    reduction: Reduction = "mean",
    normalizer: ScalarLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
    exclude: RaggedLike | None = None,
) -> DenseOrRagged:
    """Exact softmax cross-entropy, in memory that does not grow with `[B, T, V]`.

    With `z[c] = (similarity(hidden, embeddings[c]) + bias[c]) / temperature`, a token's loss is
    `log(sum(exp(z))) - z[label]`. The classes are visited in blocks, forward and backward, so it
    serves for evaluation and for training at any V.

    Args:
        labels: `[B, T]` ids, dense or ragged; `[B]` for each row's last real step; or `[N]` with
            `hidden` of `[N, H]`. A further axis holds several true classes a step, and the result
            is the mean over the real ones.
        hidden: `[B, T, H]`, dense or ragged: the input of the output projection. Its time axis
            may differ from that of `labels` by padding. A Keras mask on it marks padding.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        weights: A scalar, `[B, 1]` or `[B, T]` that scales each loss. Zero or False marks padding.
        class_weights: `[V]` numbers of 0 or more. Each token's weight is multiplied by that of its
            label, in a mean's denominator too.
        lengths: `[B]`, the number of real steps in each row. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        max_tokens: The most real tokens that a batch may have. Under XLA the call then pays for
            that many, and not for all `B * T` positions.
        reduction: `"mean"` divides the weighted sum by that of the weights, `"mean_nonzero"` by
            the number of real tokens, and `"mean_over_sequences"` by B. `"sum"` does not divide,
            `"per_sequence"` gives `[B]` sums, and `"none"` gives `[B, T]` with zero at padding.
        normalizer: A scalar that replaces a mean's denominator.
        label_smoothing: The share of the target that is spread evenly over the classes.
        z_loss: Adds `z_loss * log(Z) ** 2` to each token's loss, where Z is `sum(exp(z))`.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.
        exclude: Ids that get no probability: `[K]` for the batch or `[B, K]` for each row, dense
            or ragged. -1 is padding.

    Returns:
        The loss, in float64 if an input is float64 and otherwise in float32. The table's gradient
        is dense.

    Raises:
        ValueError: For a bad option or shape.
        TypeError: For a bad type.
        tf.errors.InvalidArgumentError: For a bad value. Under XLA its token's result is NaN.

    Examples:
        >>> import tensorflow as tf
        >>> hidden, table = tf.ones([2, 3, 8]), tf.zeros([50000, 8])
        >>> loss = full_softmax_loss([[3, 1, 4], [5, 0, 0]], hidden, table, lengths=[3, 1])
        >>> round(float(loss), 3)  # ln 50,000
        10.82
    """
    layer = OutputLayer(embeddings, bias, similarity, temperature, soft_cap)
    padding = Padding(weights, lengths, ignore_class, max_tokens, class_weights)
    penalties = Scoring(label_smoothing=label_smoothing, z_loss=z_loss).penalties
    tokens, projection = pack_inputs(labels, hidden, layer, padding, exclude)
    losses = exact_losses(tokens, projection, penalties, summed=is_sum(reduction))
    return reduce(losses, tokens, reduction, normalizer)


@without_autograph
def token_log_probs(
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
) -> DenseOrRagged:
    """The exact natural log of each label's probability, for scoring.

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
        `[B, T]`, zero at padding, so that a row's sum is its sequence's log-probability. It is
        ragged for ragged input, and `[N]` for `hidden` of `[N, H]`.

    Raises:
        ValueError: For a bad option or shape.
        TypeError: For a bad type.
        tf.errors.InvalidArgumentError: For a bad value. Under XLA its token's result is NaN.

    Examples:
        >>> import tensorflow as tf
        >>> labels, hidden, table = [[3, 1], [2, 0]], tf.ones([2, 2, 8]), tf.zeros([4, 8])
        >>> scores = token_log_probs(labels, hidden, table, lengths=[2, 1])
        >>> tf.exp(tf.reduce_sum(scores, 1)).numpy().round(4).tolist()
        [0.0625, 0.25]
    """
    layer = OutputLayer(embeddings, bias, similarity, temperature, soft_cap)
    padding = Padding(weights, lengths, ignore_class, max_tokens)
    tokens, projection = pack_inputs(labels, hidden, layer, padding, exclude)
    return reduce(-exact_losses(tokens, projection.for_scores()), tokens.unweighted(), "none")
