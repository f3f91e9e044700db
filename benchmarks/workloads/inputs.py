"""The made-up batch and output table on which the losses are timed."""

import dataclasses

import numpy as np
import tensorflow as tf

HIDDEN_SIZE, VOCAB_SIZE, NUM_STEPS, REAL_SHARE = 512, 40_000, 50, 0.45


@dataclasses.dataclass(frozen=True)
class LossInputs:
    """A padded batch and an output projection."""

    labels: tf.Tensor  # [B, T]
    hidden: tf.Tensor  # [B, T, H]
    weights: tf.Tensor  # [B, T], and zero at the padding.
    table: tf.Variable  # [V, H]
    bias: tf.Variable  # [V]

    def frozen(self) -> "LossInputs":
        """The same, with a table and a bias that are not trained."""
        table, bias = (tf.Variable(x, trainable=False) for x in (self.table, self.bias))
        return dataclasses.replace(self, table=table, bias=bias)

    def in_bfloat16(self, table_too: bool) -> "LossInputs":
        """The same, with states of that type. The bias stays float32."""
        table = tf.Variable(tf.cast(self.table, tf.bfloat16)) if table_too else self.table
        return dataclasses.replace(self, hidden=tf.cast(self.hidden, tf.bfloat16), table=table)

    @property
    def num_real(self) -> int:
        return int(tf.math.count_nonzero(self.weights))


def make_inputs(
    batch_size: int = 64,
    num_steps: int = NUM_STEPS,
    hidden_size: int = HIDDEN_SIZE,
    vocab_size: int = VOCAB_SIZE,
    real_share: float = REAL_SHARE,
) -> LossInputs:
    """Zipfian labels in sequences of gamma-distributed lengths, padded to the longest."""
    rng = np.random.default_rng(0)
    # Larger batches repeat the same 64 lengths, so that tokens grow exactly with the batch.
    spread = rng.gamma(5, size=64)
    lengths = np.clip(np.rint(spread / spread.mean() * real_share * num_steps), 1, num_steps)
    lengths[lengths.argmax()] = num_steps
    lengths = np.resize(lengths, batch_size) if real_share < 1 else np.full(batch_size, num_steps)
    real = np.arange(num_steps) < lengths[:, None]
    labels = (vocab_size ** rng.random(real.shape)).astype(np.int64) * real
    table = rng.standard_normal([vocab_size, hidden_size], np.float32)
    table *= hidden_size**-0.5
    return LossInputs(
        labels=tf.constant(labels),
        hidden=tf.constant(rng.standard_normal([*real.shape, hidden_size], np.float32)),
        weights=tf.constant(real, tf.float32),
        table=tf.Variable(table),
        bias=tf.Variable(tf.zeros([vocab_size])),
    )
