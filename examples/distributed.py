"""Trains a next-item model under a `tf.distribute` strategy, on made-up sequences.

    python examples/distributed.py --strategy=mirrored  # or multi_worker, or parameter_server

It starts the processes that it needs on this machine. With TF_CONFIG set, it is that one task.
"""

import logging

import keras
import numpy as np
import tensorflow as tf
from absl import flags

import sampled_seq_loss as seq
from common import cluster, program

STRATEGY = flags.DEFINE_enum(
    "strategy", "mirrored", ["mirrored", "multi_worker", "parameter_server"], "Where to train."
)
VOCAB_SIZE = flags.DEFINE_integer("vocab_size", 100_000, "The number of items.", 100, 10_000_000)
WORKERS = flags.DEFINE_integer("workers", 2, "Replicas, or processes that train.", 1, 8)
STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", lower_bound=1)

PAD, HIDDEN_SIZE, NUM_SAMPLED, BATCH_SIZE, MAX_LENGTH, RATE = 0, 32, 64, 64, 20, 0.02


def make_batches(count: int, seed: int) -> tf.data.Dataset:
    """Padded sequences in which an item is followed by its usual successor three times in four."""

    def popular(rng: np.random.Generator, size: int) -> np.ndarray:
        return (rng.zipf(1.5, size) - 1) % (VOCAB_SIZE.value - 1) + 1

    successor = popular(np.random.default_rng(0), VOCAB_SIZE.value)
    rng, rows = np.random.default_rng(seed), count * BATCH_SIZE
    items = [popular(rng, rows)]
    for _ in range(MAX_LENGTH):
        items.append(np.where(rng.random(rows) < 0.75, successor[items[-1]], popular(rng, rows)))
    ids = np.stack(items, 1).astype(np.int32)
    real = np.arange(MAX_LENGTH) < rng.integers(1, MAX_LENGTH + 1, [rows, 1])
    pairs = np.where(real, ids[:, :-1], PAD), np.where(real, ids[:, 1:], PAD)
    return tf.data.Dataset.from_tensor_slices(pairs).batch(BATCH_SIZE)


def train_with_fit(strategy: tf.distribute.Strategy) -> tuple[float, float]:
    """Every replica holds the whole model. Returns the perplexity before and after."""
    with strategy.scope():
        embed = keras.layers.Embedding(VOCAB_SIZE.value, HIDDEN_SIZE, "random_normal")
        body = keras.Sequential([keras.Input([None], dtype="int32"), embed])
        head = seq.SampledSoftmax(VOCAB_SIZE.value, NUM_SAMPLED, ignore_class=PAD)
        model = seq.SequenceModel(body, head)
        model.compile(seq.RowAdam(RATE), metrics=[seq.Perplexity()])

    # Every worker makes the same batches, and keeps its own part of each.
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    train = make_batches(300, seed=1).repeat().with_options(options)
    valid = make_batches(2, seed=2).with_options(options)
    _, before = model.evaluate(valid, verbose=0)
    model.fit(train, steps_per_epoch=STEPS.value, shuffle=False, verbose=0)
    _, after = model.evaluate(valid, verbose=0)
    return before, after


def normal(
    partition_shape: tf.TensorShape, partition_offset: object = None, **_: object
) -> tf.Tensor:
    """An initialiser for one shard. With these arguments, no machine ever holds a whole table."""
    return tf.random.normal(partition_shape, stddev=0.05)


class ShardedModel:
    """Each server holds a block of each table's rows. Create it in the strategy's scope."""

    def __init__(self, servers: int) -> None:
        shape = [VOCAB_SIZE.value, HIDDEN_SIZE]
        self.inputs = tf.Variable(normal, shape=shape, dtype=tf.float32)
        self.table = tf.Variable(normal, shape=shape, dtype=tf.float32)
        self.bias = tf.Variable(tf.zeros([VOCAB_SIZE.value]))
        # With one server there are no shards, and `flatten` gives the variables themselves.
        variables = [self.inputs, self.table, self.bias]
        self.shards = tf.nest.flatten(variables, expand_composites=servers > 1)
        # The low ids are the popular ones. The default sampler would fetch many more rows.
        self.sampler = seq.LogUniformSampler()
        self.optimizer = seq.RowAdam(RATE)
        self.optimizer.build(self.shards)

    def train_step(self, ids: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            hidden = tf.nn.embedding_lookup(self.inputs, ids)
            loss = seq.sampled_softmax_loss(
                labels,
                hidden,
                self.table,
                self.bias,
                num_sampled=NUM_SAMPLED,
                sampler=self.sampler,
                ignore_class=PAD,
            )
        self.optimizer.apply(tape.gradient(loss, self.shards), self.shards)

    def perplexity(self, ids: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Each server scores its own block."""
        hidden, table, bias = tf.nn.embedding_lookup(self.inputs, ids), self.table, self.bias
        loss = seq.full_softmax_loss(labels, hidden, table, bias, ignore_class=PAD)
        return tf.exp(loss)


def train_on_servers(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> tuple[float, ...]:
    """The chief schedules the steps on the workers. Returns the perplexity before and after."""
    servers = resolver.cluster_spec().num_tasks("ps")
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(servers)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model = ShardedModel(servers)
    valid_ids, valid_labels = next(iter(make_batches(2, seed=2).rebatch(2 * BATCH_SIZE)))

    @tf.function
    def train(batches: tf.distribute.DistributedIterator) -> None:
        strategy.run(model.train_step, next(batches))

    @tf.function
    def perplexity() -> tf.Tensor:
        return model.perplexity(valid_ids, valid_labels)

    before = coordinator.schedule(perplexity).fetch()
    # Each worker shuffles in its own way.
    data = coordinator.create_per_worker_dataset(lambda: make_batches(300, 1).shuffle(300).repeat())
    batches = iter(data)
    for _ in range(STEPS.value):
        coordinator.schedule(train, [batches])
    coordinator.join()
    return before, coordinator.schedule(perplexity).fetch()


def local_devices() -> list[str]:
    """The GPUs, or else the CPU split into logical devices."""
    if not tf.config.list_physical_devices("GPU"):
        parts = [tf.config.LogicalDeviceConfiguration()] * WORKERS.value
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return [device.name for device in devices[: WORKERS.value]]


def main() -> None:
    tf.get_logger().setLevel(logging.WARNING)
    if STRATEGY.value == "mirrored":
        before, after = train_with_fit(tf.distribute.MirroredStrategy(local_devices()))
    elif STRATEGY.value == "multi_worker":
        cluster.start({"worker": WORKERS.value})
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        before, after = train_with_fit(strategy)
        if not strategy.extended.should_checkpoint:  # Only the chief reports.
            return
    else:
        cluster.start({"chief": 1, "worker": WORKERS.value, "ps": 2})
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        if resolver.task_type != "chief":
            task = resolver.cluster_spec(), resolver.task_type, resolver.task_id
            tf.distribute.Server(*task, protocol="grpc").join()
        before, after = train_on_servers(resolver)
    print(f"Made-up data with {VOCAB_SIZE.value:,} items, {STRATEGY.value}, {STEPS.value} steps")
    print(f"Exact validation perplexity: {before:,.1f} before, {after:,.1f} after")


if __name__ == "__main__":
    program.run(main)
