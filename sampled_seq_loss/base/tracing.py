"""How the public entry points are traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

_Function = TypeVar("_Function", bound=Callable[..., Any])


def without_autograph(function: _Function) -> _Function:
    """The control flow here is explicit, and converting it would add seconds to every trace."""
    return tf.autograph.experimental.do_not_convert(function)
