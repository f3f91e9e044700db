"""The readable sampled loss: `tf.nn.sampled_softmax_loss` or `nce_loss` on the packed tokens."""

import tensorflow as tf

from sampled_seq_loss.base.indexing import take, with_dense_gradient
from sampled_seq_loss.base.types import Negatives, Objective
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.losses.products import read_rows
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.targets import Penalties
from sampled_seq_loss.sampling.candidates import Candidates


def check_supported(
    tokens: Tokens, projection: Projection, negatives: Negatives, penalties: Penalties
) -> None:
    """Fails for the options that TensorFlow's op lacks."""
    table, scorer, names = projection.table, projection.scorer, tokens.source.names
    lacking = {
        f"negatives={negatives!r}": negatives not in ("batch", "sequence"),
        f"{names.hidden} of {tokens.source.dtype.name}": tokens.source.dtype != tf.float32,
        f"`embeddings` of {table.dtype.name}": table.dtype != tf.float32,
        f"label_smoothing={penalties.smoothing}": penalties.smoothing > 0,
        f"z_loss={penalties.z_loss}": penalties.z_loss > 0,
        "similarity='cosine'": scorer.cosine,
        "a `temperature` other than 1.0": scorer.temperature is not None,
        "`soft_cap`": scorer.soft_cap is not None,
        "`exclude`": projection.exclusion is not None,
        f"{names.labels} with several true classes a step": tokens.several is not None,
        "jit_compile=True": projection.runtime.compiled,
    }
    if any(lacking.values()):
        raise ValueError(
            "implementation='tf.nn' takes float32 and plain dot products, with negatives per "
            "batch or per sequence, outside XLA. Received: "
            f"{', '.join(option for option, used in lacking.items() if used)}. "
            "Use implementation='fused'."
        )


def reference_losses(
    tokens: Tokens,
    projection: Projection,
    candidates: Candidates,
    objective: Objective,
    removes_hits: bool,
) -> tf.Tensor:
    """The `[N]` sampled losses."""
    groups = candidates.groups
    ids, drawn_at, label_at = candidates.distinct
    rows, bias = read_rows(projection, ids, tokens)
    # The op gets a small table, of the candidates and then the labels, so that the gradient of
    # the real table has each row once.
    in_play = tf.concat([groups.per_tile(drawn_at), groups.tile(label_at)], -1)
    label_counts = groups.tile(candidates.label_counts)
    tiles = (
        groups.tile(tokens.hidden),
        take(rows, in_play),
        take(bias, in_play),
        groups.per_tile(candidates.weights),
        groups.per_tile(candidates.copies),
        groups.tile(candidates.hits),
        tf.where(label_counts > 0, label_counts, 1),
    )
    if groups.slots is None:
        return _tile_losses(objective, removes_hits, *tiles)
    # `tf.map_fn` fails on no tiles, so a batch of nothing but padding gets an unused one.
    spare = [[0, tf.cast(tf.equal(tf.size(groups.of_tile), 0), tf.int32)]]
    padded = [tf.pad(x, spare + [[0, 0]] * (x.shape.rank - 1), constant_values=1) for x in tiles]
    losses = tf.map_fn(
        lambda tile: _tile_losses(objective, removes_hits, *tile),
        padded,
        fn_output_signature=tf.float32,
    )
    return groups.untile(losses)


def _tile_losses(
    objective: Objective,
    removes_hits: bool,
    hidden: tf.Tensor,
    rows: tf.Tensor,
    bias: tf.Tensor,
    weights: tf.Tensor,
    copies: tf.Tensor,
    hits: tf.Tensor,
    label_counts: tf.Tensor,
) -> tf.Tensor:
    """One call of the op."""
    num_sampled = tf.size(weights)
    labels = tf.where(hits < num_sampled, hits, num_sampled + tf.range(tf.size(hits)))
    drawn = tf.where(weights > 0)[:, 0]  # The first copy of each id.
    function, counts = tf.nn.sampled_softmax_loss, 1 / weights
    if objective == "nce":  # Here copies are not the same as a greater weight.
        drawn = tf.repeat(drawn, tf.cast(tf.gather(copies, drawn), tf.int32))
        function, counts = tf.nn.nce_loss, copies / weights
    return function(
        weights=with_dense_gradient(rows),
        biases=with_dense_gradient(bias),
        labels=tf.cast(labels, tf.int64)[:, None],
        inputs=hidden,
        num_sampled=tf.size(drawn),
        num_classes=tf.size(bias),
        remove_accidental_hits=removes_hits,
        sampled_values=(drawn, label_counts[:, None], tf.gather(counts, drawn)),
    )
