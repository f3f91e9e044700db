"""What a worker and its parameter servers exchange: `python benchmarks/traffic.py`.

It starts two servers and a worker as processes on this machine, and needs Linux.
"""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from absl import app

import sampled_seq_loss as seq
from common import cluster
from measuring.sockets import bytes_of

NUM_TOKENS, HIDDEN_SIZE, NUM_SAMPLED, VOCAB_SIZES = 256, 64, 1024, (50_000, 500_000)


def steps(strategy: tf.distribute.Strategy, vocab_size: int) -> dict[str, Callable[[], tf.Tensor]]:
    """Each makes its own batch on the worker, and returns one number."""
    with strategy.scope():
        table = tf.Variable(tf.random.normal([vocab_size, HIDDEN_SIZE], stddev=0.1))
        bias, optimizer = tf.Variable(tf.zeros([vocab_size])), seq.RowAdam(global_clipnorm=1.0)
        shards = [*table.variables, *bias.variables]
        optimizer.build(shards)

    def batch() -> tuple[tf.Tensor, tf.Tensor]:
        labels = tf.random.uniform([NUM_TOKENS], 1, vocab_size, tf.int32)
        return labels, tf.random.normal([NUM_TOKENS, HIDDEN_SIZE])

    def train(num_sampled: int, sampler: seq.Sampler | None = None) -> tf.Tensor:
        labels, hidden = batch()
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            loss = seq.sampled_softmax_loss(
                labels, hidden, table, bias, num_sampled=num_sampled, sampler=sampler
            )
        d_hidden, *gradients = tape.gradient(loss, [hidden, *shards])
        optimizer.apply(gradients, shards)
        return loss + tf.reduce_sum(d_hidden)

    sampled = functools.partial(train, num_sampled=NUM_SAMPLED)
    return {
        "exact evaluation": lambda: seq.full_softmax_loss(*batch(), table, bias),
        "label_ranks": lambda: tf.reduce_sum(seq.label_ranks(*batch(), table, bias)),
        "top_k": lambda: seq.top_k(batch()[1], table, bias, k=10, exclude=[0]).values[0, 0],
        "exact training": functools.partial(train, vocab_size),
        "guided training": functools.partial(sampled, sampler=seq.GuidedSampler()),
        "static training": functools.partial(sampled, sampler=seq.UniformSampler()),
        "default training": sampled,
    }


def main(_: list[str]) -> None:
    tf.get_logger().setLevel("WARNING")
    cluster.start({"worker": 1, "ps": 2})
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    server = tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc"
    )
    if resolver.task_type == "ps":
        server.join()
    # The coordinator shares the worker's process, whose sockets then see all of the traffic.
    strategy = tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.SimpleClusterResolver(
            resolver.cluster_spec(), rpc_layer="grpc"
        ),
        tf.distribute.experimental.partitioners.FixedShardsPartitioner(2),
    )
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def kilobytes(step: Callable[[], tf.Tensor]) -> float:
        run = tf.function(lambda: strategy.run(step))
        return bytes_of(lambda: np.asarray(coordinator.schedule(run).fetch())) / 1000

    print(f"N={NUM_TOKENS}, H={HIDDEN_SIZE}, S={NUM_SAMPLED}; kB both ways, for V in {VOCAB_SIZES}")
    for_each_size = [steps(strategy, size) for size in VOCAB_SIZES]
    for name in for_each_size[0]:
        sizes = (f"{kilobytes(found[name]):12,.0f}" for found in for_each_size)
        print(f"{name:20}{''.join(sizes)}", flush=True)


if __name__ == "__main__":
    app.run(main)
