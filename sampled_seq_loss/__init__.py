"""Sampled and exact softmax losses for variable-length sequences in TensorFlow."""

from sampled_seq_loss import compat
from sampled_seq_loss._bias import UnigramBias
from sampled_seq_loss._counting import count_labels
from sampled_seq_loss._in_batch import InBatchSampler
from sampled_seq_loss._layer import SampledSoftmax
from sampled_seq_loss._learned import LearnedUnigramSampler
from sampled_seq_loss._loss_scaling import RowLossScaleOptimizer
from sampled_seq_loss._losses import full_softmax_loss, sampled_softmax_loss, token_log_probs
from sampled_seq_loss._merging import merge_rows
from sampled_seq_loss._model import SequenceModel
from sampled_seq_loss._partition import partition_corpus
from sampled_seq_loss._perplexity import Perplexity
from sampled_seq_loss._report import sampling_report
from sampled_seq_loss._row_adam import RowAdam
from sampled_seq_loss._samplers import (
    LogUniformSampler,
    SampleRequest,
    UniformSampler,
    UnigramSampler,
)

__version__ = "0.1.0"

__all__ = [
    "InBatchSampler",
    "LearnedUnigramSampler",
    "LogUniformSampler",
    "Perplexity",
    "RowAdam",
    "RowLossScaleOptimizer",
    "SampleRequest",
    "SampledSoftmax",
    "SequenceModel",
    "UniformSampler",
    "UnigramBias",
    "UnigramSampler",
    "compat",
    "count_labels",
    "full_softmax_loss",
    "merge_rows",
    "partition_corpus",
    "sampled_softmax_loss",
    "sampling_report",
    "token_log_probs",
]
