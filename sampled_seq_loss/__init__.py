"""Sampled and exact softmax losses for variable-length sequences in TensorFlow."""

import sampled_seq_loss.base.versions  # noqa: F401 (first, to say what to install)
from sampled_seq_loss import compat, saved
from sampled_seq_loss.base.merging import merge_rows
from sampled_seq_loss.batch.bucketing import batch_by_tokens
from sampled_seq_loss.diagnostics.finite import check_finite
from sampled_seq_loss.diagnostics.report import SamplingReport, sampling_report
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.losses.ctc import ctc_loss
from sampled_seq_loss.losses.distillation import distillation_loss
from sampled_seq_loss.losses.full import full_softmax_loss, token_log_probs
from sampled_seq_loss.losses.masked_softmax import (
    masked_cross_entropy,
    masked_log_softmax,
    masked_softmax,
)
from sampled_seq_loss.losses.sampled import sampled_softmax_loss
from sampled_seq_loss.losses.statistics import TokenStatistics, token_statistics
from sampled_seq_loss.metrics.perplexity import Perplexity
from sampled_seq_loss.metrics.ranking import NDCG, MeanReciprocalRank, RecallAtK
from sampled_seq_loss.models.conversion.trainer import from_model
from sampled_seq_loss.models.model import SequenceModel
from sampled_seq_loss.models.plain_checkpoint import PlainModelCheckpoint
from sampled_seq_loss.models.resizing.resize import resize_vocabulary
from sampled_seq_loss.optimizers.loss_scaling import RowLossScaleOptimizer
from sampled_seq_loss.optimizers.row_adam import RowAdam
from sampled_seq_loss.projection.computed import ComputedTable
from sampled_seq_loss.projection.teachers import Teacher
from sampled_seq_loss.sampling.bias import UnigramBias
from sampled_seq_loss.sampling.counting import count_labels
from sampled_seq_loss.sampling.guided import GuidedSampler
from sampled_seq_loss.sampling.in_batch import InBatchSampler
from sampled_seq_loss.sampling.learned import LearnedUnigramSampler
from sampled_seq_loss.sampling.partition import partition_corpus
from sampled_seq_loss.sampling.request import Sampler, SampleRequest
from sampled_seq_loss.sampling.samplers import LogUniformSampler, UniformSampler, UnigramSampler
from sampled_seq_loss.search.decoding import Decoded, decode
from sampled_seq_loss.search.ranks import label_ranks
from sampled_seq_loss.search.top_classes import TopK, top_k

__version__ = "0.3.0"

__all__ = [
    "NDCG",
    "ComputedTable",
    "Decoded",
    "GuidedSampler",
    "InBatchSampler",
    "LearnedUnigramSampler",
    "LogUniformSampler",
    "MeanReciprocalRank",
    "Perplexity",
    "PlainModelCheckpoint",
    "RecallAtK",
    "RowAdam",
    "RowLossScaleOptimizer",
    "SampleRequest",
    "SampledSoftmax",
    "Sampler",
    "SamplingReport",
    "SequenceModel",
    "Teacher",
    "TokenStatistics",
    "TopK",
    "UniformSampler",
    "UnigramBias",
    "UnigramSampler",
    "batch_by_tokens",
    "check_finite",
    "compat",
    "count_labels",
    "ctc_loss",
    "decode",
    "distillation_loss",
    "from_model",
    "full_softmax_loss",
    "label_ranks",
    "masked_cross_entropy",
    "masked_log_softmax",
    "masked_softmax",
    "merge_rows",
    "partition_corpus",
    "resize_vocabulary",
    "sampled_softmax_loss",
    "sampling_report",
    "token_log_probs",
    "token_statistics",
    "top_k",
]

# The subpackages are private, so they are not offered as attributes of the package.
del saved  # Imported for what it registers.
for _name in [name for name in globals() if name[0] != "_" and name not in __all__]:
    del globals()[_name]
