"""The model that serves a `SequenceModel`'s best next items."""

from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import require_int
from sampled_seq_loss.base.guards import nan_where
from sampled_seq_loss.base.keras_objects import restore, serializable
from sampled_seq_loss.base.names import MODEL_NAMES
from sampled_seq_loss.base.runtime import current_runtime
from sampled_seq_loss.base.tensors import EMPTY, drop, size_of
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Config, Nested
from sampled_seq_loss.batch.id_sets import read_id_sets
from sampled_seq_loss.batch.last_steps import last_states
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.layers.kept_table import KeptTable
from sampled_seq_loss.models.model_inputs import Specs, pad_ragged
from sampled_seq_loss.models.next_item import check_last_steps, left_out_ids
from sampled_seq_loss.models.serving import ServedModel


@serializable
class Recommender(ServedModel):
    """From a `SequenceModel`'s inputs to `{"ids", "scores"}`, each `[B, k]`, by its weights."""

    def __init__(self, model: ServedModel, k: int, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False} | kwargs)
        self.model, self.k = model, require_int("k", k, 1, model.head.vocab_size)
        self.supports_masking, self.built = True, True

    def __call__(self, inputs: Nested, *args: Any, **kwargs: Any) -> dict[str, tf.Tensor]:
        return super().__call__(pad_ragged(inputs, self.model.body), *args, **kwargs)

    @without_autograph
    def call(self, inputs: Nested) -> dict[str, tf.Tensor]:
        model, head = self.model, self.model.head
        hidden = model(inputs, training=False, logits=False)
        last = last_states(read_states(hidden, MODEL_NAMES), MODEL_NAMES)
        states = nan_where(last.values, check_last_steps(inputs, hidden, head))
        left_out, checks = left_out_ids(model.seen, inputs, model.body, head), []
        if model.seen is not None:  # The search would refuse them under its own name for them.
            sizes = size_of(states, 0), head.vocab_size
            checks.append(read_id_sets("seen", left_out, *sizes, current_runtime()).ids)
        with tf.control_dependencies(checks):
            scores, ids = head.top_k(states, self.k, left_out)
        if last.mask is None:
            return {"ids": ids, "scores": scores}
        is_empty = ~tf.cast(last.mask, tf.bool)[:, None]
        return {"ids": tf.where(is_empty, EMPTY, ids), "scores": drop(scores, is_empty)}

    def compute_mask(self, inputs: Nested, mask: Nested) -> None:
        """The results have no time axis."""

    @property
    def _kept_table(self) -> KeptTable:
        return self.model._kept_table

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
