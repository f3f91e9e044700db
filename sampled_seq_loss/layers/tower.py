"""A head's item tower, and the table of all its rows that evaluation and serving keep."""

import keras
import tensorflow as tf

from sampled_seq_loss.base.types import Flag
from sampled_seq_loss.layers.kept_table import KeptTable
from sampled_seq_loss.projection.computed import ComputedTable, constant_rows


class Tower(KeptTable):
    """A layer from ids to rows. A pass that only reads runs it once, over all ids."""

    def __init__(self, layer: keras.Layer, vocab_size: int) -> None:
        super().__init__()
        self._layer, self._vocab_size = layer, vocab_size
        self._kept: tf.Variable | None = None
        self._shape: tuple[int, ...] = ()

    def build(self, width: int) -> None:
        """Makes the layer's variables, and requires it to give rows of this width."""
        rows = self._layer(keras.KerasTensor((None,), "int32"))
        shapes = [tuple(x.shape) for x in keras.tree.flatten(rows)]
        if [shape[1:] for shape in shapes] != [(width,)]:
            raise ValueError(
                f"`tower` must turn [n] ids into [n, H] vectors, with the states' H={width}. "
                f"Received: outputs of shape {', '.join(map(str, shapes))}."
            )
        self._shape = (self._vocab_size, width)

    def table(self, training: Flag = False) -> ComputedTable | tf.Tensor:
        """What the functions take as `embeddings`."""
        if not isinstance(training, bool):
            raise ValueError("With `tower`, `training` must be a bool. Received: a tensor.")
        if self.is_read and not training:
            return tf.ensure_shape(self._kept, self._shape)
        return self._computed(training)

    def rows(self) -> tf.Tensor:
        """All `[V, H]` of them."""
        table = self.table()
        return table.rows() if isinstance(table, ComputedTable) else table

    def _computed(self, training: bool) -> ComputedTable:
        return ComputedTable(lambda ids: self._layer(ids, training=training), self._vocab_size)

    def _fill(self, strategy: tf.distribute.Strategy) -> None:
        rows = constant_rows(self._computed(training=False))
        if self._kept is None:
            with strategy.scope():
                self._kept = tf.Variable(rows[:0], False, shape=[None, self._shape[1]])
        self._kept.assign(rows)

    def _empty(self) -> None:
        if self._kept is not None:
            self._kept.assign(self._kept[:0])  # Training needs the memory.
