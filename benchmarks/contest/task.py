"""What a contest trains on."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

import sampled_seq_loss
from common import batches as batching
from common.batches import Batch, Example, Ids
from common.vocabulary import PAD, UNKNOWN


@dataclasses.dataclass(frozen=True)
class Task:
    """A corpus as ids, and how long to train on it."""

    train: Sequence[Example]
    valid: Sequence[Example]
    source_size: int | None  # None for a language model.
    counts: np.ndarray  # Of each target word.
    batch_size: int
    epochs: int
    most_steps: int | None = None
    former_ids: np.ndarray | None = None  # Of each target word, if they were shuffled.

    @property
    def steps(self) -> int:
        steps = self.epochs * math.ceil(len(self.train) / self.batch_size)
        return min(steps, self.most_steps or steps)

    def shuffled(self) -> "Task":
        """The same task with the target words numbered at random. Each keeps its first vector."""
        kept = max(PAD, UNKNOWN) + 1
        former = np.arange(len(self.counts))
        np.random.default_rng(0).shuffle(former[kept:])
        ids = np.argsort(former)
        train, valid = (
            [(*example[:-1], ids[example[-1]].tolist()) for example in part]
            for part in (self.train, self.valid)
        )
        return dataclasses.replace(
            self, train=train, valid=valid, counts=self.counts[former], former_ids=former
        )

    def batches(self, seed: int, max_classes: int | None) -> Iterator[tuple[Batch, Ids]]:
        """Training batches without end, each with the classes of its part of the corpus.

        Without `max_classes` the corpus is not cut into parts, and the classes are empty.
        """
        for epoch in itertools.count():
            epoch_seed, examples = [seed, epoch], self.train
            parts = [(slice(None), np.zeros(0, np.int32))]
            if max_classes:
                order = np.random.default_rng(epoch_seed).permutation(len(examples))
                examples = [examples[i] for i in order]
                targets = [example[-1] for example in examples]
                parts = sampled_seq_loss.partition_corpus(targets, max_classes)
            for rows, classes in parts:
                for batch in batching.by_rows(examples[rows], self.batch_size, epoch_seed):
                    yield batch, classes
