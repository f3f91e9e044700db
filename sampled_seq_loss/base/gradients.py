"""Hand-written gradients, and those around loops."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.custom_gradient` that lets a traced function, and the tables that it uses, be freed.

    TensorFlow keeps each traced gradient for good, and with it the graph of the tensors that it
    refers to. Here it gets a weak reference, and the graph the strong one.
    """

    @tf.custom_gradient
    def run(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        outputs, backward = function(*inputs)
        if tf.executing_eagerly():
            return outputs, backward
        graph = tf.compat.v1.get_default_graph()
        graph.kept_gradients = [*getattr(graph, "kept_gradients", []), backward]
        weak = weakref.proxy(backward)
        return outputs, lambda *upstream: weak(*upstream)

    return run


def opaque_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.custom_gradient`, with the inside of `function` and of its gradient hidden from tapes.

    A tape that reaches a loop keeps every iteration's values. `function` must also stop the
    gradient of its loop's results, or a persistent tape outside a `tf.function` reaches them.
    The price is the second derivative, which raises, as it would otherwise be silently wrong.
    """

    @custom_gradient
    def run(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        outputs, backward = function(*_hide(inputs))

        def guarded_backward(*upstream: Any) -> Any:
            dense = [tf.convert_to_tensor(gradient) for gradient in upstream]
            return _last_derivative(*backward(*_hide(dense)), sources=[*inputs, *dense])

        return outputs, guarded_backward

    return run


def _hide(tensors: Any) -> list[tf.Tensor]:
    return [tf.stop_gradient(tensor) for tensor in tensors]


def _last_derivative(*gradients: tf.Tensor, sources: list[tf.Tensor]) -> Any:
    @custom_gradient
    def guard(*tensors: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        def backward(*_: tf.Tensor) -> Any:
            raise NotImplementedError(
                "The exact loss, and the sampled loss under XLA, have no second derivative and "
                "no forward mode."
            )

        return tensors[: len(gradients)], backward

    return guard(*gradients, *sources)
