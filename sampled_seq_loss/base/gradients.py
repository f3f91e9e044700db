"""Hand-written gradients, and those around loops."""

import weakref
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.devices import on_device
from sampled_seq_loss.base.private_apis import keep_alive_with_graph
from sampled_seq_loss.base.types import Gradient

Tensors: TypeAlias = tf.Tensor | Sequence[tf.Tensor]
# Some results, and the function from their gradients to those of the inputs.
WithBackward: TypeAlias = tuple[Tensors, Callable[..., Tensors]]


def custom_gradient(function: Callable[..., WithBackward]) -> Callable[..., tf.Tensor]:
    """`tf.custom_gradient` that lets a traced function, and the tables that it uses, be freed.

    TensorFlow keeps each traced gradient for good, and with it the graph of the tensors that it
    refers to. Here it gets a weak reference, and the graph the strong one.
    """

    @tf.custom_gradient
    def run(*inputs: tf.Tensor) -> WithBackward:
        outputs, backward = function(*inputs)
        if tf.executing_eagerly():
            return outputs, backward
        keep_alive_with_graph(backward)
        weak = weakref.proxy(backward)
        return outputs, lambda *upstream: weak(*upstream)

    return run


def opaque_gradient(
    function: Callable[..., WithBackward], device: str = ""
) -> Callable[..., tf.Tensor]:
    """`tf.custom_gradient`, with the inside of `function` and of its gradient hidden from tapes.

    A tape that reaches a loop keeps every iteration's values. `function` must also stop the
    gradient of its loop's results, or a persistent tape outside a `tf.function` reaches them.
    The price is the second derivative, which raises, as it would otherwise be silently wrong.

    Both ways run on `device`. A tape would put the gradient wherever it is asked for it.
    """

    @custom_gradient
    def run(*inputs: tf.Tensor) -> WithBackward:
        outputs, backward = function(*_hide(inputs))

        def guarded_backward(*upstream: Gradient) -> Tensors:
            with on_device(device):
                dense = [tf.convert_to_tensor(gradient) for gradient in upstream]
                # One by one, so that a graph can drop the work on a gradient that nobody uses.
                return [
                    None if gradient is None else _last_derivative(gradient, [*inputs, *dense])
                    for gradient in backward(*_hide(dense))
                ]

        return outputs, guarded_backward

    def run_there(*inputs: tf.Tensor) -> tf.Tensor:
        with on_device(device):
            return run(*inputs)

    return run_there


def placed(device: str, function: Callable[..., tf.Tensor], *inputs: tf.Tensor) -> tf.Tensor:
    """`function(*inputs)` on `device`, with its gradient there too."""

    def with_backward(*inputs: tf.Tensor) -> WithBackward:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            output = function(*inputs)
        return output, lambda upstream: tape.gradient(output, inputs, upstream)

    return opaque_gradient(with_backward, device)(*inputs) if device else function(*inputs)


def noting_use(values: tf.Tensor, note: Callable[[], None]) -> tf.Tensor:
    """`values`. A tape that needs their gradient calls `note`, before it reaches their source.

    That source could not tell otherwise: for a result that nobody uses, it gets zeros.
    """

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        note()
        return upstream

    return custom_gradient(lambda values: (values, backward))(values)


def _hide(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.stop_gradient(tensor) for tensor in tensors]


def _last_derivative(gradient: Gradient, sources: list[tf.Tensor]) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        values = _last_derivative(gradient.values, sources)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

    @custom_gradient
    def guard(*tensors: tf.Tensor) -> WithBackward:
        def backward(*_: tf.Tensor) -> Tensors:
            raise NotImplementedError(
                "The exact and guided losses, and the sampled loss under XLA, have no second "
                "derivative and no forward mode."
            )

        return tensors[0], backward

    return guard(gradient, *sources)
