"""A `SequenceModel` of format 1 or 2 took an `activity_regularizer` on its head, and ignored it."""

from sampled_seq_loss.base.upgrades import upgrade_head
from sampled_seq_loss.layers.head import SampledSoftmax


@upgrade_head.register
def _without_activity_regularizer(head: SampledSoftmax) -> None:
    head.activity_regularizer = None
