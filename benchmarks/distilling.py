"""Distils a translator into one of half the width: `python benchmarks/distilling.py --pairs=...`.

The students start from the same weights and take the same batches. They learn from the labels
alone, and from an even mixture of those and the teacher, exactly and with a sample. `--steps`
limits their training.
"""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import dataclasses

import numpy as np
import sacrebleu
import tensorflow as tf
from absl import flags

import sampled_seq_loss as seq
from common import batches as batching
from common import options, program
from common.vocabulary import BOUNDARY, PAD
from contest.bitext import LONGEST, Bitext
from contest.methods import Method
from contest.run import Run, race
from contest.task import Task
from contest.transformer import Transformer
from measuring import on_tensorflow
from translating.pairs import Pairs
from translating.splitting import Subwords

PAIRS = flags.DEFINE_list("pairs", None, "TRAIN,VALID: sentence pairs, as for translate.py.")
VOCAB_SIZE = flags.DEFINE_integer("vocab_size", 16_000, "Subwords of both languages.", 64)
flags.register_validator(PAIRS, lambda x: x is None or len(x) == 2, "must be TRAIN,VALID")

_TEACHER_EPOCHS, _TEACHER_SAMPLE, _SAMPLE, _TEACHER_WEIGHT = 2, 4096, 1024, 0.5
_EVERY_CLASS = 2**31 - 1


class Student(Run):
    """Its method's `num_sampled` is that of both parts of its loss, with the guided sampler."""

    def __init__(self, task: Task, method: Method, teacher: Transformer, width: int) -> None:
        self.teacher = teacher
        super().__init__(task, method, width=width)

    def _loss(self, batch: tuple[tf.Tensor, ...], classes: tf.Tensor) -> tf.Tensor:
        (labels, hidden), table, bias = self._forward(batch), self.model.table, self.model.bias
        states = self.teacher((*batch[:-1], batch[-1][:, :-1]))
        seeds = [tf.stack([x, tf.cast(self.optimizer.iterations, tf.int32)]) for x in range(2)]
        size = self.method.num_sampled
        hard = seq.sampled_softmax_loss(
            labels,
            hidden,
            table,
            bias,
            num_sampled=size,
            sampler=seq.GuidedSampler(),
            seed=seeds[0],
            ignore_class=PAD,
        )
        teacher = seq.Teacher(states, self.teacher.table, self.teacher.bias)
        soft = seq.distillation_loss(
            teacher,
            hidden,
            table,
            bias,
            num_sampled=size,
            seed=seeds[1],
            labels=labels,
            ignore_class=PAD,
        )
        return (1 - _TEACHER_WEIGHT) * hard + _TEACHER_WEIGHT * soft


def bleu(model: Transformer, data: Bitext) -> float:
    """Of greedy translations of the validation pairs."""

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 2)
    def extend(source: tf.Tensor, prefix: tf.Tensor) -> tf.Tensor:
        best = seq.top_k(model((source, prefix))[:, -1], model.table, model.bias, k=1)
        return tf.concat([prefix, best.indices], 1)

    order, outputs = sorted(range(len(data.valid)), key=lambda i: len(data.valid[i][0])), []
    for start in range(0, len(order), options.BATCH_SIZE.value):
        source, _ = batching.pad([data.valid[i] for i in order[start:][: options.BATCH_SIZE.value]])
        prefix = np.full([len(source), 1], BOUNDARY, np.int32)
        while not (prefix[:, 1:] == BOUNDARY).any(1).all() and prefix.shape[1] < min(
            2 * source.shape[1] + 4, LONGEST
        ):
            prefix = extend(source, prefix).numpy()
        outputs += [data.splitter.join(data.target.decode(row[1:])) for row in prefix.tolist()]
    references = [data.valid_pairs[i][1].text.strip() for i in order]
    return sacrebleu.BLEU(force=True).corpus_score(outputs, [references]).score


def show(run: Run, data: Bitext) -> None:
    figures = f"{run.curve[-1][1]:12.2f}{bleu(run.model, data):8.2f}{run.seconds:9.0f}"
    print(f"{run.method.title:34}{run.steps:7,}{figures}", flush=True)


def main() -> None:
    train, valid = (Pairs(path) for path in PAIRS.value)
    splitter = Subwords.learn((side.text for pair in train for side in pair), VOCAB_SIZE.value)
    data, width = Bitext(train, valid, splitter), options.HIDDEN_SIZE.value
    sides = len(data.source), data.target.counts
    task = Task(data.train, data.valid, *sides, options.BATCH_SIZE.value, 1, options.STEPS.value)
    print(f"{on_tensorflow.describe_machine()}; V={len(task.counts):,}")
    print(f"{'':34}{'steps':>7}{'perplexity':>12}{'BLEU':>8}{'seconds':>9}")

    method = Method(f"Teacher, H={width}", _TEACHER_SAMPLE, seq.UnigramSampler)
    teacher = Run(dataclasses.replace(task, epochs=_TEACHER_EPOCHS, most_steps=None), method)
    race([teacher], 1)
    show(teacher, data)
    exact = Method("Labels alone", _EVERY_CLASS, by_rows=True)
    students = [
        Run(task, exact, width=width // 2),
        Student(
            task, dataclasses.replace(exact, title="Exact distillation"), teacher.model, width // 2
        ),
        Student(
            task, Method(f"Sampled distillation, S={_SAMPLE:,}", _SAMPLE), teacher.model, width // 2
        ),
    ]
    race(students, 1)
    for student in students:
        show(student, data)


if __name__ == "__main__":
    flags.mark_flag_as_required("pairs")
    flags.set_default(options.HIDDEN_SIZE, 128)
    flags.set_default(options.LEARNING_RATE, 4e-3)
    program.run(main)
