"""A trainer of format 2 saved its kernel twice, and between single steps only the copy was current.

Its head also saved a fingerprint of the kernel from when the two last agreed. The copy wins, unless
that shows that the kernel changed later.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.private_apis import unwrap_variable
from sampled_seq_loss.base.types import TensorLike
from sampled_seq_loss.base.upgrades import former_variable, upgraded_variables
from sampled_seq_loss.models.conversion.kernel_cache import KernelCache
from sampled_seq_loss.models.conversion.shared_head import SharedHead


@upgraded_variables.register
def _from_keras_file(head: SharedHead, store: Mapping) -> Mapping[str, TensorLike]:
    """The head had the copy, the fingerprints, the seed and the draws. The model has loaded."""
    if len(store.keys()) != 4:
        return store
    if (cache := head.cache) is not None:
        cache.table.value.assign(store["0"][...])
        _keep_the_newer(cache, store["1"][...])
    return {"0": store["2"], "1": store["3"]}


@former_variable.register
def _from_checkpoint(head: SharedHead, name: str) -> object:
    """TensorFlow tells nobody when it has restored all three, so the trainer's next use decides."""
    if (cache := head.cache) is None or name not in ("_table", "_fingerprints"):
        return None
    if name == "_table":
        return cache.table
    fingerprints = tf.Variable(tf.zeros([2], tf.int64), trainable=False)
    cache.after_restoring = lambda: _keep_the_newer(cache, fingerprints.numpy())
    return fingerprints


def _keep_the_newer(cache: KernelCache, fingerprints: np.ndarray) -> None:
    numbers = tf.reshape(unwrap_variable(cache.kernel), [1, -1])
    if tf.bitcast(tf.fingerprint(numbers)[0], tf.int64) == fingerprints[0]:
        cache.write_back()
