"""Drop-ins for `tf.compat.v1.losses` and `tfa.seq2seq`, which can also sample.

They keep the originals' arguments and results, so that a program changes only its import.
"""

from sampled_seq_loss.compat.sampled_function import sampled_loss_function
from sampled_seq_loss.compat.seq2seq import SequenceLoss, sequence_loss
from sampled_seq_loss.compat.v1 import sparse_softmax_cross_entropy

__all__ = ["SequenceLoss", "sampled_loss_function", "sequence_loss", "sparse_softmax_cross_entropy"]
