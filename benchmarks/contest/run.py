"""Trains one model in several ways, side by side, and records perplexity against time."""

import itertools
import math
import time
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss
from common import batches as batching
from common import options, program
from common.vocabulary import PAD, UNKNOWN
from contest.methods import Method
from contest.task import Task
from contest.transformer import Transformer
from translating import lexicon
from workloads import losses
from workloads.inputs import LossInputs

_WARM_UP_SHARE, _LAST_RATE_SHARE = 0.04, 0.02
# Turns are short enough for all to meet the same load, and long enough to keep the cache warm.
_STEPS_PER_TURN = 10


class Run:
    """One method's model, which starts from the same weights as every other's."""

    def __init__(self, task: Task, method: Method, seed: int = 0, width: int | None = None) -> None:
        self.task, self.method, self.steps = task, method, round(task.steps * method.stretch)
        self.seed, self.step, self.seconds = seed, 0, 0.0
        self.curve: list[tuple[float, float]] = []  # Seconds of training, and perplexity.
        keras.utils.set_random_seed(seed)
        model = Transformer(task.source_size, task.counts, width or options.HIDDEN_SIZE.value)
        model(tuple(map(tf.constant, batching.pad(task.train[:1]))))
        if task.former_ids is not None:
            model.table.assign(tf.gather(model.table, task.former_ids))
        self.model, self.sampler = model, method.sampler and method.sampler(task.counts)
        self.optimizer = method.optimizer(_schedule(self.steps))
        self.optimizer.build(model.trainable_variables)

        start = time.perf_counter()
        if method.translations and task.source_size:
            table = lexicon.likely_translations(task.train, task.source_size, method.translations)
            self.lexicon = tf.constant(table)
        self.setup_seconds = time.perf_counter() - start
        self._batches = task.batches(seed, method.max_classes)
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
        batches = batching.by_rows(self.task.valid, self.task.batch_size, 0)
        total, count = np.array([self._score(batch) for batch in batches], np.float64).sum(0)
        perplexity = math.exp(total / count)
        self.curve.append((self.setup_seconds + self.seconds, perplexity))

    def sampling_report(self) -> str:
        """The library's report on this method's sample, for a batch from all over the corpus."""
        train, size = self.task.train, self.task.batch_size
        batch = batching.pad(train[:: max(len(train) // size, 1)][:size])
        labels, hidden = self._forward(tuple(map(tf.constant, batch)))
        report = sampled_seq_loss.sampling_report(
            labels,
            hidden,
            self.model.table,
            self.model.bias,
            num_sampled=self.method.num_sampled,
            sampler=self.sampler,
            ignore_class=PAD,
            likely=tf.gather(self.lexicon, batch[0]) if self.method.translations else None,
        )
        return str(report)

    def _forward(self, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        return batch[-1][:, 1:], self.model((*batch[:-1], batch[-1][:, :-1]))

    def _train_step(self, batch: tuple[tf.Tensor, ...], classes: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = self._loss(batch, classes)
        variables = self.model.trainable_variables
        gradients = tape.gradient(loss, variables)
        if self.method.by_rows:
            rows, output = tf.range(len(self.task.counts)), (self.model.table, self.model.bias)
            gradients = [
                tf.IndexedSlices(tf.convert_to_tensor(gradient), rows)
                if any(variable is x for x in output)
                else gradient
                for gradient, variable in zip(gradients, variables, strict=True)
            ]
        if not isinstance(self.optimizer, sampled_seq_loss.RowAdam):
            gradients = sampled_seq_loss.merge_rows(gradients)
        self.optimizer.apply(gradients, variables)
        return loss

    def _loss(self, batch: tuple[tf.Tensor, ...], classes: tf.Tensor) -> tf.Tensor:
        (labels, hidden), method = self._forward(batch), self.method
        table, bias, real = self.model.table, self.model.bias, labels != PAD
        if method.is_dense:
            return losses.dense(LossInputs(labels, hidden, tf.cast(real, tf.float32), table, bias))
        seed = tf.stack([self.seed, tf.cast(self.optimizer.iterations, tf.int32)])
        likely = classes if method.max_classes else None
        if method.translations:
            likely = tf.gather(self.lexicon, batch[0])
        return sampled_seq_loss.sampled_softmax_loss(
            labels,
            hidden,
            table,
            bias,
            num_sampled=method.num_sampled,
            ignore_class=PAD,
            sampler=self.sampler,
            seed=seed,
            likely=likely,
        )

    def _score_batch(self, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        """The summed loss of the known words, and their number."""
        labels, hidden = self._forward(batch)
        known = (labels != PAD) & (labels != UNKNOWN)
        total = sampled_seq_loss.full_softmax_loss(
            labels, hidden, self.model.table, self.model.bias, weights=known, reduction="sum"
        )
        return total, tf.math.count_nonzero(known)


def _schedule(steps: int) -> keras.optimizers.schedules.LearningRateSchedule:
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
    with program.progress_bar("Turns", total=points * turns) as bar:
        for turn in range(1, points * turns + 1):
            for run in runs:
                run.train_to(run.steps * turn // (points * turns))
                if turn % turns == 0:
                    run.validate()
            bar.update()
