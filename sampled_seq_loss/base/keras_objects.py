"""What the library's Keras objects have in common."""

from typing import TypeVar

import keras

from sampled_seq_loss.base.types import Config

_Object = TypeVar("_Object")
_Class = TypeVar("_Class", bound=type)


def serializable(cls: _Class) -> _Class:
    """Lets `.keras` files find the class. They hold its name, which therefore must not change."""
    return keras.saving.register_keras_serializable("sampled_seq_loss")(cls)


def restore(value: Config | _Object) -> _Object:
    """The object that a config describes; an object that is already whole stays as it is."""
    return keras.saving.deserialize_keras_object(value) if isinstance(value, dict) else value


def overrides(value: object, base: type, name: str) -> bool:
    """Whether `value`, or its class, has another method `name` than `base` has."""
    return getattr(getattr(value, name), "__func__", None) is not getattr(base, name)


def require_tensorflow_backend(name: str) -> None:
    """The losses are TensorFlow ops, which another backend can neither run nor differentiate."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"{name} needs Keras's TensorFlow backend. Received: {backend!r}. Set the environment "
            "variable KERAS_BACKEND=tensorflow before Keras is imported."
        )
