"""The contenders compute what they claim to. Nothing is timed here."""

import functools

import keras
import numpy as np
import pytest
from absl import flags

import compiled_programs
import contest
import gpu_cases
import harness
import keras_fit
import proposals
import sampled_seq_loss as ssl
import speed
import step
from text_data import lexicon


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
    custom, tables = keras_fit.custom_step(problem, "SGD"), []
    tables.append(keras_fit.fit(problem, "SGD", 2, lambda: tables.append(custom())))
    one, other = (table.numpy() - problem.table.numpy() for table in tables[-2:])
    assert np.abs(one).max() > 1e-4
    np.testing.assert_allclose(one, other, atol=1e-7)


@pytest.mark.parametrize("tied", [False, True])
def test_the_timed_step_trains(tied):
    problem = harness.make_problem(8, hidden_size=8, vocab_size=3000)
    run = step.make_step(problem, optimizer=functools.partial(ssl.RowAdam, 0.03), tied=tied)
    losses = [float(run()) for _ in range(65)]
    assert losses[64] < losses[0] - 0.5  # The same batch again.


@pytest.mark.parametrize("program", ["sampled", "exact"])
def test_the_gpu_check_passes_right_results_and_finds_each_wrong_one(program):
    case = gpu_cases.Case(program, gpu_cases.Shape(1500, 8, 64, 8, 16))
    inputs = gpu_cases.make_inputs(case.shape) | {"weights": gpu_cases.checked_weights(case.shape)}
    results = compiled_programs.compiled(case)(*(inputs[name] for name in case.input_names))
    assert max(gpu_cases.errors(case, results).values()) < 0.01
    for place in (0, 1, 2, 4 if program == "sampled" else 3):
        spoilt = [x * 1.05 if i == place else x for i, x in enumerate(results)]
        assert max(gpu_cases.errors(case, spoilt).values()) > 0.03


def test_the_lexicon_ranks_by_the_dice_coefficient():
    pairs = [([3, 4], [7, 5]), ([3], [7, 5]), ([4], [7, 6]), ([5], [7]), ([5], [7])]
    examples = [tuple([2, *ids, 2] for ids in pair) for pair in pairs]
    table = lexicon.likely_translations(examples, 7, 2)
    assert table[3:].tolist() == [[5, 7], [6, 7], [7, -1], [-1, -1]]


@pytest.mark.slow
def test_the_runs_of_a_contest_start_alike_and_learn():
    flags.FLAGS.mark_as_parsed()
    words = np.random.default_rng(0).integers(3, 600, size=[64, 4]).tolist()
    examples = [([2, *row, 2],) * 2 for row in words]
    task = contest.Task(examples, examples, 600, np.ones(600), batch_size=32, epochs=3)
    methods = [
        contest.Method("plain", optimizer=keras.optimizers.Adam),
        contest.Method("two passes", 64, proposal=functools.partial(proposals.TwoPass, size=32)),
    ]
    runs = [contest.Run(task, method) for method in methods]
    np.testing.assert_array_equal(*(run.model.table for run in runs))
    contest.race(runs, 2)
    assert all(run.step == 6 and run.curve[1][1] < run.curve[0][1] < 600 for run in runs)
