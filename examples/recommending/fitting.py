"""Trains a SASRec with early stopping, and scores it and a popularity baseline."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss
from recommending import sasrec
from recommending.splitting import Cases, Splits
from sampled_seq_loss import SampledSoftmax, SequenceModel
from text_data.batching import Ids
from text_data.errors import InputError
from text_data.vocabulary import PAD

SamplerName = Literal["unigram", "uniform", "in_batch", "guided", "full"]

_VALIDATION_CASES, _PATIENCE = 10_000, 10
_LEAST_STEPS_PER_EPOCH, _LEAST_TOKENS = 32, 128
_EVALUATION_ROWS, _EVALUATION_IDS = 512, 2**16


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags of `recommend.py` that shape a model and its training."""

    hidden_size: int
    blocks: int
    window: int
    dropout: float
    sampler: SamplerName
    num_sampled: int
    learning_rate: float
    max_tokens: int
    epochs: int
    k: int
    seed: int
    repeats: bool


def make_model(counts: Ids, attributes: Ids | None, settings: Settings) -> SequenceModel:
    """`counts` are those of the training events. It has no bias, which a new item would lack."""
    size, width = len(counts), settings.hidden_size
    if attributes is None:
        items = sasrec.embedding(size, width, "items")
    else:
        items = sasrec.ItemTower.of(attributes, int(np.count_nonzero(counts)) + 1, width)
    samplers: dict[str, Callable[[], sampled_seq_loss.Sampler]] = {
        "unigram": lambda: sampled_seq_loss.UnigramSampler(counts),
        "in_batch": lambda: sampled_seq_loss.InBatchSampler(counts),
        "guided": sampled_seq_loss.GuidedSampler,
    }
    head = SampledSoftmax(
        size,
        size if settings.sampler == "full" else settings.num_sampled,
        sampler=samplers.get(settings.sampler, sampled_seq_loss.UniformSampler)(),
        use_bias=False,
        ignore_class=PAD,
        exclude=[PAD],
        **{"tie_to" if attributes is None else "tower": items},
    )
    body = sasrec.make_body(items, settings.window, settings.blocks, settings.dropout)
    return ranker(body, head, settings.repeats)


def popularity_model(counts: Ids) -> SequenceModel:
    """Gives each item its count as its logit, whatever the history."""
    nothing = keras.layers.Embedding(len(counts), 1, "zeros", mask_zero=True)
    body = keras.Sequential([keras.Input([None], dtype="int32"), nothing])
    head = SampledSoftmax(len(counts), tie_to=nothing, exclude=[PAD])
    model = SequenceModel(body, head)
    head.bias.assign(counts)
    return model


def train(model: SequenceModel, splits: Splits, settings: Settings) -> None:
    """Leaves `model` with the weights of the epoch that validated best."""
    batches, steps = _training_batches(splits.train, settings)
    rate = keras.optimizers.schedules.CosineDecay(settings.learning_rate, steps * settings.epochs)
    # The batches have many lengths, and XLA would compile each.
    model.compile(sampled_seq_loss.RowAdam(rate), metrics=_metrics(settings.k), jit_compile=False)
    model.optimizer.build(model.trainable_variables)  # Inside the step, that would trace it twice.
    watched, start = f"val_ndcg_at_{settings.k}", time.perf_counter()

    def report(epoch: int, logs: dict[str, float]) -> None:
        if not math.isfinite(logs["val_loss"]):
            raise InputError(f"The loss is {logs['val_loss']}. Lower --learning_rate.")
        print(
            f"Epoch {epoch + 1:3}: loss {logs['loss']:.3f}, validation NDCG@{settings.k} "
            f"{logs[watched]:.4f}, {time.perf_counter() - start:.0f} s",
            flush=True,
        )

    model.fit(
        batches,
        steps_per_epoch=steps,
        epochs=settings.epochs,
        validation_data=_evaluation_batches(splits.valid.sample(_VALIDATION_CASES)),
        callbacks=[
            keras.callbacks.LambdaCallback(on_epoch_end=report),
            keras.callbacks.EarlyStopping(watched, patience=_PATIENCE, restore_best_weights=True),
        ],
        shuffle=False,
        verbose=0,
    )


def judge(model: SequenceModel, k: int, repeats: bool) -> SequenceModel:
    """The same weights, compiled for `score`, with the history left in or out."""
    ranking = ranker(model.body, model.head, repeats)
    # TensorFlow takes five traced models in one program for a mistake, and warns.
    ranking.compile(metrics=_metrics(k), run_eagerly=True, jit_compile=False)
    return ranking


def score(model: SequenceModel, cases: Cases, k: int) -> list[float]:
    """Recall, NDCG and MRR over all items. The cases that the model cannot know are misses."""
    found = model.evaluate(_evaluation_batches(cases), verbose=0, return_dict=True)
    return [found[metric.name] * len(cases.labels) / cases.total for metric in _metrics(k)]


def padded_batches(
    rows: Sequence[Ids], max_ids: int = _EVALUATION_IDS, max_rows: int = _EVALUATION_ROWS
) -> Iterator[tuple[np.ndarray, Ids]]:
    """Batches of rows of similar lengths, each after its rows' places in the list."""
    order = np.argsort([-len(row) for row in rows], kind="stable")
    while len(order):
        longest = max(len(rows[order[0]]), 1)
        places, order = np.split(order, [np.clip(max_ids // longest, 1, max_rows)])
        yield places, keras.utils.pad_sequences([rows[i] for i in places], longest, padding="post")


def ranker(body: keras.Model, head: SampledSoftmax, repeats: bool) -> SequenceModel:
    """With `repeats`, it may rank the items of a history too."""
    return SequenceModel(body, head, seen=None if repeats else keras.layers.Identity())


def _metrics(k: int) -> list[keras.Metric]:
    return [
        sampled_seq_loss.RecallAtK(k),
        sampled_seq_loss.NDCG(k),
        sampled_seq_loss.MeanReciprocalRank(),
    ]


def _evaluation_batches(cases: Cases) -> tf.data.Dataset:
    labels = np.array(cases.labels, np.int32)
    batches = [(ids, labels[rows]) for rows, ids in padded_batches(cases.histories)]
    signature = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))


def _training_batches(rows: list[Ids], settings: Settings) -> tuple[tf.data.Dataset, int]:
    """Endless epochs, in which each event but a user's first is a label once; and their steps.

    On rows as short as these, NumPy is several times faster than `batch_by_tokens`.
    """
    window, rng = settings.window, np.random.default_rng(settings.seed)
    pieces = [
        row[max(end - window - 1, 0) : end] for row in rows for end in range(len(row), 1, -window)
    ]
    # A small file needs small batches, to have enough steps.
    enough = max(sum(map(len, pieces)) // _LEAST_STEPS_PER_EPOCH, _LEAST_TOKENS)
    size = min(settings.max_tokens, enough)

    def epoch() -> list[tuple[Ids, Ids]]:
        shuffled = [pieces[i] for i in rng.permutation(len(pieces))]
        batches = [ids for _, ids in padded_batches(shuffled, size, size)]
        return [(batches[i][:, :-1], batches[i][:, 1:]) for i in rng.permutation(len(batches))]

    steps, signature = len(epoch()), (tf.TensorSpec([None, None], tf.int32),) * 2
    return tf.data.Dataset.from_generator(epoch, output_signature=signature).repeat(), steps
