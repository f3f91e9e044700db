import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.base.test_replicas import fixed_draw
from tests.small_models import V, make_data, make_model, table_sized_ops, weights_of
from tests.support import assert_all_close, mirrored

# The batches of two rows have 9, 2, 0 and 6 real tokens.
X, Y = make_data(lengths=(5, 4, 1, 1, 0, 0, 3, 3))


def row_adam(**options):
    return ssl.RowAdam(0.1, epsilon=0.01, weight_decay=0.1, global_clipnorm=0.5, **options)


def trained(optimizer, batch_size, strategy=None, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        model = make_model(tied=True, sampler=fixed_draw, dense={"kernel_regularizer": "l2"})
        model.compile(optimizer(), **options)
    model._untracked.training_loss = None  # It takes long to trace.
    model.fit(X, Y, batch_size, epochs=2, shuffle=False, verbose=0, class_weight={2: 3.0})
    return model


@pytest.mark.parametrize("way", ["graph", "xla", "mirrored and scaled"])
def test_accumulated_batches_give_the_step_of_one_that_holds_them_all(way):
    def optimizer():
        inner = row_adam(gradient_accumulation_steps=4)
        return ssl.RowLossScaleOptimizer(inner, 8.0) if "scaled" in way else inner

    model = trained(
        optimizer, 2, mirrored() if "mirrored" in way else None, jit_compile=way == "xla"
    )
    # Under XLA padding lists row 0, which then pays its weight decay sooner.
    found, expected = (
        [x[way == "xla" :] for x in weights_of(one)]
        for one in (model, trained(row_adam, 8, run_eagerly=True))
    )
    assert_all_close(found, expected, 1e-5)
    assert model.optimizer.iterations.numpy() == 2


def test_in_a_loop_it_takes_the_mean_skips_a_fault_and_keeps_its_config():
    def rows(values, ids):
        return tf.IndexedSlices(tf.constant(values), tf.constant(ids))

    def after(optimizer, *steps):
        variables = [tf.Variable([1.0, 2.0, 3.0]), tf.Variable(1.0), tf.Variable(1.0)]
        for gradients in steps:
            optimizer.apply([*gradients, None], variables)
        return [x.numpy() for x in variables]

    optimizer = ssl.RowAdam.from_config(row_adam(gradient_accumulation_steps=2).get_config())
    first, second = (
        [rows([0.2], [0]), tf.constant(0.1)],
        [rows([0.1, 0.4], [0, 2]), tf.constant(0.3)],
    )
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        found = after(optimizer, first, [rows([np.nan], [1]), tf.constant(0.1)], second, first)
        assert_all_close(
            found, after(row_adam(), [rows([0.15, 0.2], [0, 2]), tf.constant(0.2)]), 1e-6
        )
    with pytest.raises(ValueError, match="always sparse or always dense"):
        optimizer.apply([tf.ones([3]), tf.constant(0.1), None])


def test_nothing_of_the_tables_size_is_computed_or_kept():
    model = make_model(tied=True, sampler=ssl.UniformSampler())
    model.compile(row_adam(gradient_accumulation_steps=2))
    model._untracked.training_loss = None  # Its rare exact scores read the table.
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, autograph=False)
    assert {op.op for op in table_sized_ops(step, (X, Y))} == {"ReadVariableOp"}
    step((X, Y))
    kept = [x for sums in model.optimizer._accumulation._sums for x in sums.variables]
    assert 0 < max(len(x.numpy()) for x in kept) < V / 2


def test_a_fit_that_ends_before_the_first_update_leaves_the_weights_and_a_load_drops_it(tmp_path):
    model = make_model(sampler=fixed_draw)
    model.compile(ssl.RowAdam(0.1, gradient_accumulation_steps=2, use_ema=True), run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    before, loss = weights_of(model), model.evaluate(X, Y, verbose=0)
    model.save_weights(path := tmp_path / "start.weights.h5")
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    logs = model.fit(X, Y, validation_data=(X, Y), callbacks=[swap], verbose=0).history
    assert_all_close([*weights_of(model), *logs["val_loss"]], [*before, loss], 1e-6)

    results = []
    for _ in range(2):
        model.load_weights(path)
        model.fit(X[:2], Y[:2], batch_size=1, shuffle=False, verbose=0)
        results.append(weights_of(model))
    assert_all_close(*results, 0)
    assert not np.allclose(results[0][0], before[0])


def test_a_keras_optimiser_that_accumulates_is_refused():
    model = make_model()
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), run_eagerly=True)
    with pytest.raises(ValueError, match=r"must be a RowAdam.* Adam with 2"):
        model.train_on_batch(X, Y)
