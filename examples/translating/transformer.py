"""An encoder-decoder Transformer in plain Keras. It knows nothing of the loss that trains it."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from common.vocabulary import PAD

HEADS = 4
_HIDDEN_SCORE = -1e9

# What an attention layer can look at: keys and values, each `[B, heads, T, H / heads]`.
Memory = tuple[tf.Tensor, tf.Tensor]
# The step, the first state, the table and the bias that `decode` takes.
Search = tuple[Callable[..., tuple[tf.Tensor, object]], object, tf.Tensor, tf.Tensor]


def embedding(vocab_size: int, width: int) -> keras.layers.Embedding:
    short_rows = keras.initializers.RandomNormal(stddev=0.5 * width**-0.5)
    return keras.layers.Embedding(vocab_size, width, short_rows)


class Attention(keras.layers.Layer):
    """Keras's `MultiHeadAttention` takes no cache, and is several times slower on the CPU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.query, self.key, self.value, self.out = (
            keras.layers.Dense(width, use_bias=False) for _ in range(4)
        )

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    def remember(self, states: tf.Tensor) -> Memory:
        return self._heads(self.key(states)), self._heads(self.value(states))

    def call(self, states: tf.Tensor, memory: Memory, offsets: tf.Tensor) -> tf.Tensor:
        """`offsets` are added to the `[B, heads, T, memory's T]` scores."""
        keys, values = memory
        queries = self._heads(self.query(states)) * (self.width // HEADS) ** -0.5
        read = tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True) + offsets) @ values
        return self.out(tf.reshape(tf.transpose(read, [0, 2, 1, 3]), tf.shape(states)))

    def _heads(self, x: tf.Tensor) -> tf.Tensor:
        shape = [tf.shape(x)[0], tf.shape(x)[1], HEADS, self.width // HEADS]
        return tf.transpose(tf.reshape(x, shape), [0, 2, 1, 3])


class Block(keras.layers.Layer):
    """Self-attention, in a decoder attention to the source, and a feed-forward layer."""

    def __init__(self, width: int, dropout: float, decodes: bool) -> None:
        super().__init__()
        self.attend, self.consult = Attention(width), Attention(width) if decodes else None
        self.norms = [keras.layers.LayerNormalization() for _ in range(2 + decodes)]
        self.widen, self.narrow = keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(width)
        self.dropout = keras.layers.Dropout(dropout)

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    def call(
        self,
        states: tf.Tensor,
        offsets: tf.Tensor,
        source: tuple[Memory, tf.Tensor] | None = None,
        cache: Memory | None = None,
    ) -> tuple[tf.Tensor, Memory]:
        """The new states, and `cache` with their steps added. `source` is a memory and offsets."""
        normal = self.norms[0](states)
        memory = self.attend.remember(normal)
        if cache is not None:
            memory = tf.concat([cache[0], memory[0]], 2), tf.concat([cache[1], memory[1]], 2)
        states += self.dropout(self.attend(normal, memory, offsets))
        if self.consult is not None and source is not None:
            # In a beam, a sentence's hypotheses stand in for time, so its memory needs no copies.
            shape = [tf.shape(source[1])[0], -1, states.shape[-1]]
            read = self.consult(tf.reshape(self.norms[1](states), shape), *source)
            states += self.dropout(tf.reshape(read, tf.shape(states)))
        return states + self.dropout(self.narrow(self.widen(self.norms[-1](states)))), memory


class Stack(keras.layers.Layer):
    """The layers of the encoder or of the decoder."""

    def __init__(self, vocab_size: int, width: int, blocks: list[Block], dropout: float) -> None:
        super().__init__()
        self.width, self.embedding, self.blocks = width, embedding(vocab_size, width), blocks
        self.dropout = keras.layers.Dropout(dropout)
        self.normalize = keras.layers.LayerNormalization()

    def embed(self, ids: tf.Tensor, first_step: int | tf.Tensor = 0) -> tf.Tensor:
        """The words' vectors, plus sines and cosines of their positions."""
        steps = tf.cast(first_step + tf.range(tf.shape(ids)[1]), tf.float32)
        angles = steps[:, None] / 1000 ** tf.linspace(0.0, 1.0, self.width // 2)
        positions = tf.concat([tf.sin(angles), tf.cos(angles)], 1)
        return self.dropout(self.embedding(ids) * self.width**0.5 + positions)


class Transformer(keras.Model):
    """From `(source, prefix)` to the `[B, T, V]` logits of each next token."""

    def __init__(self, sources: int, targets: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.encoder, self.decoder = (
            Stack(size, width, [Block(width, dropout, decodes) for _ in range(layers)], dropout)
            for size, decodes in [(sources, False), (targets, True)]
        )
        self.to_logits = keras.layers.Dense(targets)
        self((tf.ones([1, 1], tf.int32),) * 2)

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    def call(self, inputs: tuple[tf.Tensor, tf.Tensor], training: bool = False) -> tf.Tensor:
        source, prefix = inputs
        # The target's padding comes last, so hiding the future hides it too.
        steps = tf.range(tf.shape(prefix)[1])
        offsets = tf.where(steps > steps[:, None], _HIDDEN_SCORE, 0.0)
        states = self.decoder.embed(prefix)
        for block, read in zip(self.decoder.blocks, self.encode(source), strict=True):
            states, _ = block(states, offsets, read)
        return self.to_logits(self.decoder.normalize(states))

    def encode(self, source: tf.Tensor) -> list[tuple[Memory, tf.Tensor]]:
        """The source as each block of the decoder reads it."""
        offsets = tf.where(tf.equal(source, PAD), _HIDDEN_SCORE, 0.0)[:, None, None]
        states = self.encoder.embed(source)
        for block in self.encoder.blocks:
            states, _ = block(states, offsets)
        states = self.encoder.normalize(states)
        return [(x.consult.remember(states), offsets) for x in self.decoder.blocks if x.consult]

    def start_search(self, source: tf.Tensor, beam_width: int) -> Search:
        nothing = tf.zeros([tf.shape(source)[0], HEADS, 0, self.decoder.width // HEADS])
        step = functools.partial(self.step, source=self.encode(source))
        cache = [(nothing, nothing) for _ in self.decoder.blocks]
        return step, cache, tf.transpose(self.to_logits.kernel), self.to_logits.bias

    def step(
        self, ids: tf.Tensor, cache: list[Memory], source: list[tuple[Memory, tf.Tensor]]
    ) -> tuple[tf.Tensor, list[Memory]]:
        """The `[N, H]` states after one more id for each row, and the longer cache."""
        states, longer = self.decoder.embed(ids[:, None], tf.shape(cache[0][0])[2]), []
        for block, read, earlier in zip(self.decoder.blocks, source, cache, strict=True):
            states, memory = block(states, tf.zeros([]), read, earlier)
            longer.append(memory)
        return self.decoder.normalize(states)[:, 0], longer
