"""The readable sampled loss: `tf.nn.sampled_softmax_loss` or `nce_loss` on the packed tokens."""

import tensorflow as tf

from sampled_seq_loss.base.indexing import take, with_dense_gradient
from sampled_seq_loss.base.private_apis import in_xla
from sampled_seq_loss.batch.packing import Tokens
from sampled_seq_loss.projection.exclusion import Exclusion
from sampled_seq_loss.projection.logits import Scoring
from sampled_seq_loss.projection.table import Table
from sampled_seq_loss.sampling.candidates import Candidates
from sampled_seq_loss.sampling.groups import Groups


def check_supported(
    tokens: Tokens, table: Table, scoring: Scoring, exclusion: Exclusion | None, negatives: str
) -> None:
    """Refuses the options that TensorFlow's op lacks."""
    lacking = {
        f"negatives={negatives!r}": negatives not in ("batch", "sequence"),
        f"`hidden` of {tokens.input_dtype.name}": tokens.input_dtype != tf.float32,
        f"`embeddings` of {table.dtype.name}": table.dtype != tf.float32,
        f"label_smoothing={scoring.smoothing}": scoring.smoothing > 0,
        "similarity='cosine'": scoring.cosine,
        "a `temperature` other than 1.0": scoring.temperature is not None,
        "`exclude`": exclusion is not None,
        "`labels` with several true classes a step": tokens.shares is not None,
        "jit_compile=True": in_xla(),
    }
    if any(lacking.values()):
        raise ValueError(
            "implementation='tf.nn' takes float32 and plain dot products, with negatives per "
            "batch or per sequence, outside XLA. Received: "
            f"{', '.join(option for option, used in lacking.items() if used)}. "
            "Use implementation='fused'."
        )


def reference_losses(
    tokens: Tokens, table: Table, groups: Groups, candidates: Candidates, objective: str
) -> tf.Tensor:
    """The `[N]` sampled losses."""
    rows, bias, drawn_at, label_at = table.fetch(candidates.ids, tokens.labels, tf.float32)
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
        return _tile_losses(objective, *tiles)
    # `tf.map_fn` fails on no tiles, so a batch of nothing but padding gets an unused one.
    spare = [[0, tf.cast(tf.equal(tf.size(groups.of_tile), 0), tf.int32)]]
    padded = [tf.pad(x, spare + [[0, 0]] * (x.shape.rank - 1), constant_values=1) for x in tiles]
    losses = tf.map_fn(
        lambda tile: _tile_losses(objective, *tile), padded, fn_output_signature=tf.float32
    )
    return groups.untile(losses)


def _tile_losses(
    objective: str,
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
        sampled_values=(drawn, label_counts[:, None], tf.gather(counts, drawn)),
    )
