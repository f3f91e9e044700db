"""The `class_weight` of `fit`, in a variable, so that other weights need no other trace."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from sampled_seq_loss.base.checks import is_integer
from sampled_seq_loss.base.replicas import local_copy, variable_of_each_replica

ClassWeight: TypeAlias = Mapping[int, float] | npt.ArrayLike


class ClassWeights:
    """To Keras this is a plain object, so it is not saved."""

    def __init__(self) -> None:
        self.is_set = False
        self._variable: tf.Variable | None = None
        self._copies: tuple[tf.Variable, ...] = ()

    def set(self, given: ClassWeight | None, size: int, strategy: tf.distribute.Strategy) -> None:
        """For the steps from now on."""
        self.is_set = False
        if given is None:
            return
        weights = _read(given, size)
        if self._variable is None:
            self._variable, self._copies = variable_of_each_replica(weights, strategy)
        for copy in self._copies:
            copy.assign(weights)
        self.is_set = True

    def options(self) -> dict[str, tf.Variable]:
        """Those for a loss."""
        return {"class_weights": local_copy(self._variable)} if self.is_set else {}


def _read(given: ClassWeight, size: int) -> npt.NDArray[np.float64]:
    rule = f"`class_weight` must be a dict from ids in [0, V) to numbers, or [V], with V={size}."
    if isinstance(given, Mapping):
        if wrong := [key for key in given if not (is_integer(key) and 0 <= key < size)]:
            raise ValueError(f"{rule} Received: the key {wrong[0]!r}.")
        ids, values, shape = list(given), np.asarray(list(given.values())), (len(given),)
    else:
        ids, values, shape = [*range(size)], np.asarray(given), (size,)
    if values.shape != shape or values.dtype.kind not in "biuf":
        raise ValueError(f"{rule} Received: {values.dtype} of shape {values.shape}.")
    weights = np.ones(size)
    weights[np.array(ids, int)] = values
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"`class_weight` must be finite, and 0 or more. Received: {weights[bad[0]]} for class "
            f"{bad[0]}."
        )
    return weights
