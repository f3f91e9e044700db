import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss import compat
from tests.small_models import make_data, make_model, weights_of
from tests.support import LOSSES, assert_all_close, loss_and_gradients, make_batch, run

BATCH = make_batch(lengths=(2, 0, 5, 1))  # 8 tokens in 20 positions
BATCH.weights[2, 1] = 0  # And now 7, with a hole.


@pytest.mark.parametrize(
    ("name", "budget"), [*((name, 9) for name in LOSSES), ("sequence", 7), ("batch", 100)]
)
def test_a_budget_changes_no_result(name, budget):
    batch = BATCH.replace(hidden=np.where(BATCH.real[..., None], BATCH.hidden, np.nan))
    options = {"weights": batch.weights, "exclude": sorted({*range(12)} - {*batch.labels.flat})}
    assert_all_close(
        loss_and_gradients("xla", LOSSES[name], batch, max_tokens=budget, **options),
        loss_and_gradients("eager", LOSSES[name], batch, **options),
    )


def test_a_budget_below_the_number_of_groups_with_a_shorter_time_axis():
    batch = make_batch(lengths=(0, 0, 1, 0, 0, 2))
    batch.labels, batch.weights = (
        np.pad(x, [[0, 0], [0, 3]]) for x in (batch.labels, batch.weights)
    )
    loss = functools.partial(LOSSES["sequence"], reduction="none")
    assert_all_close(
        loss_and_gradients("xla", loss, batch, weights=batch.weights, max_tokens=4),
        loss_and_gradients("eager", loss, batch, weights=batch.weights),
    )


def test_the_compiled_products_have_the_size_of_the_budget():
    def text(**options):
        def loss(labels, hidden):
            return LOSSES["batch"](labels, hidden, BATCH.table, ignore_class=0, **options)

        compiled = tf.function(loss, autograph=False, jit_compile=True)
        return compiled.experimental_get_compiler_ir(*map(tf.constant, BATCH.inputs[:2]))("hlo")

    assert "f64[20,5]" in text()
    assert "f64[9,5]" in (budgeted := text(max_tokens=9)) and "f64[20,5]" not in budgeted


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_overflow_is_an_error_that_says_where(mode):
    message = "at most `max_tokens`=4 real tokens. Received: 7, too many from row 2, step 3 on"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        loss_and_gradients(mode, LOSSES["batch"], BATCH, weights=BATCH.weights, max_tokens=4)


def test_under_xla_an_overflow_gives_nan_for_the_tokens_without_room_and_for_any_sum():
    def scores(labels, hidden, weights, **options):
        return ssl.token_log_probs(labels, hidden, BATCH.table, weights=weights, **options)

    inputs = *BATCH.inputs[:2], BATCH.weights
    expected = scores(*inputs).numpy()
    expected[[2, 2, 3], [3, 4, 0]] = np.nan
    np.testing.assert_allclose(
        run("xla", functools.partial(scores, max_tokens=4), *inputs), expected
    )
    options = {"weights": BATCH.weights, "max_tokens": 6, "reduction": "none"}
    for result in loss_and_gradients("xla", LOSSES["batch"], BATCH, **options):
        assert np.isnan(result).any()


@pytest.mark.parametrize("value", [0, 2.0, True, tf.constant(3), 2**31], ids=repr)
def test_a_bad_budget_is_named(value):
    with pytest.raises(ValueError, match=r"`max_tokens` must be .*Received"):
        ssl.full_softmax_loss(*BATCH.inputs, max_tokens=value)
    with pytest.raises(ValueError, match=r"`max_tokens` must be .*Received"):
        ssl.SampledSoftmax(12, max_tokens=value)


def test_the_drop_ins_take_a_budget():
    function = compat.sampled_loss_function(BATCH.table, None, 5, max_tokens=6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`max_tokens`=6"):
        compat.sequence_loss(
            BATCH.hidden, BATCH.labels, BATCH.weights, softmax_loss_function=function
        )


def test_a_compiled_keras_model_raises_on_an_overflow_and_keeps_its_weights():
    fits, too_long = make_data((5, 1, 3, 2)), make_data((5, 5, 3, 2))
    model, twin = make_model(tied=True, seed=1, max_tokens=12), make_model(tied=True, seed=1)
    model.compile(ssl.RowAdam(0.1, clipnorm=1.0), metrics=["accuracy"], jit_compile=True)
    twin.compile(ssl.RowAdam(0.1, clipnorm=1.0), metrics=["accuracy"], run_eagerly=True)
    logs, expected = (
        one.fit(*fits, validation_data=fits, shuffle=False, verbose=0).history
        for one in (model, twin)
    )
    assert set(logs) == set(expected)
    assert_all_close([logs[name] for name in logs], [expected[name] for name in logs], 1e-4)
    assert_all_close(weights_of(model), weights_of(twin), 1e-4)

    state = [*model.trainable_variables, *model.optimizer.variables]
    before = [variable.numpy() for variable in state]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"=12 real tokens. Received: 15"):
        model.fit(*too_long, verbose=0)
    assert_all_close(*([one.evaluate(*too_long, verbose=0)] for one in (model, twin)), 1e-4)
    assert_all_close([variable.numpy() for variable in state], before, 0)
    assert np.isfinite(model.evaluate(*fits, verbose=0)).all()
    assert (
        ssl.SampledSoftmax.from_config(make_model(max_tokens=9).head.get_config()).max_tokens == 9
    )
