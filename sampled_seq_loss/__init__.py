"""Sampled and exact softmax losses for variable-length sequences in TensorFlow."""

from sampled_seq_loss import compat
from sampled_seq_loss._bias import UnigramBias
from sampled_seq_loss._counting import count_labels
from sampled_seq_loss._ctc import ctc_loss
from sampled_seq_loss._decoding import decode
from sampled_seq_loss._finite import check_finite
from sampled_seq_loss._in_batch import InBatchSampler
from sampled_seq_loss._layer import SampledSoftmax
from sampled_seq_loss._learned import LearnedUnigramSampler
from sampled_seq_loss._loss_scaling import RowLossScaleOptimizer
from sampled_seq_loss._losses import full_softmax_loss, sampled_softmax_loss, token_log_probs
from sampled_seq_loss._masked import masked_cross_entropy, masked_log_softmax, masked_softmax
from sampled_seq_loss._merging import merge_rows
from sampled_seq_loss._model import SequenceModel
from sampled_seq_loss._partition import partition_corpus
from sampled_seq_loss._perplexity import Perplexity
from sampled_seq_loss._ranks import label_ranks
from sampled_seq_loss._report import sampling_report
from sampled_seq_loss._row_adam import RowAdam
from sampled_seq_loss._samplers import (
    LogUniformSampler,
    SampleRequest,
    UniformSampler,
    UnigramSampler,
)
from sampled_seq_loss._search import top_k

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
    "check_finite",
    "compat",
    "count_labels",
    "ctc_loss",
    "decode",
    "full_softmax_loss",
    "label_ranks",
    "masked_cross_entropy",
    "masked_log_softmax",
    "masked_softmax",
    "merge_rows",
    "partition_corpus",
    "sampled_softmax_loss",
    "sampling_report",
    "token_log_probs",
    "top_k",
]
