"""SASRec (Kang and McAuley 2018): causal self-attention over a user's latest items."""

from typing import Any

import keras
import tensorflow as tf

from common.batches import Ids
from common.vocabulary import PAD

_HIDDEN_SCORE = -1e9
_ATTRIBUTES_WEIGHT = 2.0  # All of an item's attributes together, beside its own vector.

_serializable = keras.saving.register_keras_serializable("recommending")


def embedding(size: int, width: int, name: str) -> keras.layers.Embedding:
    initializer = keras.initializers.RandomNormal(stddev=0.02)
    return keras.layers.Embedding(size, width, embeddings_initializer=initializer, name=name)


@_serializable
class ItemTower(keras.Layer):
    """An item's own vector, plus those of its attributes.

    Items from `num_known` on have had no event, so their attributes alone describe them.
    """

    def __init__(
        self,
        vocab_size: int,
        num_known: int,
        per_item: int,
        num_attributes: int,
        width: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_known, self.width = num_known, width
        self.own = embedding(num_known, width, "items")
        self.shared = embedding(num_attributes, width, "attributes")
        self.attributes = self.add_weight((vocab_size, per_item), "zeros", "int64", trainable=False)

    @classmethod
    def of(cls, attributes: Ids, num_known: int, width: int) -> "ItemTower":
        """For `[V, A]` ids of attributes, filled up with 0."""
        size, per_item = attributes.shape
        tower = cls(size, num_known, per_item, int(attributes.max()) + 1, width)
        tower.attributes.assign(attributes)
        return tower

    def build(self, _: object) -> None:
        self.own.build(None)
        self.shared.build(None)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        is_known = ids < self.num_known
        own = self.own(tf.where(is_known, ids, PAD)) * tf.cast(is_known, tf.float32)[..., None]
        attributes = tf.gather(self.attributes, ids)
        shares = tf.math.l2_normalize(tf.cast(attributes > 0, tf.float32), -1) * _ATTRIBUTES_WEIGHT
        return own + tf.matmul(shares[..., None, :], self.shared(attributes))[..., 0, :]

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*shape, self.width)


@_serializable
class LatestItems(keras.Layer):
    """The last `window` items of each history, moved to the left, wherever the padding was."""

    def __init__(self, window: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = window

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        real = tf.cast(ids != PAD, tf.int32)
        kept = real * tf.cast(tf.cumsum(real, 1, reverse=True) <= self.window, tf.int32)
        order = tf.argsort(1 - kept, stable=True)[:, : self.window]
        return tf.gather(ids * kept, order, batch_dims=1)

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return shape[0], None


class Block(keras.Layer):
    """One head of attention, and a feed-forward layer. Keras's attention is slow on the CPU."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norms = [keras.layers.LayerNormalization(epsilon=1e-6) for _ in range(2)]
        self.project, self.out = keras.layers.Dense(3 * width), keras.layers.Dense(width)
        self.widen, self.narrow = keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(width)
        self.dropout = keras.layers.Dropout(dropout)

    def build(self, _: object) -> None:
        """The inner layers build themselves in the first call."""

    def call(self, states: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
        queries, keys, values = tf.split(self.project(self.norms[0](states)), 3, -1)
        scores = tf.matmul(queries, keys, transpose_b=True) * states.shape[-1] ** -0.5
        states += self.dropout(self.out(tf.nn.softmax(scores + offsets) @ values))
        return states + self.dropout(self.narrow(self.widen(self.norms[1](states))))


@_serializable
class Encoder(keras.Layer):
    """From the vectors and the ids of `LatestItems` to a state after each, with a mask."""

    def __init__(self, window: int, width: int, blocks: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.positions = embedding(window, width, "positions")
        self.blocks = [Block(width, dropout) for _ in range(blocks)]
        self.norms = [keras.layers.LayerNormalization(epsilon=1e-6) for _ in range(2)]
        self.dropout = keras.layers.Dropout(dropout)

    def build(self, shapes: list[tuple[int | None, ...]]) -> None:
        self.call([tf.zeros([1, 1, shapes[0][-1]]), None])

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        vectors, _ = inputs
        # The padding comes last, so hiding the future hides it too.
        steps = tf.range(tf.shape(vectors)[1])
        offsets = tf.where(steps > steps[:, None], _HIDDEN_SCORE, 0.0)
        states = self.dropout(self.norms[0](vectors + self.positions(steps)))
        for block in self.blocks:
            states = block(states, offsets)
        return self.norms[1](states)

    def compute_mask(self, inputs: list[tf.Tensor], mask: object) -> tf.Tensor:
        return keras.ops.not_equal(inputs[1], PAD)

    def compute_output_shape(self, shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        return shapes[0]


def make_body(items: keras.Layer, window: int, blocks: int, dropout: float) -> keras.Model:
    """From `[B, T]` histories of any length to the states after their last `window` items."""
    history = keras.Input([None], dtype="int32", name="history")
    latest = LatestItems(window)(history)
    vectors = items(latest)
    encoder = Encoder(window, vectors.shape[-1], blocks, dropout)
    return keras.Model(history, encoder([vectors, latest]))
