"""A head that has the weights of a model's own final layer."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import serializable
from sampled_seq_loss.base.private_apis import CheckpointHook, set_untracked
from sampled_seq_loss.base.types import TensorLike
from sampled_seq_loss.base.upgrades import upgraded_variables
from sampled_seq_loss.layers import tying
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.models.conversion.kernel_cache import KernelCache
from sampled_seq_loss.models.conversion.trunk import Trunk


@serializable
class SharedHead(CheckpointHook, SampledSoftmax):
    """Uses the model's own bias, and its own table or a cache of its kernel."""

    def attach(self, trunk: Trunk) -> None:
        """Names the layer that the head stands in for. It comes before `build`."""
        final = self._final = trunk.final
        is_stored = isinstance(final.matrix, keras.Variable)
        if final.is_transposed and is_stored and not trunk.cut.reads_matrix:
            self._kept_table = KernelCache(final.matrix)
        set_untracked(self, "bias", trunk.bias)

    @property
    def cache(self) -> KernelCache | None:
        """There is none for a `[V, H]` table, and for a kernel that LoRA computes."""
        kept = self._kept_table
        return kept if isinstance(kept, KernelCache) and kept.kernel is self._final.matrix else None

    def get_build_config(self) -> None:
        """The trainer builds the head, once it is attached."""

    def _build_table(self, width: int) -> None:
        """The model has it."""

    def _build_bias(self) -> None:
        """The model has it."""

    def _own_variables(self) -> dict[str, keras.Variable]:
        return {}

    @property
    def embeddings(self) -> keras.Variable | tf.Tensor:
        """The `[V, H]` table."""
        self._final.check()  # It may have been quantised since.
        if (cache := self.cache) is not None and cache.is_filled:
            return cache.table
        if cache is not None and tf.executing_eagerly():
            cache.release()
        matrix = self._final.matrix
        return tying.as_table(matrix) if self._final.is_transposed else matrix

    def __dir__(self) -> list[str]:
        """Keras reads each listed attribute to save a layer, which would transpose the kernel."""
        return [name for name in super().__dir__() if name != "embeddings"]

    def check_logits(self) -> None:
        """Refuses a subclass of a reversible embedding that makes its logits in another way."""
        owner = self._final.owner

        def logits_of(hidden: tf.Tensor) -> tf.Tensor:
            return self._plain_logits(hidden, tying.cap_of(owner))

        if self._final.is_reversible and not tying.is_like_table(owner, logits_of):
            self._final.refuse(f"the `call` of {type(owner).__name__} does not give its table's")

    def load_own_variables(self, store: Mapping[str, TensorLike]) -> None:
        super().load_own_variables(upgraded_variables(self, store))
