"""Keeps a model's `[H, V]` kernel in step with the transposed copy that its trainer updates."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import keras

from sampled_seq_loss.models.conversion.shared_head import SharedHead

_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")


class Synchronizer:
    """Either side may change: the copy by a step, and the kernel by `load_weights` or the like."""

    def __init__(self, head: SharedHead) -> None:
        self._head, self._kernel_is_behind, self._is_fitting = head, False, False

    def update_model(self) -> None:
        self.update_copy()
        self._head.write_kernel()
        self._kernel_is_behind = False

    def update_copy(self, quickly: bool = False) -> None:
        """Takes over what was written to the kernel. See `kernel_has_changed` for `quickly`."""
        if not self._head.kernel_has_changed(quickly):
            return
        # In an epoch it is more likely a callback that clips or prunes, than one that loads.
        keeps_training = self._kernel_is_behind and self._is_fitting
        if self._kernel_is_behind:
            lost = "That change is" if keeps_training else "Its updates since then are"
            warnings.warn(
                "Something changed the kernel of the model's last layer, which the trainer has "
                f"updated in a copy since it last wrote it back. {lost} dropped. To change the "
                "trained weights, call `trainer.to_model()` first.",
                stacklevel=3,
            )
        (self._head.write_kernel if keeps_training else self._head.read_kernel)()
        self._kernel_is_behind = False

    def note_step(self) -> None:
        self._kernel_is_behind = True

    @contextlib.contextmanager
    def fitting(
        self, callbacks: Sequence[keras.callbacks.Callback]
    ) -> Iterator[list[keras.callbacks.Callback]]:
        """Gives the callbacks for `fit`, with one that runs before the user's and one after."""
        self.update_copy()
        self._is_fitting = True
        try:
            yield [_Writing(self), *callbacks, _Reading(self, any(map(_runs_by_batch, callbacks)))]
        finally:
            self.update_model()
            self._is_fitting = False


class _Writing(keras.callbacks.Callback):
    def __init__(self, synchronizer: Synchronizer) -> None:
        super().__init__()
        self._update = synchronizer.update_model

    def on_test_begin(self, logs: object = None) -> None:
        self._update()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._update()

    def on_train_end(self, logs: object = None) -> None:
        self._update()


class _Reading(keras.callbacks.Callback):
    """Looking at the kernel makes the host wait for the device, so it does that only if it must."""

    def __init__(self, synchronizer: Synchronizer, at_every_batch: bool) -> None:
        super().__init__()
        self._synchronizer, self._at_every_batch = synchronizer, at_every_batch

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if batch == 0 or self._at_every_batch:
            self._synchronizer.update_copy(quickly=batch > 0)
        self._synchronizer.note_step()


def _runs_by_batch(callback: keras.callbacks.Callback) -> bool:
    return any(
        getattr(getattr(callback, name), "__func__", None)
        is not getattr(keras.callbacks.Callback, name)
        for name in _BATCH_HOOKS
    )
