"""What a step leaves behind for its check."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from sampled_seq_loss.base.devices import on_cpu
from sampled_seq_loss.base.guards import DeferredGuard, deferring_guards, fail_if
from sampled_seq_loss.base.private_apis import (
    first_argument,
    intercepting_calls,
    keras_mask,
    layers_of,
    unwrap_variable,
)
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import widen
from sampled_seq_loss.base.types import Flag, Gradient, Nested
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.diagnostics.faults import (
    CheckedTensor,
    is_float,
    name_of,
    of_batch,
    of_variable,
)
from sampled_seq_loss.layers.tying import looks_up_its_inputs


class Recording:
    """The guards of a forward pass and, if it `keeps_outputs`, the outputs of its layers."""

    def __init__(self, parts: Sequence[keras.Layer], training: bool, keeps_outputs: bool) -> None:
        self._layers = [*dict.fromkeys(layer for part in parts for layer in layers_of(part))]
        self._keeps_outputs, self._names, self.outputs = (
            keeps_outputs,
            list[str](),
            list[tf.Tensor](),
        )
        self.guards: list[DeferredGuard] = []
        self.has_bad_ids: Flag = False
        updated = [x for layer in self._layers for x in _updated_by(layer, training)]
        self._before = [(variable, tf.identity(variable.value)) for variable in updated]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Follows the calls inside."""
        graph = tf.compat.v1.get_default_graph()
        checks_ids = current_runtime().compiled or not on_cpu()  # Only there a lookup does not.
        lookups = [layer for layer in self._layers if checks_ids and looks_up_its_inputs(layer)]

        def record(
            layer: keras.Layer, call: Callable[..., object], /, *args: object, **kwargs: object
        ) -> object:
            inputs, result = first_argument(args, kwargs), call(*args, **kwargs)
            if tf.compat.v1.get_default_graph() is not graph:  # Inside a loop.
                return result
            if layer in lookups and _is_lookup(inputs, result):
                self.has_bad_ids |= _check_ids(layer, inputs)
            for x in tf.nest.flatten(result) if self._keeps_outputs else []:
                usable = isinstance(x, tf.Tensor) and is_float(x) and x.shape.rank is not None
                if usable and not any(x is known for known in self.outputs):
                    self._names.append(layer.name)
                    self.outputs.append(x)
            return result

        cells = [layer.cell for layer in self._layers if isinstance(layer, keras.layers.RNN)]
        followed = self._layers if self._keeps_outputs else lookups
        followed = [layer for layer in followed if layer not in cells]
        with deferring_guards() as guards, intercepting_calls(followed, record):
            yield
        self.guards += guards

    @contextlib.contextmanager
    def beside(self, part: keras.Layer) -> Iterator[None]:
        """Follows the calls of a further part that is not trained, for its guards alone."""
        other = Recording([part], training=False, keeps_outputs=False)
        with other.running():
            yield
        self.guards += other.guards
        self.has_bad_ids |= other.has_bad_ids

    def undo_if(self, condition: tf.Tensor) -> None:
        """Restores what the forward pass itself has updated."""
        for variable, before in self._before:
            variable.assign(tf.where(condition, before, variable.value))

    def tensors(
        self,
        variables: Sequence[keras.Variable],
        by_class: Sequence[keras.Variable | tf.Tensor | None],
        inputs: Nested,
        tokens: Tokens,
        losses: Sequence[tf.Tensor],
        gradients: Sequence[tuple[keras.Variable | tf.Tensor, Gradient | None]],
        may_overflow: Flag,
    ) -> list[CheckedTensor]:
        """Those of the step, in the order of the computation, so that a cause comes first.

        `by_class` have a row for each class, as embeddings do. `losses` are the tokens' and then
        the added ones. `gradients` are those of variables and then of `outputs`, each with that.
        """
        embeddings = [x for x in self._layers if isinstance(x, keras.layers.Embedding) and x.built]
        tables = {id(x) for x in (*by_class, *(layer.embeddings for layer in embeddings))}
        names = {id(x): name for x, name in zip(self.outputs, self._names, strict=True)}
        before = {id(variable): value for variable, value in self._before}
        real, grid = tf.not_equal(tokens.weights, 0), tokens.unpack(losses[0])[..., None]
        real, grid = (real[:, 0], grid[:, 0, 0]) if tokens.source.one_step else (real, grid)

        def real_of(x: tf.Tensor) -> tf.Tensor:
            return real if keras_mask(x) is None else tf.cast(keras_mask(x), tf.bool)

        def backward(x: keras.Variable | tf.Tensor, gradient: Gradient) -> CheckedTensor:
            if id(x) in names:
                title = f"Gradient of the output of `{names[id(x)]}`"
                return of_batch(title, gradient, real_of(x), may_overflow)
            return of_variable(
                f"Gradient of `{name_of(x)}`", gradient, id(x) in tables, may_overflow
            )

        values = [(x, before.get(id(x), unwrap_variable(x))) for x in variables]
        given = [
            x for x in enumerate(tf.nest.flatten(inputs)) if not isinstance(x[1], tf.SparseTensor)
        ]
        return [
            *(
                of_variable(f"Variable `{name_of(x)}`", value, id(x) in tables)
                for x, value in values
                if is_float(value)
            ),
            *(of_batch(f"Input {number}", x, real_of(x)) for number, x in given if is_float(x)),
            *(
                of_batch(f"Forward, the output of `{names[id(x)]}`", x, real_of(x))
                for x in self.outputs
            ),
            of_batch("Forward, the loss", grid),
            *(of_batch("Forward, a regulariser or added loss", x) for x in losses[1:]),
            *(backward(x, gradient) for x, gradient in gradients[::-1] if gradient is not None),
        ]


def _updated_by(layer: keras.Layer, training: bool) -> list[keras.Variable]:
    """What a call of the layer updates, with whatever it meets."""
    if isinstance(layer, keras.layers.BatchNormalization) and layer.built and training:
        return [layer.moving_mean, layer.moving_variance]
    if isinstance(layer, keras.layers.RNN) and layer.stateful:
        return keras.tree.flatten(layer.states or [])
    return []


def _is_lookup(inputs: object, result: object) -> bool:
    """A reversible embedding also makes logits, which have no further axis."""
    ranks = [x.shape.rank if isinstance(x, tf.Tensor) else None for x in (inputs, result)]
    return None not in ranks and ranks[0] != ranks[1]


def _check_ids(layer: keras.layers.Embedding, ids: tf.Tensor) -> tf.Tensor:
    """XLA would read the nearest row, and a GPU zeros. Keras counts a negative id from the end."""
    wide, size = widen(ids), layer.input_dim
    name = layer.name.replace("{", "{{").replace("}", "}}")
    message = f"The ids that {name!r} looks up must be in [0, {size}). Received: {{id}}."
    return tf.reduce_any(fail_if(~((wide >= -size) & (wide < size)), message, id=wide))
