"""The contenders compute what they claim to. Nothing is timed here."""

import functools

import numpy as np
import pytest

import harness
import keras_fit
import speed


def test_the_stated_shape():
    problem = harness.make_problem(hidden_size=2)
    assert problem.labels.shape == (64, 50)
    assert problem.num_real / 3200 == pytest.approx(0.45, abs=0.01)
    assert harness.make_problem(640, hidden_size=2).num_real == 10 * problem.num_real


def test_the_contenders_agree():
    problem = harness.make_problem(8, hidden_size=8, vocab_size=3000)
    loss, gradients = problem.step(speed.dense)()
    exact, exact_gradients = problem.step(functools.partial(speed.ours, training=False))()
    for one, other in zip([loss, *gradients], [exact, *exact_gradients], strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
    for sampled in (speed.ours, speed.flattened, speed.mapped):
        # Sampled losses have other values, but move the hidden states the same way.
        slope = np.ravel(problem.step(sampled)()[1][0])
        assert np.corrcoef(slope, np.ravel(gradients[0]))[0, 1] > 0.8


def test_fit_and_the_custom_loop_take_the_same_steps():
    problem = harness.make_problem(8, hidden_size=8, vocab_size=3000)
    step, tables = keras_fit.custom_step(problem, "sgd"), []
    tables.append(keras_fit.fit(problem, "sgd", 2, lambda: tables.append(step())))
    one, other = (table.numpy() - problem.table.numpy() for table in tables[-2:])
    assert np.abs(one).max() > 1e-4
    np.testing.assert_allclose(one, other, atol=1e-7)
