"""What a sampler is: the question that it is asked, and the answer that it gives."""

import dataclasses
from typing import Protocol, TypeAlias

import tensorflow as tf

from sampled_seq_loss.base.seeds import uniform
from sampled_seq_loss.base.types import Flag, Size, TableLike, TensorLike
from sampled_seq_loss.projection.computed import Embeddings

# The ids `[G, S]`, and the expected counts of the labels `[N]` and of the ids `[G, S]`.
Draw: TypeAlias = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """What a `Sampler` is asked for. Later versions may add fields.

    Where a step has several labels, each of them counts as a token here.

    Attributes:
        num_sampled: S, the number of ids in each draw.
        vocab_size: V, the number of classes.
        labels: `[N]` int32, the packed tokens' labels.
        seed: `[2]` int64, for `tf.random.stateless_*`.
        num_groups: G, the number of independent draws. It may be a scalar tensor.
        groups: `[N]` int32, the draw that each token uses.
        streams: None, or under XLA `[G]` int32: each group's number if those of nothing but
            padding are not counted. Indexing random numbers by it keeps padding out of a draw.
        hidden: `[N, H]`, the tokens' hidden states.
        real: `[N]` bool. All are true, except under XLA, where padding stays among the tokens.
        embeddings: The table, as given to the loss.
        bias: The bias, as given to the loss.
        training: If false, a sampler must learn nothing from the call. It may be a scalar tensor.

    Examples:
        >>> from sampled_seq_loss import UniformSampler
        >>> request = SampleRequest(num_sampled=4, vocab_size=8, labels=[5], seed=[1, 2])
        >>> ids, true_count, sampled_count = UniformSampler()(request)
        >>> ids.shape.as_list(), true_count.numpy().tolist()
        ([1, 4], [0.5])
    """

    num_sampled: int
    vocab_size: int
    labels: TensorLike
    seed: TensorLike
    num_groups: Size = 1
    groups: tf.Tensor | None = None
    streams: tf.Tensor | None = None
    hidden: tf.Tensor | None = None
    real: tf.Tensor | None = None
    embeddings: Embeddings | None = None
    bias: TableLike | None = None
    training: Flag = True


class Sampler(Protocol):
    """The type of `sampler`: any function or object that answers a `SampleRequest`.

    Use it in annotations. A sampler need not inherit from it.

    Examples:
        >>> from sampled_seq_loss import sampled_softmax_loss
        >>> def all_but_the_last(request: SampleRequest):
        ...     ids = tf.tile(tf.range(request.num_sampled)[None], [request.num_groups, 1])
        ...     return ids, tf.ones_like(request.labels, tf.float32), tf.ones_like(ids, tf.float32)
        >>> sampler: Sampler = all_but_the_last
        >>> hidden, table = tf.ones([1, 8]), tf.zeros([5, 8])
        >>> loss = sampled_softmax_loss([4], hidden, table, num_sampled=4, sampler=sampler)
        >>> round(float(loss), 3)  # ln 5
        1.609
    """

    def __call__(self, request: SampleRequest, /) -> Draw:
        """Draws S ids for each of G groups of tokens.

        A class's expected count is the mean number of times that it appears among its group's S
        ids. The id -1 leaves a place empty.

        Returns:
            `(ids, true_expected_count, sampled_expected_count)`, shaped `[G, S]`, `[N]` and
                `[G, S]`: the ids, and the expected counts of the labels and of the ids.
        """


def jitter(request: SampleRequest, width: int) -> tf.Tensor:
    """`[G, width]` random numbers between 0 and 1, which padding does not change."""
    numbers = uniform([request.num_groups, width], request.seed)
    return numbers if request.streams is None else tf.gather(numbers, request.streams)
