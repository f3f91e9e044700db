"""The model that serves a `SequenceModel`'s best next items."""

import warnings
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import require_int
from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.names import MODEL_NAMES
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import EMPTY, drop, size_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.batch.id_sets import read_id_sets
from sampled_seq_loss.batch.last_steps import last_states
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.models.model_inputs import Specs, pad_ragged
from sampled_seq_loss.models.next_item import NextItemChecks, padding_ids, seen_ids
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
        if tf.executing_eagerly():
            self._catch_up(quickly=True)
        return super().__call__(pad_ragged(inputs, self.model.body), *args, **kwargs)

    @without_autograph
    def call(self, inputs: Nested) -> dict[str, tf.Tensor]:
        model, head = self.model, self.model.head
        hidden = model(inputs, training=False, logits=False)
        self._checks.inspect_last_steps(inputs, hidden, head)
        last = last_states(read_states(hidden, MODEL_NAMES), MODEL_NAMES)
        left_out, checks = seen_ids(model.seen, inputs, model.body, head), []
        if left_out is None:
            left_out = padding_ids(model.body, head) or None
        else:  # The search would refuse them under its own name for them.
            sizes = size_of(last.values, 0), head.vocab_size
            checks.append(read_id_sets("seen", left_out, *sizes, current_runtime()).ids)
        with tf.control_dependencies(checks):
            scores, ids = head.top_k(last.values, self.k, left_out)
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

    def export(self, *args: Any, **kwargs: Any) -> None:
        super().export(*args, **kwargs)
        if self._checks.lacks_mask:  # A SavedModel cannot warn of the padding that it gets.
            warnings.warn(
                "The body's output has no mask, so the export ranks from each row's last step. "
                "Pad the histories that you serve on the left.",
                stacklevel=2,
            )

    def _catch_up(self, quickly: bool = False) -> None:
        self.model._catch_up(quickly)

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
