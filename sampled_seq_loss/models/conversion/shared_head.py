"""A head that has the weights of a model's own final layer."""

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import serializable
from sampled_seq_loss.base.private_apis import set_untracked, unwrap_variable
from sampled_seq_loss.models import tying
from sampled_seq_loss.models.conversion.trunk import Trunk
from sampled_seq_loss.models.dense_layers import for_transpose
from sampled_seq_loss.models.head import SampledSoftmax


@serializable
class SharedHead(SampledSoftmax):
    """Uses the model's own bias, and its own table if that is `[V, H]`.

    A sparse gradient has rows, so in place of an `[H, V]` kernel the head trains a transposed
    copy, which `synchronizing` writes back.
    """

    kernel: keras.Variable | None  # The variable that the copy stands for.

    def attach(self, trunk: Trunk) -> None:
        """Names the layer that the head stands in for. It comes before `build`."""
        final = self._final = trunk.final
        copies = final.is_transposed and not trunk.cut.reads_matrix and not self._is_computed
        set_untracked(self, "kernel", final.matrix if copies else None)
        set_untracked(self, "_bias_of_model", trunk.bias)

    @property
    def _is_computed(self) -> bool:
        return not isinstance(self._final.matrix, keras.Variable)

    def get_build_config(self) -> None:
        """The trainer builds the head, once it is attached."""

    def _build_table(self, width: int) -> None:
        if (kernel := self.kernel) is None:
            return
        self._table = self._add(
            kernel.name,  # For an optimiser that picks variables by their names.
            (self.vocab_size, width),
            lambda shape, dtype: tf.transpose(unwrap_variable(kernel)),
            dtype=kernel.dtype,
            regularizer=for_transpose(kernel.regularizer),
            constraint=for_transpose(kernel.constraint),
        )
        # Of the kernel when the two last agreed. As a weight, it is restored with them.
        self._fingerprints = self._add(
            "fingerprints",
            (2,),
            lambda shape, dtype: _fingerprints_of(kernel),
            dtype="int64",
            trainable=False,
            aggregation="none",
        )
        self.follow_freezing()

    def _build_bias(self) -> None:
        set_untracked(self, "bias", self._bias_of_model)

    def _own_variables(self) -> dict[str, keras.Variable]:
        return {}

    @property
    def embeddings(self) -> keras.Variable | tf.Tensor:
        """The `[V, H]` table."""
        if self.kernel is not None and not self._is_computed:
            return self._table
        if not self._final.is_transposed:
            return self._final.matrix
        return tying.as_table(self._final.matrix)

    def check_logits(self) -> None:
        """Refuses a subclass of a reversible embedding that makes its logits in another way."""
        owner = self._final.owner
        if self._final.is_reversible and not tying.is_like_table(owner, self._logits_of_tie):
            self._final.refuse(f"the `call` of {type(owner).__name__} does not give its table's")

    def follow_freezing(self) -> None:
        """Makes the copy as trainable as the kernel is now."""
        if self.kernel is not None:
            self._table.trainable = self.kernel.trainable

    def kernel_has_changed(self, quickly: bool) -> bool:
        """Whether something else has written to it. `quickly` looks at one number of each class."""
        if self.kernel is None:
            return False
        return bool(
            _fingerprint_of(self.kernel, quickly) != self._fingerprints.numpy()[int(quickly)]
        )

    def read_kernel(self) -> None:
        """Makes the copy from the kernel again."""
        if self.kernel is not None:
            self._table.assign(tf.transpose(unwrap_variable(self.kernel)))
            self._fingerprints.assign(_fingerprints_of(self.kernel))

    def write_kernel(self) -> None:
        """Gives the kernel what the copy has learned."""
        if self.kernel is not None:
            self.kernel.assign(tf.transpose(unwrap_variable(self._table)))
            self._fingerprints.assign(_fingerprints_of(self.kernel))


def _fingerprint_of(kernel: keras.Variable, first_row_only: bool) -> tf.Tensor:
    numbers = unwrap_variable(kernel)[0] if first_row_only else unwrap_variable(kernel)
    return tf.bitcast(tf.fingerprint(tf.reshape(numbers, [1, -1]))[0], tf.int64)


def _fingerprints_of(kernel: keras.Variable) -> tf.Tensor:
    return tf.stack([_fingerprint_of(kernel, first_row_only) for first_row_only in (False, True)])
