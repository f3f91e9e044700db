"""The model that serves a `SequenceModel`'s best next items."""

from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import require_int
from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.names import MODEL_NAMES
from sampled_seq_loss.base.tensors import EMPTY, drop
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.batch.last_steps import last_states
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.models.model_inputs import Specs, pad_ragged
from sampled_seq_loss.models.next_item import NextItemChecks, seen_ids
from sampled_seq_loss.models.serving import Serving
from sampled_seq_loss.models.tower import Tower

if TYPE_CHECKING:
    from sampled_seq_loss.models.model import SequenceModel


@serializable
class Recommender(Serving):
    """From a model's inputs to `{"ids", "scores"}`, each `[B, k]`. It shares the weights."""

    def __init__(self, model: "SequenceModel", k: int, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False} | kwargs)
        self.model, self.k = model, require_int("k", k, 1, model.head.vocab_size)
        self._checks, self.supports_masking, self.built = NextItemChecks(), True, True

    def __call__(self, inputs: Nested, *args: Any, **kwargs: Any) -> dict[str, tf.Tensor]:
        return super().__call__(pad_ragged(inputs, self.model.body), *args, **kwargs)

    @without_autograph
    def call(self, inputs: Nested) -> dict[str, tf.Tensor]:
        model, head = self.model, self.model.head
        hidden = model(inputs, training=False, logits=False)
        self._checks.inspect_last_steps(inputs, hidden, head)
        last = last_states(read_states(hidden, MODEL_NAMES), MODEL_NAMES)
        scores, ids = head.top_k(
            last.values, self.k, seen_ids(model.seen, inputs, model.body, head)
        )
        if last.mask is None:
            return {"ids": ids, "scores": scores}
        is_empty = ~tf.cast(last.mask, tf.bool)[:, None]
        return {"ids": tf.where(is_empty, EMPTY, ids), "scores": drop(scores, is_empty)}

    def compute_mask(self, inputs: Nested, mask: Nested) -> None:
        """The results have no time axis."""

    def make_predict_function(self, force: bool = False) -> None:
        if force or self.predict_function is None:
            super().make_predict_function(True)
            self.predict_function = self._checks.padded_last_step.warning(
                self.predict_function, self.distribute_strategy
            )

    @property
    def _tower(self) -> Tower | None:
        return self.model._tower

    def _serving_signature(self) -> list[Specs]:
        return self.model._serving_signature()

    def get_config(self) -> Config:
        model = keras.saving.serialize_keras_object(self.model)
        return super().get_config() | {"model": model, "k": self.k}

    @classmethod
    def from_config(cls, config: Config) -> "Recommender":
        return cls(**config | {"model": restore(config["model"])})

    def get_build_config(self) -> None:
        """It has no variables of its own."""
