"""A model's `[H, V]` kernel as rows, which a sparse update needs.

The model is the truth whenever the user's code runs. The trainer fills the cache before a step, and
writes it back before a callback of the user's, and before it returns.
"""

import copy
from collections.abc import Callable

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import overrides
from sampled_seq_loss.base.private_apis import unwrap_variable
from sampled_seq_loss.base.types import TensorLike
from sampled_seq_loss.layers.dense_layers import for_transpose
from sampled_seq_loss.layers.kept_table import Callbacks, KeptTable

_HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]


class KernelCache(KeptTable):
    """While it is filled, `table` is the truth and the kernel is behind."""

    serves_training = True

    def __init__(self, kernel: keras.Variable) -> None:
        super().__init__()
        self.kernel = kernel
        self.table = _Transposed(self)
        self.after_restoring: Callable[[], None] | None = None  # Runs once, before the next use.

    def refresh(self) -> None:
        """Makes the table agree with the kernel, unless it is ahead."""
        if not self.is_filled:
            self.release()
            self.table.trainable = self.kernel.trainable
            self.table.value.assign(tf.transpose(unwrap_variable(self.kernel)))

    def write_back(self) -> None:
        self.kernel.assign(tf.transpose(self.table.value))

    def _fill(self, strategy: tf.distribute.Strategy) -> None:
        self.refresh()

    def _empty(self) -> None:
        self.write_back()

    def release(self) -> None:
        action, self.after_restoring = self.after_restoring, None
        if action is not None:
            action()
        super().release()

    def among(self, callbacks: Callbacks) -> Callbacks:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            listed: keras.callbacks.CallbackList = callbacks
            if not any(isinstance(x, _Handover) for x in listed.callbacks):  # Not validation.
                listed = copy.copy(listed)
                listed.callbacks = self.among(listed.callbacks)
            return listed

        def fill() -> None:
            self.fill(tf.distribute.get_strategy())

        found = []
        for callback in keras.tree.flatten(callbacks or []):
            hooks = _hooks_with_weights(callback)
            if isinstance(callback, keras.callbacks.SwapEMAWeights):  # It writes the cache.
                found += [_Handover(hooks, fill), callback, _Handover(hooks, self.release)]
            else:
                found += [_Handover(hooks, self.release), callback]
        return found


class _Handover(keras.callbacks.LambdaCallback):
    def __init__(self, hooks: list[str], action: Callable[[], None]) -> None:
        super().__init__(**dict.fromkeys(hooks, lambda *_, **__: action()))


def _hooks_with_weights(callback: keras.callbacks.Callback) -> list[str]:
    """Between steps, Keras's own callbacks reach the weights only through the trainer's methods."""
    is_own = type(callback).__module__.startswith(("keras.", "sampled_seq_loss."))
    is_own &= not isinstance(callback, keras.callbacks.LambdaCallback)
    return [
        name
        for name in _HOOKS
        if overrides(callback, keras.callbacks.Callback, name) and not (is_own and "batch" in name)
    ]


class _Transposed(keras.Variable):
    """The cache's variable. It has the kernel's name, path and rules, for optimisers to go by."""

    def __init__(self, cache: KernelCache) -> None:
        self._cache, kernel = cache, cache.kernel
        super().__init__(
            lambda shape, dtype: tf.transpose(unwrap_variable(kernel)),
            tuple(kernel.shape)[::-1],
            kernel.dtype,
            autocast=False,
            aggregation="none",
            name=kernel.name,
        )
        self.regularizer = for_transpose(kernel.regularizer)
        self.constraint = for_transpose(kernel.constraint)

    @property
    def path(self) -> str:
        return self._cache.kernel.path

    @property
    def handle(self) -> tf.Tensor:
        """A gradient tape asks for it, and would find no gradient outside the trainer's steps."""
        if not self._cache.is_filled:
            raise RuntimeError(
                "A trainer's `trainable_variables` must be trained by its `fit` or "
                "`train_on_batch`. Received: a step of your own. Use the model's variables there."
            )
        return super().handle

    def assign(self, value: TensorLike) -> tf.Tensor:
        """What the user's code assigns reaches the model."""
        value = super().assign(value)
        if not self._cache.is_filled:
            self._cache.write_back()
        return value
