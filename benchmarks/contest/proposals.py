"""Proposals that follow the hidden states. Each picks a batch's `likely` classes."""

import abc

import tensorflow as tf

import sampled_seq_loss
from contest.transformer import Transformer

_POOL, _HEAD, _TOKENS_PER_SCORER = 16384, 256, 4
_CENTROIDS, _STEPS_PER_REFRESH = 128, 50


class Proposal(abc.ABC):
    """Picks the `size` classes to which the batch seems to give the most probability."""

    def __init__(self, model: Transformer, size: int) -> None:
        self.table, self.bias, self.size = model.table, model.bias, size
        self.vocab_size = int(self.table.shape[0])

    def __call__(self, states: tf.Tensor, num_sampled: int, seed: tf.Tensor) -> tf.Tensor:
        """Ids for `[N, H]` states, other than those that the default sampler always draws."""
        ids, masses = self.masses(tf.stop_gradient(states), seed)
        is_open = self._draw(num_sampled, ids, seed)[1] < 1
        best = tf.math.top_k(tf.where(is_open, masses, -1), self.size, sorted=False).indices
        return tf.gather(ids, best)

    @abc.abstractmethod
    def masses(self, states: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Some ids, and an estimate of the probability that the states give each in all."""

    def _draw(self, size: int, labels: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        request = sampled_seq_loss.SampleRequest(
            num_sampled=size, vocab_size=self.vocab_size, labels=labels, seed=seed
        )
        return sampled_seq_loss.LogUniformSampler()(request)


class TwoPass(Proposal):
    """As in TAPAS: a forward pass scores a large static sample, and its best classes are kept.

    Only the quarter of the tokens that look likeliest to want a rare class score all of it.
    """

    def masses(self, states: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = min(_POOL, self.vocab_size - 1)
        pool = self._draw(size, tf.zeros([0], tf.int32), seed + 2**20)[0][0]
        with tf.control_dependencies([states]):
            keys, bias = (
                tf.stop_gradient(tf.gather(x.value, pool)) for x in (self.table, self.bias)
            )
        head = tf.matmul(states, keys[:_HEAD], transpose_b=True) + bias[:_HEAD]
        typical = tf.reduce_mean(keys[_HEAD :: size // _HEAD], 0)
        lead = tf.reduce_logsumexp(head, 1) - tf.linalg.matvec(states, typical)
        scorers = tf.math.top_k(-lead, (tf.size(lead) - 1) // _TOKENS_PER_SCORER + 1).indices
        logits = tf.matmul(tf.gather(states, scorers), keys, transpose_b=True) + bias
        rare = _column_sums(tf.nn.softmax(logits))[_HEAD:]
        return pool, tf.concat([_column_sums(tf.nn.softmax(head)), rare], 0)


class Quantised(Proposal):
    """As in MIDX: a row of the table stands for the sum of two centroids, refreshed by k-means."""

    def __init__(self, model: Transformer, size: int) -> None:
        super().__init__(model, size)
        first = self.table.numpy()[: 2 * _CENTROIDS]
        self.books = tf.Variable(first.reshape(2, _CENTROIDS, -1), trainable=False)
        self.codes = tf.Variable(tf.zeros([2, self.vocab_size], tf.int32), trainable=False)
        self.calls = tf.Variable(0, trainable=False)

    def masses(self, states: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        tf.cond(self.calls.assign_add(1) % _STEPS_PER_REFRESH == 1, self._refresh, tuple)
        cells, prior = self.codes[0] * _CENTROIDS + self.codes[1], tf.nn.softmax(self.bias)
        sizes = tf.math.unsorted_segment_sum(prior, cells, _CENTROIDS**2)
        one, other = (
            tf.nn.softmax(tf.matmul(states, book, transpose_b=True))
            for book in tf.unstack(self.books)
        )
        totals = tf.reduce_sum(one @ tf.reshape(sizes, [_CENTROIDS, -1]) * other, 1, keepdims=True)
        per_cell = tf.matmul(tf.math.divide_no_nan(one, totals), other, transpose_a=True)
        return tf.range(self.vocab_size), prior * tf.gather(tf.reshape(per_cell, [-1]), cells)

    def _refresh(self) -> tuple[()]:
        """One round of k-means on the rows, and one on what their centroids leave over."""
        rest, books, codes = tf.stop_gradient(self.table), [], []
        for book in tf.unstack(self.books):
            nearness = tf.matmul(rest, book, transpose_b=True) - tf.reduce_sum(book**2, 1) / 2
            codes.append(tf.argmax(nearness, 1, tf.int32))
            books.append(tf.math.unsorted_segment_mean(rest, codes[-1], _CENTROIDS))
            rest -= tf.gather(books[-1], codes[-1])
        self.books.assign(books)
        self.codes.assign(codes)
        return ()


def _column_sums(matrix: tf.Tensor) -> tf.Tensor:
    """On the CPU a product is quicker than `tf.reduce_sum`."""
    return tf.matmul(tf.ones([1, tf.shape(matrix)[0]]), matrix)[0]
