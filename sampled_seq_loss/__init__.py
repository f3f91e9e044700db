"""Sampled and exact softmax losses for variable-length sequences in TensorFlow."""

from sampled_seq_loss import compat
from sampled_seq_loss._layer import SampledSoftmax
from sampled_seq_loss._loss_scaling import RowLossScaleOptimizer
from sampled_seq_loss._losses import full_softmax_loss, sampled_softmax_loss, token_log_probs
from sampled_seq_loss._merging import merge_rows
from sampled_seq_loss._model import SequenceModel
from sampled_seq_loss._perplexity import Perplexity
from sampled_seq_loss._row_adam import RowAdam
from sampled_seq_loss._samplers import (
    LogUniformSampler,
    SampleRequest,
    UniformSampler,
    UnigramSampler,
)

__version__ = "0.1.0"

__all__ = [
    "LogUniformSampler",
    "Perplexity",
    "RowAdam",
    "RowLossScaleOptimizer",
    "SampleRequest",
    "SampledSoftmax",
    "SequenceModel",
    "UniformSampler",
    "UnigramSampler",
    "compat",
    "full_softmax_loss",
    "merge_rows",
    "sampled_softmax_loss",
    "token_log_probs",
]
