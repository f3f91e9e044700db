"""The callback that saves a model for serving."""

import keras

from sampled_seq_loss.base.files import replacing
from sampled_seq_loss.models.model import SequenceModel


class PlainModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keras's `ModelCheckpoint`, but it saves the `to_model()` of the `SequenceModel` in training.

    It takes the same arguments. Its files load where this library is not installed, and hold
    nothing of the trainer's optimiser. If a save fails, the earlier file stays as it was.

    Examples:
        >>> callback = PlainModelCheckpoint("best.keras", save_best_only=True)
        >>> callback.monitor
        'val_loss'
    """

    def set_model(self, model: keras.Model) -> None:
        """Keras calls this when `fit` begins."""
        if not isinstance(model, SequenceModel):
            raise TypeError(
                "PlainModelCheckpoint must be a callback of a SequenceModel, such as the trainer "
                f"that `from_model` returns. Received: the {type(model).__name__} {model.name!r}."
            )
        super().set_model(_SavingPlainly(model))


class _SavingPlainly:
    """The trainer, as Keras's callback sees it."""

    def __init__(self, trainer: SequenceModel) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> object:
        return getattr(self._trainer, name)

    def save(self, filepath: str, overwrite: bool) -> None:
        with replacing(filepath) as partial:
            self._trainer.to_model().save(partial)

    def save_weights(self, filepath: str, overwrite: bool) -> None:
        with replacing(filepath) as partial:
            self._trainer.to_model().save_weights(partial)
