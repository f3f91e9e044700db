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
    return _ranking(body, head, settings.repeats)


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
    ndcg = sampled_seq_loss.NDCG(settings.k)
    # The batches have many lengths, and XLA would compile each.
    model.compile(sampled_seq_loss.RowAdam(rate), metrics=[ndcg], jit_compile=False)
    model.optimizer.build(model.trainable_variables)  # Inside the step, that would trace it twice.
    watched, start = f"val_{ndcg.name}", time.perf_counter()

    def report(epoch: int, logs: dict[str, float]) -> None:
        if not math.isfinite(logs["val_loss"]):
            raise InputError(f"The loss is {logs['val_loss']}. Lower --learning_rate.")
        print(
            f"Epoch {epoch + 1:3}: loss {logs['loss']:.3f}, validation NDCG@{settings.k} "
            f"{logs[watched]:.4f}, {time.perf_counter() - start:.0f} s",
            flush=True,
        )

    model.fit(
        batches.repeat(),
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


def score(model: SequenceModel, cases: Cases, k: int, repeats: bool) -> list[float]:
    """Recall, NDCG and MRR over all items. The cases that the model cannot know are misses."""
    judge = _ranking(model.body, model.head, repeats)
    metrics = [
        sampled_seq_loss.RecallAtK(k),
        sampled_seq_loss.NDCG(k),
        sampled_seq_loss.MeanReciprocalRank(),
    ]
    judge.compile(metrics=metrics, run_eagerly=True)  # One pass would not repay the tracing.
    found = judge.evaluate(_evaluation_batches(cases), verbose=0, return_dict=True)
    return [found[metric.name] * len(cases.labels) / cases.total for metric in metrics]


def history_batches(histories: Sequence[Ids]) -> Iterator[tuple[np.ndarray, Ids]]:
    """Padded batches of histories of similar lengths, each after its rows' places in the list."""
    order = np.argsort([-len(history) for history in histories], kind="stable")
    while len(order):
        longest = max(len(histories[order[0]]), 1)
        rows, order = np.split(order, [np.clip(_EVALUATION_IDS // longest, 1, _EVALUATION_ROWS)])
        yield rows, keras.utils.pad_sequences([histories[i] for i in rows], longest, padding="post")


def _ranking(body: keras.Model, head: SampledSoftmax, repeats: bool) -> SequenceModel:
    return SequenceModel(body, head, seen=None if repeats else keras.layers.Identity())


def _evaluation_batches(cases: Cases) -> tf.data.Dataset:
    labels = np.array(cases.labels, np.int32)
    batches = [(ids, labels[rows]) for rows, ids in history_batches(cases.histories)]
    signature = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))


def _training_batches(rows: list[Ids], settings: Settings) -> tuple[tf.data.Dataset, int]:
    """Each event but a user's first is a label once an epoch. Also gives an epoch's steps."""
    window = settings.window
    pieces = [
        row[max(end - window - 1, 0) : end] for row in rows for end in range(len(row), 1, -window)
    ]
    lengths = [len(piece) for piece in pieces]
    # A small file needs small batches, to have enough steps.
    max_tokens = min(
        settings.max_tokens, max(sum(lengths) // _LEAST_STEPS_PER_EPOCH, _LEAST_TOKENS)
    )
    examples = (
        tf.data.Dataset.from_tensor_slices(
            tf.RaggedTensor.from_row_lengths(np.concatenate(pieces), lengths)
        )
        .shuffle(len(pieces), settings.seed)
        .map(lambda ids: (ids[:-1], ids[1:]))
    )
    batches = sampled_seq_loss.batch_by_tokens(examples, max(max_tokens, window), max_length=window)
    steps = int(batches.reduce(0, lambda count, _: count + 1))
    return batches, steps
