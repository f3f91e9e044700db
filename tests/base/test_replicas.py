"""Two replicas on logical CPUs. Those in two processes are in `test_clusters.py`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss import compat
from sampled_seq_loss.base.replicas import call_unless
from tests.small_models import (
    H,
    Translator,
    V,
    dense_step,
    make_data,
    make_model,
    numpy_logits,
    numpy_losses,
    table_sized_ops,
    weights_of,
)
from tests.support import assert_all_close, mirrored

X, Y = make_data(lengths=(1, 9))


def per_replica(strategy, x, y):
    """A row for each replica, each padded to its own length."""

    def rows(context):
        row = context.replica_id_in_sync_group
        return tuple(tf.constant(np.trim_zeros(ids[row])[None]) for ids in (x, y))

    return strategy.experimental_distribute_values_from_function(rows)


def fixed_draw(request):
    """The same on every replica, so that one large batch can be compared."""
    ids = tf.constant([[1, 2, 3, 4, 9, 17, 20, 28]])
    return ids, tf.cast(request.labels + 1, tf.float32) / V, tf.cast(ids + 1, tf.float32) / V


def after_one_large_batch(optimizer, steps):
    """The weights after updates with the dense gradient of the sampled loss."""
    twin = make_model(tied=True, sampler=fixed_draw)
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = twin.head.loss(Y, twin.body(X))
        gradients = tape.gradient(loss, twin.trainable_variables)
        optimizer.apply(list(map(tf.convert_to_tensor, gradients)), twin.trainable_variables)
    return weights_of(twin)


def test_a_custom_loop_makes_the_update_of_one_large_batch():
    strategy = mirrored()
    with strategy.scope():
        model, optimizer = make_model(tied=True, sampler=fixed_draw), keras.optimizers.Adam(0.1)
        optimizer.build(model.trainable_variables)

    def step(batch):
        x, y = batch
        count = tf.distribute.get_replica_context().all_reduce("SUM", tf.math.count_nonzero(y))
        with tf.GradientTape() as tape:
            loss = model.head.loss(y, model.body(x), normalizer=count)
        gradients = ssl.merge_rows(tape.gradient(loss, model.trainable_variables))
        optimizer.apply(gradients, model.trainable_variables)

    run = tf.function(lambda batch: strategy.run(step, [batch]))
    for _ in range(2):
        run(per_replica(strategy, X, Y))
    assert_all_close(weights_of(model), after_one_large_batch(keras.optimizers.Adam(0.1), 2), 1e-5)


@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")  # Keras's own.
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: keras.optimizers.Adam(0.1),
        lambda: keras.optimizers.Adagrad(0.1, 1e-3, clipnorm=0.1),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0, global_clipnorm=0.1)),
    ],
    ids=["Adam", "clipnorm", "loss scaling"],
)
def test_fit_makes_the_update_of_one_large_batch(make_optimizer):
    with mirrored().scope():
        model = make_model(tied=True, sampler=fixed_draw)
        model.compile(make_optimizer())
    model.fit(X, Y, epochs=2, verbose=0)
    optimizer = make_optimizer()
    expected = after_one_large_batch(getattr(optimizer, "inner_optimizer", optimizer), 2)
    assert_all_close(weights_of(model), expected, 1e-5)


def row_adam():
    return ssl.RowAdam(0.1, epsilon=0.01, weight_decay=0.5, global_clipnorm=0.1)


def after_row_adam_on_one_device(steps):
    twin = make_model(tied=True, sampler=fixed_draw)
    twin.compile(row_adam(), run_eagerly=True)
    for _ in range(steps):
        twin.train_on_batch(X, Y)
    return weights_of(twin)


@pytest.mark.parametrize("scaled", [False, True])
def test_row_adam_needs_no_merging_and_reads_only_rows(scaled):
    strategy = mirrored()
    with strategy.scope():
        model = make_model(tied=True, sampler=fixed_draw)
        optimizer = ssl.RowLossScaleOptimizer(row_adam()) if scaled else row_adam()
        optimizer.build(model.trainable_variables)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = model.head.loss(batch[1], model.body(batch[0]), normalizer=np.count_nonzero(Y))
            loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))

    run = tf.function(lambda batch: strategy.run(step, [batch]))
    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors((X, Y)))
    for _ in range(2):
        run(batch)
    assert_all_close(weights_of(model), after_row_adam_on_one_device(2), 1e-5)
    for variable in [*model.trainable_variables, *optimizer.variables]:
        np.testing.assert_array_equal(*strategy.experimental_local_results(variable.value))
    whole = table_sized_ops(run, batch)
    assert all(op.op == "ReadVariableOp" and "embedding" in op.name for op in whole)


@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")
@pytest.mark.parametrize(
    ("scaling", "inner"),
    [
        (keras.optimizers.LossScaleOptimizer, keras.optimizers.SGD),
        (ssl.RowLossScaleOptimizer, ssl.RowAdam),
    ],
    ids=["Keras's", "ours"],
)
def test_an_overflow_on_the_second_replica_skips_the_step(scaling, inner):
    with mirrored().scope():
        model = make_model()
        model.body.layers[0].embeddings.assign(np.where(np.arange(V)[:, None] == 5, 1e37, [1] * H))
        model.compile(scaling(inner(), 1024.0))
    before = weights_of(model)
    model.fit(np.array([[1], [5]]), np.array([[1], [1]]), shuffle=False, verbose=0)
    assert_all_close(weights_of(model), before, 0)
    assert model.optimizer.dynamic_scale.numpy() == 512


def test_logs_and_added_losses_are_those_of_one_large_batch():
    def make():
        return make_model(dense={"kernel_regularizer": "l2"}, num_sampled=V)

    with mirrored().scope():
        model = make()
    model.compile("sgd", metrics=["accuracy", "perplexity"])
    twin = make()
    loss = dense_step(twin, keras.optimizers.SGD(), X, Y)
    logits = numpy_logits(twin, X)
    y = np.where(np.arange(9) % 2, logits.argmax(-1), Y)
    # The last validation batch leaves the second replica without a row.
    rows = [0, 1, 1]
    valid = X[rows], y[rows]
    history = model.fit(X, Y, validation_data=valid, batch_size=2, verbose=0).history
    real = X[rows] > 0
    mean = numpy_losses(logits, y)[rows][real].mean()
    expected = {
        "loss": loss,
        "val_loss": mean + float(sum(twin.losses)),
        "val_perplexity": np.exp(mean),
        "val_accuracy": (logits.argmax(-1) == y)[rows][real].mean(),
    }
    assert {name: value for name, (value,) in history.items()} == pytest.approx(expected, rel=1e-5)
    assert_all_close([model.predict(X, verbose=0)], [logits], 1e-5)


def test_a_mean_over_sequences_in_add_loss_counts_each_sequence_once():
    class Penalty(keras.layers.Layer):
        def call(self, states):
            self.add_loss(tf.reduce_mean(states**2))
            return states

    def make():
        return make_model(Penalty(), num_sampled=V, mask_zero=False, ignore_class=0)

    with mirrored().scope():
        model = make()
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    twin, data = make(), (X[[0, 1, 1]], Y[[0, 1, 1]])
    model.fit(*data, verbose=0)
    dense_step(twin, keras.optimizers.SGD(1.0), *data)
    assert_all_close(weights_of(model), weights_of(twin), 1e-5)


def test_an_unbuilt_model_takes_replicas_of_unequal_length():
    strategy = mirrored()
    with strategy.scope():
        model = ssl.SequenceModel(Translator(), ssl.SampledSoftmax(V, 8))
        model.compile("sgd")

    def batches(_):
        padded = tf.data.Dataset.from_tensor_slices((X, Y))
        rows = padded.map(lambda x, y: ({"source": x, "target": x[x > 0]}, y[y > 0]))
        return rows.batch(1)

    model.fit(strategy.distribute_datasets_from_function(batches), steps_per_epoch=1, verbose=0)
    assert model.optimizer.iterations.numpy() == 1
    assert isinstance(model.head.embeddings.value, tf.distribute.DistributedValues)


@pytest.mark.parametrize("source", ["layer", "generator"])
def test_each_replica_draws_its_own_negatives_at_every_step(source):
    strategy, hidden = mirrored(), tf.ones([1, 1, H])
    with strategy.scope():
        head = ssl.SampledSoftmax(1000, 20, seed=1)
        head.build(hidden.shape)
        options = {"seed": keras.random.SeedGenerator(1)} if source == "generator" else {}
    step = tf.function(lambda: strategy.run(lambda: head.loss([[3]], hidden, **options)))
    losses = [float(x) for _ in range(3) for x in strategy.experimental_local_results(step())]
    assert len(set(losses)) == 6


@pytest.mark.parametrize(
    ("size", "sampler"), [(1000, ssl.UniformSampler()), (300_000, None)], ids=["static", "default"]
)
def test_a_replica_reads_only_the_rows_that_it_needs(size, sampler):
    with mirrored().scope():
        table = tf.Variable(tf.zeros([size, H]))

    def step():
        with tf.GradientTape() as tape:
            loss = ssl.sampled_softmax_loss(
                [[3]], tf.ones([1, 1, H]), table, num_sampled=5, sampler=sampler
            )
        return tape.gradient(loss, table).values

    graph = tf.function(lambda: mirrored().run(step)).get_concrete_function().graph
    assert not [op for op in graph.get_operations() for x in op.outputs if x.shape[:1] == [size]]


def test_merge_rows_leaves_each_row_with_one_replica():
    strategy = mirrored()

    def merged(batch, **options):
        ids = batch[0][0]
        gradient = tf.IndexedSlices(tf.ones([tf.size(ids), 1]), ids, tf.constant([V, 1]))
        sparse, dense, nothing = ssl.merge_rows([gradient, ids, None], **options)
        assert dense is ids and nothing is None
        return sparse.indices, sparse.values[:, 0]

    for across in (True, False):
        batch, options = per_replica(strategy, X, Y), {"across_replicas": across}
        parts = strategy.experimental_local_results(strategy.run(merged, [batch], options))
        rows, values = (np.concatenate(side) for side in zip(*parts, strict=True))
        np.testing.assert_array_equal(np.bincount(rows, values), np.bincount(X[X > 0]))
        assert (len(set(rows)) == len(rows)) == across


def test_sequence_loss_in_fit_is_the_mean_over_all_replicas():
    def make():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input([None]), keras.layers.Embedding(V, V, mask_zero=True)]
        )
        model.compile(keras.optimizers.SGD(1.0), compat.SequenceLoss())
        return model

    with mirrored().scope():
        model = make()
    twin = make()
    # The second batch splits unevenly. Keras's own model fails if the first one does.
    data = X[[0, 1, 0, 1, 0, 1, 1]], Y[[0, 1, 0, 1, 0, 1, 1]]
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    losses = [one.fit(*data, **options).history["loss"] for one in (model, twin)]
    assert_all_close([losses[0], *weights_of(model)], [losses[1], *weights_of(twin)], 1e-5)


@pytest.mark.parametrize("skipping", [1, 2])
def test_call_unless_skips_on_all_replicas_or_on_none(skipping):
    with mirrored().scope():
        total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)

    def step():
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        call_unless(number == skipping, total.assign_add, tf.cast(number + 1, tf.float32))

    tf.function(lambda: mirrored().run(step))()
    assert total.numpy() == (0 if skipping == 1 else 3)
