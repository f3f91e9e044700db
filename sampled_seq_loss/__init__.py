"""Sampled and exact softmax losses for variable-length sequences in TensorFlow."""

from sampled_seq_loss._indexing import merge_rows
from sampled_seq_loss._losses import full_softmax_loss, sampled_softmax_loss, token_log_probs
from sampled_seq_loss._samplers import (
    LogUniformSampler,
    SampleRequest,
    UniformSampler,
    UnigramSampler,
)

__version__ = "0.1.0"

__all__ = [
    "LogUniformSampler",
    "SampleRequest",
    "UniformSampler",
    "UnigramSampler",
    "full_softmax_loss",
    "merge_rows",
    "sampled_softmax_loss",
    "token_log_probs",
]
