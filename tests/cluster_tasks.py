"""The programs of `test_clusters.py`. Each joins a cluster for good, so needs its own process."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from common import cluster
from measuring.sockets import bytes_of
from sampled_seq_loss.base.merging import merge_on_first_replica
from tests.base import test_replicas as replicas
from tests.small_models import make_model, numpy_logits, numpy_losses, weights_of
from tests.support import assert_all_close

# The table takes 25.6 MB, the bias 0.8, and the rows of a step under 0.01.
V, H, S, FEW_BYTES = 200_000, 32, 64, 100_000


def workers():
    x, y = replicas.X, replicas.Y
    cluster.start({"worker": 2})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert strategy.num_replicas_in_sync == 2
    expected = replicas.after_one_large_batch(keras.optimizers.Adam(0.1), 2)
    expected_by_rows = replicas.after_row_adam_on_one_device(2)
    with strategy.scope():
        model = make_model(tied=True, sampler=replicas.fixed_draw)
        model.compile(keras.optimizers.Adam(0.1), metrics=[ssl.Perplexity()])
    history = model.fit(x, y, validation_data=(x, y), epochs=2, shuffle=False, verbose=0).history
    assert_all_close(weights_of(model), expected, 1e-5)
    exact = numpy_losses(numpy_logits(model, x), y)[y > 0].mean()
    assert history["val_perplexity"][-1] == pytest.approx(np.exp(exact), rel=1e-5)

    with strategy.scope():
        model = make_model(tied=True, sampler=replicas.fixed_draw)
        model.compile(ssl.RowLossScaleOptimizer(replicas.row_adam()))
    model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    assert_all_close(weights_of(model), expected_by_rows, 1e-5)

    with strategy.scope():
        head, optimizer = ssl.SampledSoftmax(V, S), replicas.row_adam()
        head.build([None, H])
        optimizer.build(head.trainable_variables)

    def step():
        with tf.GradientTape() as tape:
            loss = head.loss([[1, V - 1]], tf.ones([1, 2, H]))
        optimizer.apply(tape.gradient(loss, head.trainable_variables))
        return tf.distribute.get_replica_context().all_gather(loss[None], 0)

    run = tf.function(lambda: strategy.run(step))
    assert 0 < bytes_of(run) < FEW_BYTES
    first, second = run().numpy()
    assert first != second  # Each has its own negatives.

    # Only the second worker overflows, and both must learn of it.
    own = np.inf if strategy.cluster_resolver.task_id else 1.0
    merged = strategy.run(lambda: merge_on_first_replica([tf.constant([own])]))
    assert not np.isfinite(merged).any()
    strategy.reduce("SUM", strategy.run(lambda: tf.constant(1)), None)  # Both got this far.


def servers():
    cluster.start({"worker": 1, "ps": 2})
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    spec = resolver.cluster_spec()
    server = tf.distribute.Server(spec, resolver.task_type, resolver.task_id, "grpc")
    if resolver.task_type == "ps":
        server.join()
    strategy = tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc"),
        tf.distribute.experimental.partitioners.FixedShardsPartitioner(2),
    )
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        head = ssl.SampledSoftmax(V, S, sampler=ssl.UniformSampler(), seed=3)
        head.build([None, H])
        shards = [part for whole in head.trainable_variables for part in whole.value.variables]
        optimizer = replicas.row_adam()
        optimizer.build(shards)
    assert len({shard.device for shard in shards[:2]}) == 2
    labels, hidden = [[1, V - 1, 1]], np.random.default_rng(0).normal(size=[1, 3, H]).astype("f")
    table, bias = (tf.Variable(whole.numpy()) for whole in head.trainable_variables)

    uniform = {"num_sampled": S, "sampler": ssl.UniformSampler()}
    guided = {"num_sampled": S, "sampler": ssl.GuidedSampler(), "seed": [1, 2]}

    def step():
        for options in (uniform, {"training": False}):
            with tf.GradientTape() as tape:
                loss = head.loss(labels, hidden, **options)
            optimizer.apply(tape.gradient(loss, shards), shards)

    def scores(table, bias, sources):
        with tf.GradientTape() as tape:
            loss = ssl.sampled_softmax_loss(labels, hidden, table, bias, **guided)
        return [
            loss,
            sum(tf.size(x.indices) for x in tape.gradient(loss, sources)),
            ssl.full_softmax_loss(labels, hidden, table, bias),
            ssl.label_ranks(labels, hidden, table, bias),
            ssl.top_k(hidden, table, bias, k=3, exclude=[5]).indices,
        ]

    train = tf.function(lambda: strategy.run(step))
    evaluate = tf.function(lambda: scores(head.embeddings, head.bias, shards))
    assert 0 < bytes_of(lambda: coordinator.schedule(train).fetch()) < FEW_BYTES
    assert 0 < bytes_of(lambda: coordinator.schedule(evaluate).fetch()) < FEW_BYTES

    local = replicas.row_adam()
    for options in [x for i in range(2) for x in (uniform | {"seed": [3, i]}, {"training": False})]:
        with tf.GradientTape() as tape:
            loss = ssl.sampled_softmax_loss(labels, hidden, table, bias, **options)
        local.apply(tape.gradient(loss, [table, bias]), [table, bias])
    assert_all_close([v.numpy() for v in head.trainable_variables], [table, bias], 1e-5)
    exact = scores(table, bias, [table, bias])
    assert_all_close(coordinator.schedule(evaluate).fetch(), exact, 1e-4)

    with strategy.scope(), pytest.raises(NotImplementedError, match="ClusterCoordinator"):
        ssl.SequenceModel(keras.layers.Identity(), head).fit(hidden, labels)


if __name__ == "__main__":
    {"workers": workers, "servers": servers}[sys.argv[1]]()
    print("passed", flush=True)
