"""A small Transformer, with or without an encoder, that trains on a CPU in minutes."""

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss
from common.vocabulary import PAD
from translating.transformer import embedding

_HEADS, _LONGEST = 4, 512


class _Attention(keras.layers.Layer):
    """Keras's `MultiHeadAttention` is several times slower on the CPU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.normalize = width, keras.layers.LayerNormalization()
        self.query, self.key, self.value, self.out = (
            keras.layers.Dense(width, use_bias=False) for _ in range(4)
        )

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    def call(
        self, states: tf.Tensor, offsets: tf.Tensor, memory: tf.Tensor | None = None
    ) -> tf.Tensor:
        size, normal = self.width // _HEADS, self.normalize(states)
        memory = normal if memory is None else memory

        def heads(x: tf.Tensor, order: list[int]) -> tf.Tensor:
            return tf.transpose(tf.reshape(x, [tf.shape(x)[0], -1, _HEADS, size]), order)

        scores = heads(self.query(normal), [0, 2, 1, 3]) @ heads(self.key(memory), [0, 2, 3, 1])
        shares = tf.nn.softmax(scores * size**-0.5 + offsets)
        read = tf.transpose(shares @ heads(self.value(memory), [0, 2, 1, 3]), [0, 2, 1, 3])
        return states + self.out(tf.reshape(read, [tf.shape(states)[0], -1, self.width]))


class _Stack(keras.layers.Layer):
    """An embedding and one block: self-attention, attention to a memory if any, feed-forward."""

    def __init__(self, vocab_size: int, width: int, has_memory: bool = False) -> None:
        super().__init__()
        self.width, self.embed = width, embedding(vocab_size, width)
        angles = np.arange(_LONGEST)[:, None] / 1000 ** np.linspace(0, 1, width // 2)
        self.positions = tf.constant(np.hstack([np.sin(angles), np.cos(angles)]), tf.float32)
        self.attend = _Attention(width)
        self.consult = _Attention(width) if has_memory else None
        self.before, self.after = (keras.layers.LayerNormalization() for _ in range(2))
        self.widen, self.narrow = keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(width)

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    def call(
        self, ids: tf.Tensor, offsets: tf.Tensor, context: tuple[tf.Tensor, ...] = ()
    ) -> tf.Tensor:
        """`offsets` are added to the attention scores. `context` is `(offsets, memory)`."""
        states = self.embed(ids) * self.width**0.5 + self.positions[: tf.shape(ids)[1]]
        states = self.attend(states, offsets)
        if self.consult is not None:
            states = self.consult(states, *context)
        return self.after(states + self.narrow(self.widen(self.before(states))))


class Transformer(keras.layers.Layer):
    """From `(source, prefix)`, or `(prefix,)` without `source_size`, to `[B, T, H]` states."""

    def __init__(self, source_size: int | None, counts: np.ndarray, width: int) -> None:
        super().__init__()
        self.encoder = None if source_size is None else _Stack(source_size, width)
        self.decoder = _Stack(len(counts), width, has_memory=source_size is not None)
        start = sampled_seq_loss.UnigramBias(counts)
        self.bias = self.add_weight(shape=[len(counts)], initializer=start, name="bias")

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    @property
    def table(self) -> keras.Variable:
        """The output layer is tied to the decoder's embedding."""
        return self.decoder.embed.embeddings

    def call(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        steps = tf.range(tf.shape(inputs[-1])[1])
        context: tuple[tf.Tensor, ...] = ()
        if self.encoder is not None:
            offsets = tf.where(tf.equal(inputs[0], PAD), -1e9, 0.0)[:, None, None]
            context = offsets, self.encoder(inputs[0], offsets)
        return self.decoder(inputs[-1], tf.where(steps > steps[:, None], -1e9, 0.0), context)
