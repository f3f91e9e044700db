"""What a forward pass leaves behind, for the checks of a step."""

import contextlib
from collections.abc import Callable

import keras
import tensorflow as tf

from sampled_seq_loss.base.guards import fail_if
from sampled_seq_loss.base.private_apis import first_argument, intercepting_calls, unwrap_variable
from sampled_seq_loss.base.tensors import widen
from sampled_seq_loss.base.types import Flag
from sampled_seq_loss.diagnostics.faults import is_float
from sampled_seq_loss.models.tying import has_keras_lookup


class Recording:
    """The float outputs of some layers, in the order in which they finish."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        self._layers, self.names, self.outputs = layers, list[str](), list[tf.Tensor]()
        self.has_bad_ids: Flag = False
        # The forward pass itself updates these, with whatever it meets.
        self._averages = [
            (variable, tf.identity(variable.value))
            for layer in layers
            if isinstance(layer, keras.layers.BatchNormalization) and layer.built
            for variable in (layer.moving_mean, layer.moving_variance)
        ]

    def running(
        self, keeps_outputs: bool, checks_ids: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Follows the calls inside, to keep their outputs or to check what embeddings look up."""
        graph = tf.compat.v1.get_default_graph()

        def record(
            layer: keras.Layer, call: Callable[..., object], /, *args: object, **kwargs: object
        ) -> object:
            inputs, result = first_argument(args, kwargs), call(*args, **kwargs)
            if tf.compat.v1.get_default_graph() is not graph:  # Inside a loop.
                return result
            if checks_ids and _is_lookup(layer, inputs, result):
                self.has_bad_ids |= _check_ids(layer, inputs)
            for x in tf.nest.flatten(result) if keeps_outputs else []:
                usable = isinstance(x, tf.Tensor) and is_float(x) and x.shape.rank is not None
                if usable and not any(x is known for known in self.outputs):
                    self.names.append(layer.name)
                    self.outputs.append(x)
            return result

        cells = [layer.cell for layer in self._layers if isinstance(layer, keras.layers.RNN)]
        followed = [x for x in self._layers if keeps_outputs or has_keras_lookup(x)]
        return intercepting_calls([layer for layer in followed if layer not in cells], record)

    def value_before(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        """The variable as the forward pass found it."""
        saved = (before for average, before in self._averages if average is variable)
        return next(saved, unwrap_variable(variable))

    def undo_if(self, condition: tf.Tensor) -> None:
        """Restores the moving averages of batch normalisation."""
        for variable, before in self._averages:
            variable.assign(tf.where(condition, before, variable.value))


def _is_lookup(layer: keras.Layer, inputs: object, result: object) -> bool:
    """A reversible embedding also makes logits, which have no further axis."""
    ranks = [x.shape.rank if isinstance(x, tf.Tensor) else None for x in (inputs, result)]
    return has_keras_lookup(layer) and None not in ranks and ranks[0] != ranks[1]


def _check_ids(layer: keras.layers.Embedding, ids: tf.Tensor) -> tf.Tensor:
    """XLA would read the nearest row. Keras counts a negative id from the end."""
    wide, size = widen(ids), layer.input_dim
    name = layer.name.replace("{", "{{").replace("}", "}}")
    message = f"The ids that {name!r} looks up must be in [0, {size}). Received: {{id}}."
    return tf.reduce_any(fail_if(~((wide >= -size) & (wide < size)), message, id=wide))
