"""How the public entry points are traced."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

_Function = TypeVar("_Function", bound=Callable[..., object])


def without_autograph(function: _Function) -> _Function:
    """The control flow here is explicit, and converting it would add seconds to every trace."""
    return tf.autograph.experimental.do_not_convert(function)
