"""Trains one model in several ways, side by side, and records perplexity against time."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import proposals
import sampled_seq_loss
import transformer
from text_data import batching, lexicon
from text_data.batching import Batch, Example
from text_data.vocabulary import PAD, UNKNOWN
from text_training import options, progress

_WARM_UP_SHARE, _LAST_RATE_SHARE = 0.04, 0.02
# Turns are short enough for all to meet the same load, and long enough to keep the cache warm.
_STEPS_PER_TURN = 10


@dataclasses.dataclass(frozen=True)
class Task:
    """A corpus as ids, and how long to train on it."""

    train: Sequence[Example]
    valid: Sequence[Example]
    source_size: int | None
    counts: np.ndarray
    batch_size: int
    epochs: int

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(len(self.train) / self.batch_size)


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to train. Without `num_sampled` it is a plain full softmax."""

    title: str
    num_sampled: int | None = None
    translations: int = 0  # For each source word, as `likely` classes.
    proposal: Callable[[transformer.Transformer], proposals.Proposal] | None = None
    max_classes: int | None = None  # In a part of the corpus.
    optimizer: Callable[..., keras.Optimizer] = sampled_seq_loss.RowAdam
    stretch: float = 1.0  # Its number of steps, over that of the task.


class Run:
    """One method's model, which starts from the same weights as every other's."""

    def __init__(self, task: Task, method: Method) -> None:
        self.task, self.method, self.steps = task, method, round(task.steps * method.stretch)
        self.step, self.seconds = 0, 0.0
        self.curve: list[tuple[float, float]] = []  # Seconds of training, and perplexity.
        keras.utils.set_random_seed(options.SEED.value)
        model = transformer.Transformer(task.source_size, task.counts, options.HIDDEN_SIZE.value)
        model(tuple(map(tf.constant, batching.pad(task.train[:1]))))
        self.model, self.proposal = model, method.proposal and method.proposal(model)
        self.optimizer = method.optimizer(_schedule(self.steps))
        self.optimizer.build(model.trainable_variables)

        start = time.perf_counter()
        if method.translations and task.source_size:
            table = lexicon.likely_translations(task.train, task.source_size, method.translations)
            self.lexicon = tf.constant(table)
        self.setup_seconds = time.perf_counter() - start
        self._batches = self._make_batches()
        grids = (tf.TensorSpec([None, None], tf.int32),) * len(task.train[0])
        classes = tf.TensorSpec([None], tf.int32)
        self._train = tf.function(self._train_step).get_concrete_function(grids, classes)
        self._score = tf.function(self._score_batch).get_concrete_function(grids)

    def train_to(self, step: int) -> None:
        batches = list(itertools.islice(self._batches, step - self.step))
        start = time.perf_counter()
        for batch, classes in batches:
            self._train(batch, classes).numpy()
        self.step, self.seconds = step, self.seconds + time.perf_counter() - start

    def validate(self) -> None:
        batches = batching.batches(self.task.valid, self.task.batch_size, 0)
        total, count = np.array([self._score(batch) for batch in batches], np.float64).sum(0)
        self.curve.append((self.setup_seconds + self.seconds, float(np.exp(total / count))))

    def report(self, **options: Any) -> Any:
        """The `sampling_report` of a batch of evenly spaced training examples."""
        train, size = self.task.train, self.task.batch_size
        batch = batching.pad(train[:: max(len(train) // size, 1)][:size])
        inputs = *self._forward(tuple(map(tf.constant, batch))), self.model.table, self.model.bias
        if self.method.translations:
            options["likely"] = tf.gather(self.lexicon, batch[0])
        return sampled_seq_loss.sampling_report(*inputs, ignore_class=PAD, **options)

    def _make_batches(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each batch, with the classes of its part of the corpus if there are parts."""
        for epoch in itertools.count():
            seed, examples = [options.SEED.value, epoch], self.task.train
            parts = [(slice(None), np.zeros(0, np.int32))]
            if self.method.max_classes:
                order = np.random.default_rng(seed).permutation(len(examples))
                examples = [examples[i] for i in order]
                targets = [example[-1] for example in examples]
                parts = sampled_seq_loss.partition_corpus(targets, self.method.max_classes)
            for rows, classes in parts:
                for batch in batching.batches(examples[rows], self.task.batch_size, seed):
                    yield batch, classes

    def _forward(self, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        return batch[-1][:, 1:], self.model((*batch[:-1], batch[-1][:, :-1]))

    def _train_step(self, batch: tuple[tf.Tensor, ...], classes: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = self._loss(batch, classes)
        variables = self.model.trainable_variables
        gradients = tape.gradient(loss, variables)
        if not isinstance(self.optimizer, sampled_seq_loss.RowAdam):
            gradients = sampled_seq_loss.merge_rows(gradients)
        self.optimizer.apply(gradients, variables)
        return loss

    def _loss(self, batch: tuple[tf.Tensor, ...], classes: tf.Tensor) -> tf.Tensor:
        (labels, hidden), method = self._forward(batch), self.method
        table, bias, real = self.model.table, self.model.bias, labels != PAD
        if method.num_sampled is None:
            states = tf.reshape(hidden, [-1, hidden.shape[-1]])
            logits = tf.nn.bias_add(tf.matmul(states, table, transpose_b=True), bias)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                tf.reshape(labels, [-1]), logits
            )
            weights = tf.cast(tf.reshape(real, [-1]), losses.dtype)
            return tf.reduce_sum(losses * weights) / tf.reduce_sum(weights)
        seed = tf.stack([options.SEED.value, tf.cast(self.optimizer.iterations, tf.int32)])
        likely = classes if method.max_classes else None
        if method.translations:
            likely = tf.gather(self.lexicon, batch[0])
        elif self.proposal:
            likely = self.proposal(hidden[real], method.num_sampled, seed)
        choice: dict[str, Any] = {"num_sampled": method.num_sampled, "likely": likely}
        return sampled_seq_loss.sampled_softmax_loss(
            labels, hidden, table, bias, ignore_class=PAD, seed=seed, **choice
        )

    def _score_batch(self, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        labels, hidden = self._forward(batch)
        known = (labels != PAD) & (labels != UNKNOWN)
        total = sampled_seq_loss.full_softmax_loss(
            labels, hidden, self.model.table, self.model.bias, weights=known, reduction="sum"
        )
        return total, tf.math.count_nonzero(known)


def _schedule(steps: int) -> Any:
    warm_up = round(steps * _WARM_UP_SHARE)
    return keras.optimizers.schedules.CosineDecay(
        0.0,
        steps - warm_up,
        _LAST_RATE_SHARE,
        warmup_target=options.LEARNING_RATE.value,
        warmup_steps=max(warm_up, 1),
    )


def race(runs: Sequence[Run], points: int) -> None:
    """Trains the runs in turns, and validates each `points` times at even distances."""
    turns = math.ceil(runs[0].task.steps / _STEPS_PER_TURN / points)
    with progress.progress_bar("Turns", total=points * turns) as bar:
        for turn in range(1, points * turns + 1):
            for run in runs:
                run.train_to(run.steps * turn // (points * turns))
                if turn % turns == 0:
                    run.validate()
            bar.update()
