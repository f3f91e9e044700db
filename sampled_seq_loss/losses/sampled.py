"""The sampled softmax: pack, draw, score, reduce."""

from collections.abc import Sequence

import tensorflow as tf

from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    DenseOrRagged,
    Flag,
    Implementation,
    Negatives,
    Objective,
    RaggedLike,
    Reduction,
    ScalarLike,
    SeedLike,
    Similarity,
    TableLike,
    TensorLike,
)
from sampled_seq_loss.batch.padding import Padding
from sampled_seq_loss.batch.reduction import is_sum, names_for, reduce
from sampled_seq_loss.losses.guided import guided_losses
from sampled_seq_loss.losses.scoring import (
    Estimate,
    Inspected,
    Observed,
    Scoring,
    read_training,
    sampled_or_exact,
    score,
)
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.inputs import OutputLayer, Projection, pack_inputs
from sampled_seq_loss.sampling.drawing import Sampling, draw
from sampled_seq_loss.sampling.request import Sampler
from sampled_seq_loss.sampling.sizes import NCE_SIZE


@without_autograph
def sampled_softmax_loss(
    labels: RaggedLike,
    hidden: RaggedLike,
    embeddings: Embeddings,
    bias: TableLike | None = None,
    *,
    num_sampled: int | None = None,
    weights: RaggedLike | None = None,
    class_weights: TensorLike | None = None,
    lengths: TensorLike | None = None,
    ignore_class: int | None = None,
    max_tokens: int | None = None,
    sampler: Sampler | None = None,
    negatives: Negatives = "batch",
    seed: SeedLike | None = None,
    sampled_values: Sequence[RaggedLike] | None = None,
    likely: RaggedLike | None = None,
    objective: Objective = "softmax",
    remove_accidental_hits: bool | None = None,
    reduction: Reduction = "mean",
    normalizer: ScalarLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    similarity: Similarity = "dot",
    temperature: ScalarLike = 1.0,
    soft_cap: float | None = None,
    exclude: RaggedLike | None = None,
    training: Flag = True,
    implementation: Implementation = "fused",
) -> DenseOrRagged:
    """Softmax cross-entropy of each label against a sample of the other classes.

    With `z[c] = (similarity(hidden, embeddings[c]) + bias[c]) / temperature - log(Q[c])`, where
    `Q[c]` is how often class `c` is expected in the sample, a token's loss is
    `log(exp(z[label]) + sum(exp(z[c]) for c in sample if c != label)) - z[label]`.

    This is a training objective, and its value is not comparable with the full softmax's. For
    perplexity use `training=False` or `full_softmax_loss`. With a `GuidedSampler` the value is
    that of the full softmax, and only the gradient is sampled.

    Args:
        labels: `[B, T]` ids, dense or ragged; `[B]` for each row's last real step; or `[N]` with
            `hidden` of `[N, H]`. A further axis holds several true classes a step, and the result
            is the mean over the real ones.
        hidden: `[B, T, H]`, dense or ragged: the input of the output projection. Its time axis
            may differ from that of `labels` by padding. A Keras mask on it marks padding.
        embeddings: The `[V, H]` table: a tensor, a variable, a list of consecutive blocks of its
            rows, or a `ComputedTable`.
        bias: `[V]`, as a tensor, a variable or a list of blocks; or None.
        num_sampled: S, the number of ids in a draw. From V on, the loss is the full softmax.
            With `likely` it may be 0. By default the loss is exact up to V=16,384, and uses no
            other option of the draw. Beyond that S is a tenth of V, from 4,096 to 8,192; or 1,024
            with other `negatives`; or for a `GuidedSampler` follows the tokens. NCE takes 1,024.
        weights: A scalar, `[B, 1]` or `[B, T]` that scales each loss. Zero or False marks padding.
        class_weights: `[V]` numbers of 0 or more. Each token's weight is multiplied by that of its
            label, in a mean's denominator too.
        lengths: `[B]`, the number of real steps in each row. Later steps are padding.
        ignore_class: A label that marks padding. It may be negative.
        max_tokens: The most real tokens that a batch may have. Under XLA the call then pays for
            that many, and not for all `B * T` positions.
        sampler: Draws the candidates. The default follows the model's own predictions for a few
            of the tokens, so it needs no counts and takes ids in any order.
        negatives: Which tokens share a draw: those of the `"batch"`, of a `"sequence"` or of a
            `"timestep"`. With `"token"`, each has its own.
        seed: None or an int gives new negatives at every call, and an int is reproducible outside
            XLA. A `keras.random.SeedGenerator` is reproducible everywhere. A `[2]` integer tensor
            makes the call a pure function.
        sampled_values: Your own draw, `(ids, true_expected_count, sampled_expected_count)`,
            shaped `[S]`, `[B, T]`, `[S]`. The first and last are `[B, S]`, `[T, S]` or
            `[B, T, S]` with negatives per sequence, timestep or token. The id -1 is filling.
        likely: `[K]`, `[B, K]` or `[B, J, K]` ids, dense or ragged, that are candidates for
            certain, beside the drawn ones. -1 is padding. They must not depend on the labels.
        objective: `"softmax"`, or `"nce"` for the loss of `tf.nn.nce_loss`.
        remove_accidental_hits: Whether a label that is drawn leaves its own token's candidates.
            As in TensorFlow, the default is True for the softmax and False for NCE.
        reduction: `"mean"` divides the weighted sum by that of the weights, `"mean_nonzero"` by
            the number of real tokens, and `"mean_over_sequences"` by B. `"sum"` does not divide,
            `"per_sequence"` gives `[B]` sums, and `"none"` gives `[B, T]` with zero at padding.
        normalizer: A scalar that replaces a mean's denominator.
        label_smoothing: The share of the target that is spread evenly over the classes.
        z_loss: Adds `z_loss * log(Z) ** 2` to each token's loss, where Z is the sum of the
            exponentials of all logits. It is estimated from the sample, unless that is guided.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.
        exclude: Ids that get no probability: `[K]` for the batch or `[B, K]` for each row, dense
            or ragged. -1 is padding.
        training: A bool or a scalar tensor. False gives the exact loss.
        implementation: `"fused"`, or `"tf.nn"`, the slower reference that calls TensorFlow's op.

    Returns:
        The loss, in float64 if an input is float64 and otherwise in float32. Unless it is exact,
        the gradient of a table variable is `tf.IndexedSlices` with each row once.

    Raises:
        ValueError: For a bad option or shape.
        TypeError: For a bad type.
        tf.errors.InvalidArgumentError: For a bad value. Under XLA its token's result is NaN.

    Examples:
        >>> labels = tf.constant([[3, 1, 4], [5, 0, 0]])
        >>> hidden, table = tf.random.normal([2, 3, 8]), tf.Variable(tf.zeros([40000, 8]))
        >>> with tf.GradientTape() as tape:
        ...     loss = sampled_softmax_loss(labels, hidden, table, num_sampled=64, ignore_class=0)
        >>> len(tape.gradient(loss, table).indices) <= 64 + 4
        True

    Reference: Jean et al. 2015, "On Using Very Large Target Vocabulary for Neural Machine
    Translation".
    """
    layer = OutputLayer(embeddings, bias, similarity, temperature, soft_cap)
    padding = Padding(weights, lengths, ignore_class, max_tokens, class_weights)
    if num_sampled is None and objective == "nce":
        num_sampled = NCE_SIZE
    sampling = Sampling(num_sampled, sampler, negatives, seed, sampled_values, likely)
    scoring = Scoring(objective, label_smoothing, implementation, remove_accidental_hits, z_loss)
    training = read_training(training)

    tokens, projection = pack_inputs(labels, hidden, layer, padding, exclude, names_for(reduction))
    scoring.check_supports(tokens, projection, sampling)
    if isinstance(reduction, Inspected):
        return reduction.exact_losses(tokens, projection, scoring.penalties), tokens

    vocab_size = projection.table.vocab_size
    samples = False if sampling.is_exact(vocab_size) else training
    observer = reduction if isinstance(reduction, Observed) else None

    def sampled(projection: Projection) -> tf.Tensor:
        if sampling.is_guided:  # It draws from the scores, so those come first.
            return guided_losses(tokens, projection, sampling, scoring.penalties).losses
        candidates = draw(tokens, projection, sampling, training)
        scored = score(tokens, projection, candidates, scoring)
        if observer is not None:
            observer.tell(Estimate(scored.estimate(), int(sampling.size(vocab_size, tokens))))
        return scored.losses

    losses = sampled_or_exact(samples, sampled, tokens, projection, scoring, is_sum(reduction))
    scores_all = samples is False or sampling.is_guided
    if observer is not None and scores_all and any(scoring.penalties):
        observer.tell(Estimate(losses, vocab_size))
    return reduce(losses, tokens, reduction, normalizer)
