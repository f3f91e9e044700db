"""What a forward pass leaves behind, for the checks of a step."""

import contextlib
import threading

import keras
import tensorflow as tf

from sampled_seq_loss.base.private_apis import observing_calls, unwrap_variable
from sampled_seq_loss.diagnostics.faults import is_float


class Recording:
    """The float outputs of some layers, in the order in which they finish."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        self._layers, self.names, self.outputs = layers, list[str](), list[tf.Tensor]()
        # The forward pass itself updates these, with whatever it meets.
        self._averages = [
            (variable, tf.identity(variable.value))
            for layer in layers
            if isinstance(layer, keras.layers.BatchNormalization) and layer.built
            for variable in (layer.moving_mean, layer.moving_variance)
        ]

    def running(self, keeps_outputs: bool) -> contextlib.AbstractContextManager[None]:
        """Records the calls inside, if `keeps_outputs`. It adds no op."""
        if not keeps_outputs:
            return contextlib.nullcontext()
        thread, graph = threading.get_ident(), tf.compat.v1.get_default_graph()

        def record(layer: keras.Layer, result: object) -> None:
            # Not another replica's, nor those inside a loop.
            if threading.get_ident() != thread or tf.compat.v1.get_default_graph() is not graph:
                return
            for x in tf.nest.flatten(result):
                usable = isinstance(x, tf.Tensor) and is_float(x) and x.shape.rank is not None
                if usable and not any(x is known for known in self.outputs):
                    self.names.append(layer.name)
                    self.outputs.append(x)

        cells = [layer.cell for layer in self._layers if isinstance(layer, keras.layers.RNN)]
        return observing_calls([layer for layer in self._layers if layer not in cells], record)

    def value_before(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        """The variable as the forward pass found it."""
        saved = (before for average, before in self._averages if average is variable)
        return next(saved, unwrap_variable(variable))

    def undo_if(self, condition: tf.Tensor) -> None:
        """Restores the moving averages of batch normalisation."""
        for variable, before in self._averages:
            variable.assign(tf.where(condition, before, variable.value))
