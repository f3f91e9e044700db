"""Fine-tunes a KerasHub model with its own loss, or with one of the library's."""

import dataclasses
import itertools
import math
import re
import resource
import statistics
import sys
import time
from typing import NamedTuple

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import sampled_seq_loss
from text_data.batching import Ids
from text_data.errors import InputError
from text_training import progress
from tuning import corpus

LOSSES = ("dense", "exact", "guided", "static")

_WARM_UP_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Job:
    """What the runs have in common."""

    model: str
    train: Ids
    valid: Ids
    steps: int
    batch_size: int
    num_sampled: int
    learning_rate: float
    seed: int
    freezes_table: bool = False

    def batches(self) -> tf.data.Dataset:
        """The same for every loss. A short text is repeated."""
        rng, size = np.random.default_rng(self.seed), self.steps * self.batch_size
        epochs = [rng.permutation(len(self.train)) for _ in range(-(-size // len(self.train)))]
        return _as_dataset(self.train[np.concatenate(epochs)[:size]], self.batch_size)


class Result(NamedTuple):
    before: float | None  # The validation perplexity.
    after: float
    seconds: float  # The median step.
    peak: float  # MiB of the host's memory.


def load(job: Job) -> keras.Model:
    keras.utils.set_random_seed(job.seed)
    model = corpus.load_preset(keras_hub.models.CausalLM.from_preset, job.model)
    longest = getattr(model.backbone, "max_sequence_length", None) or math.inf
    if (window := job.train.shape[1] - 1) > longest:
        raise InputError(f"--window must be at most the model's {longest}. Received: {window}.")
    if job.freezes_table:
        model.backbone.token_embedding.trainable = False
    return model


def make_trainer(model: keras.Model, loss: str, job: Job) -> keras.Model:
    """What to call `fit` on. For the dense loss it shares every layer of `model`."""
    warm_up = math.ceil(job.steps * _WARM_UP_SHARE)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, max(job.steps - warm_up, 1), warmup_target=job.learning_rate, warmup_steps=warm_up
    )
    if loss == "dense":
        own = keras.Model(model.input, model.output)  # Its `fit` takes ids, and not text.
        own.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(True))
        return own

    vocab_size = model.backbone.vocabulary_size
    if loss == "exact":  # A sample of every class is the full softmax.
        trainer = sampled_seq_loss.from_model(model, num_sampled=vocab_size)
    elif loss == "guided":
        trainer = sampled_seq_loss.from_model(model, job.num_sampled)
    else:
        counts = np.bincount(job.train[:, 1:].ravel(), minlength=vocab_size)
        sampler = sampled_seq_loss.UnigramSampler(counts)
        trainer = sampled_seq_loss.from_model(model, job.num_sampled, sampler)
    # A table that gets only sparse gradients needs no momentum, which saves a copy of it.
    table = model.backbone.token_embedding.embeddings
    is_sparse = loss != "exact" and job.num_sampled < vocab_size and table.trainable
    sparse_only = [re.escape(table.path)] if is_sparse else []
    trainer.compile(sampled_seq_loss.RowAdam(rate, sparse_only=sparse_only))
    return trainer


def fine_tune(job: Job, loss: str, validates_first: bool, folder: str | None) -> Result:
    model = load(job)
    trainer, valid = make_trainer(model, loss, job), _as_dataset(job.valid, job.batch_size)

    def perplexity() -> float:
        return math.exp(trainer.evaluate(valid, verbose=0))

    before, ends = perplexity() if validates_first else None, [time.perf_counter()]

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
            if not math.isfinite(logs["loss"]):
                raise InputError(f"The {loss} loss is {logs['loss']}. Lower --learning_rate.")
            ends.append(time.perf_counter())
            bar.update()

    with progress.progress_bar(loss, job.steps, leave=False) as bar:
        trainer.fit(job.batches(), shuffle=False, verbose=0, callbacks=[Clock()])
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
    result = Result(before, perplexity(), seconds, _peak_memory())
    if folder:
        model.save_to_preset(folder)
    return result


def _as_dataset(windows: Ids, batch_size: int) -> tf.data.Dataset:
    ids, labels = windows[:, :-1], windows[:, 1:]
    inputs = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    return tf.data.Dataset.from_tensor_slices((inputs, labels)).batch(batch_size)


def _peak_memory() -> float:
    """macOS counts in bytes, and Linux in KiB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
