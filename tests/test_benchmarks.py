"""The contenders compute what they claim to. Nothing is timed here."""

import dataclasses
import functools
import os
import pathlib
import subprocess
import sys
import textwrap
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl import flags
from absl.testing import flagsaver

import catalogue
import conversion
import default_call
import exact as exact_benchmark
import gpu
import growth
import keras_fit
import ops
import overheads
import sampled_seq_loss as ssl
import soft_targets
import speed
import step
from contest.methods import Method
from contest.run import Run, race
from contest.task import Task
from gpu_suite import cases, programs, reference
from measuring import gpu_kernels, timing
from translating import lexicon
from workloads import losses, sized, traced, uneven
from workloads.inputs import make_inputs

BENCHMARKS = pathlib.Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def inputs():
    return make_inputs(8, hidden_size=8, vocab_size=3000)


@pytest.fixture
def default_flags():
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver():
        yield


@pytest.fixture
def spend(monkeypatch):
    """Stops the clock, and gives the function that moves it on by some milliseconds."""
    spent = []
    clock = types.SimpleNamespace(perf_counter=lambda: sum(spent) / 1000)
    monkeypatch.setattr(timing, "time", clock)
    return spent.append


def test_the_stated_shape():
    inputs = make_inputs(hidden_size=2)
    assert inputs.labels.shape == (64, 50)
    assert inputs.num_real / 3200 == pytest.approx(0.45, abs=0.01)
    assert make_inputs(640, hidden_size=2).num_real == 10 * inputs.num_real


def test_the_contenders_agree(inputs):
    def run(loss):
        return traced.forward_and_backward(inputs, loss)()

    loss, gradients = run(losses.dense)
    for exact, exact_gradients in map(run, (losses.exact, losses.dense_on_real_tokens)):
        for one, other in zip([loss, *gradients], [exact, *exact_gradients], strict=True):
            np.testing.assert_allclose(one, tf.convert_to_tensor(other), atol=1e-5)
    for sampled in (losses.default, losses.sampled, losses.flattened, losses.mapped):
        # Sampled losses have other values, but move the hidden states the same way.
        slope = np.ravel(run(sampled)[1][0])
        assert np.corrcoef(slope, np.ravel(gradients[0]))[0, 1] > 0.8


def test_the_rows_on_real_tokens_never_touch_the_padding(inputs):
    hidden = tf.where(inputs.weights[..., None] > 0, inputs.hidden, np.nan)
    rows = speed.comparisons(dataclasses.replace(inputs, hidden=hidden))
    builders = {title: build for title, _, build in rows}
    assert np.isnan(builders["dense / exact, forward"]()[0]())
    dense, exact = builders["dense on real tokens / exact, forward"]()
    assert float(dense()) == pytest.approx(float(exact()))
    dense_step, _ = builders["dense on real tokens / sampled"]()
    loss, (_, table_gradient, _) = dense_step()
    assert float(loss) == pytest.approx(float(exact())) and np.isfinite(table_gradient).all()


def test_a_comparison_gives_the_medians_without_the_first_round(spend):
    first, second = iter([900, 8, 30, 10]), iter([900, 4, 5, 1])
    medians = timing.compare([lambda: spend(next(first)), lambda: spend(next(second))], rounds=3)
    assert medians == pytest.approx((10, 4, 6))


def test_a_loop_is_charged_for_the_time_between_its_steps(spend):
    def loop(steps, after_step):
        for _ in range(steps):
            spend(5)
            after_step()
            spend(1)

    assert timing.compare_loop(loop, lambda: spend(2), rounds=1) == pytest.approx((6, 2, 3))


@pytest.mark.usefixtures("default_flags")
def test_the_fit_benchmark_obeys_the_timing_flags(monkeypatch, inputs, capsys):
    rounds = []
    monkeypatch.setattr(keras_fit, "make_inputs", lambda: inputs)
    monkeypatch.setattr(timing, "compare_loop", lambda *args: rounds.append(args[-1]) or (2, 1, 2))
    flags.FLAGS.turns, flags.FLAGS.rounds, flags.FLAGS.only = 8, 0.5, "SGD"
    keras_fit.main([])
    assert rounds == [4] and capsys.readouterr().out.splitlines()[-1].startswith("SGD")


def test_fit_and_the_custom_loop_take_the_same_steps(inputs):
    custom, tables = keras_fit.custom_step(inputs, "SGD"), []
    tables.append(keras_fit.fit(inputs, "SGD", 2, lambda: tables.append(custom())))
    one, other = (table.numpy() - inputs.table.numpy() for table in tables[-2:])
    assert np.abs(one).max() > 1e-4
    np.testing.assert_allclose(one, other, atol=1e-7)


@pytest.mark.parametrize("tied", [False, True])
def test_the_timed_step_trains(inputs, tied):
    run = step.make_step(
        inputs, step.Setup(optimizer=functools.partial(ssl.RowAdam, 0.03), tied=tied)
    )
    values = [float(run()) for _ in range(65)]
    assert values[64] < values[0] - 0.5  # The same batch again.


@pytest.mark.parametrize("program", ["sampled", "guided", "exact"])
def test_the_gpu_check_passes_right_results_and_finds_each_wrong_one(program):
    case = cases.Case(program, cases.Shape(1500, 8, 64, 8, 16))
    inputs = cases.make_inputs(case.shape) | {"weights": reference.checked_weights(case.shape)}
    results = programs.compiled(case)(*(inputs[name] for name in case.input_names))
    results = [result.numpy() for result in results]
    assert max(reference.errors(case, results).values()) < 0.01
    for place in (0, 1, 2, 3 if program == "exact" else 4):
        wrong = [x * 1.05 if i == place else x for i, x in enumerate(results)]
        assert max(reference.errors(case, wrong).values()) > 0.03


@pytest.mark.usefixtures("default_flags")
def test_exported_programs_need_neither_tensorflow_nor_the_library(tmp_path):
    # A stand-in for JAX, with which the program gets as far as compiling its first file.
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent("""
            import importlib.machinery, sys, unittest.mock

            sys.modules.update(tensorflow=None, keras=None, sampled_seq_loss=None)
            jax = unittest.mock.MagicMock(__version__="0")
            jax.__spec__ = importlib.machinery.ModuleSpec("jax", None)
            jax.devices()[0].client.compile_and_load = lambda text, *_: sys.exit(f"Got {text}.")
            sys.modules.update({"jax": jax, "jax.extend": jax.extend})
        """)
    )
    with flagsaver.flagsaver(small=True):
        for case in gpu.own_cases():
            (tmp_path / case.file_name).write_text(case.program)
    options = ["--small", "--notorch", f"--programs={tmp_path}"]
    result = subprocess.run(
        [sys.executable, BENCHMARKS / "gpu.py", *options],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stderr.endswith("Got sampled.\n")


@pytest.mark.usefixtures("default_flags")
def test_the_exact_benchmarks_contenders_give_one_loss_and_the_gradients_that_they_name():
    flags.FLAGS.torch = False
    inputs = make_inputs(4, 4, hidden_size=8, vocab_size=3000, real_share=1)
    results = {name: run() for name, run in exact_benchmark.contenders(inputs).items()}
    assert results.pop("one product").shape == (16, 3000)
    for name, result in results.items():
        loss, gradients = (result, []) if "forward" in name else result
        assert float(loss) == pytest.approx(float(results["dense, forward"]))
        assert len(gradients) == {"forward": 0, "frozen": 1, "all": 3}[name.split()[1]]


def test_the_sampled_step_never_waits_for_a_size():
    default, static, theirs = map(ops.count, (losses.default, losses.sampled, losses.flattened))
    assert len(static.on_device) < len(theirs.on_device)
    for ours in (default, static):
        assert ours.waits == [] and {"Where", "Unique"} <= set(ours.on_host)
        assert sum("MatMul" in name for name in ours.on_device) >= 3
    assert len(ops.count(losses.dense_on_real_tokens).waits) == 1


@pytest.mark.skipif(not gpu_kernels.knows_gpu_kernels(), reason="needs the list of GPU kernels")
def test_a_gpu_would_leave_nothing_in_a_pass_to_its_host():
    for name in ("exact, exclude", "guided", "ranks, exclude", "top_k, exclude"):
        counts = ops.count(ops.CASES[name])
        assert counts.stranded == counts.waits == [] and "while" in str(counts.on_device)

    def int32_sums(inputs):
        return tf.map_fn(lambda x: tf.reduce_sum(tf.cast(x, tf.int32), 1), inputs.hidden, tf.int32)

    assert "Sum" in {name.split()[0] for name in ops.count(int32_sums).stranded}


def test_the_bfloat16_contenders_give_one_loss_and_the_overheads_do_the_same_work():
    inputs = make_inputs(4, 4, hidden_size=8, vocab_size=3000, real_share=1)
    named = exact_benchmark.PRECISIONS["all bfloat16"](inputs)
    values = [float(run()[0]) for name, run in named.items() if name.endswith("all gradients")]
    assert values == pytest.approx([float(losses.dense(inputs))] * 4, rel=0.003)
    assert [epoch() for epoch in overheads.epochs(300, cached=False)] == [300, 300]


@pytest.mark.parametrize("title", ["log-probabilities and entropy", "exact distillation"])
def test_each_soft_target_has_the_loss_and_the_gradients_of_its_baseline(title):
    ours, theirs = (soft_targets.make_step(x, 32, 8, 300)() for x in soft_targets.PAIRS[title])
    for one, other in zip(*map(tf.nest.flatten, (ours, theirs)), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6)


def test_the_growth_benchmark_changes_what_its_rows_say():
    sizes = sized.Sizes(B=2, T=3, V=500, k=2, listed=5, max_length=40)
    assert all(hasattr(sizes, name) for *_, names in growth.CALLS.values() for name in names)
    assert sized.top_k(sizes.times_ten("k").times_ten("B"))().indices.shape == (20, 3, 20)
    ending, endless = (sized.decode(sizes, ends)().lengths.numpy() for ends in (True, False))
    assert ending.tolist() == [21, 21] and endless.tolist() == [40, 40]
    counts = np.sum(uneven.one_long_list(sized.Sizes(B=3, T=2, H=4)) >= 0, 1)
    assert counts[0] > 990 and counts[1:].max() == 10


def test_the_lexicon_ranks_by_the_dice_coefficient():
    pairs = [([3, 4], [7, 5]), ([3], [7, 5]), ([4], [7, 6]), ([5], [7]), ([5], [7])]
    examples = [tuple([2, *ids, 2] for ids in pair) for pair in pairs]
    table = lexicon.likely_translations(examples, 7, 2)
    assert table[3:].tolist() == [[5, 7], [6, 7], [7, -1], [-1, -1]]


@pytest.mark.usefixtures("default_flags")
def test_the_runs_of_a_contest_start_alike_and_learn():
    flags.FLAGS.hidden_size, flags.FLAGS.learning_rate = 32, 0.01
    words = np.random.default_rng(0).integers(3, 600, size=[64, 4]).tolist()
    examples = [([2, *row, 2],) * 2 for row in words]
    task = Task(examples, examples, 600, np.ones(600), batch_size=32, epochs=3)
    methods = [
        Method("plain", optimizer=keras.optimizers.Adam, is_dense=True),
        Method("default sampler", 64),
    ]
    runs = [Run(task, method) for method in methods]
    np.testing.assert_array_equal(*(run.model.table for run in runs))
    race(runs, 2)
    assert all(run.step == 6 and run.curve[1][1] < run.curve[0][1] < 600 for run in runs)


def test_shuffling_the_ids_changes_nothing_for_the_full_softmax(default_flags):
    flags.FLAGS.hidden_size, flags.FLAGS.learning_rate = 8, 0.01
    words = np.random.default_rng(0).integers(3, 60, size=[16, 4])
    examples = [([2, *row, 2],) for row in words.tolist()]
    task = Task(examples, examples, None, np.bincount(words.ravel(), minlength=60), 8, epochs=2)
    runs = [Run(x, Method("exact", by_rows=True)) for x in (task, task.shuffled())]
    race(runs, 1)
    assert runs[1].task.train != examples
    assert runs[1].curve[0][1] == pytest.approx(runs[0].curve[0][1], 1e-4)


def test_the_logged_loss_is_compared_with_that_of_the_same_batches():
    logged, exact = default_call.logged_and_exact(default_call.make_model(200, 100), steps=3)
    assert logged == pytest.approx(exact, 1e-3) and exact < np.log(200) - 0.01


def test_the_converted_model_and_the_one_made_by_hand_take_the_same_step(inputs, tmp_path):
    sampler, _, callbacks = conversion.CASES["fit with ModelCheckpoint and TensorBoard"]
    models = [conversion.make_model(inputs, sampler, converts) for converts in (True, False)]
    for model in models:
        conversion.make_turn(model, inputs, 1, callbacks, tmp_path)()
    one, other = (model.head.embeddings.numpy() for model in models)
    assert np.abs(one - inputs.table.numpy()).max() > 1e-4
    np.testing.assert_allclose(one, other, atol=1e-7)


def test_the_catalogue_contenders_agree(default_flags):
    with_metrics, alone = catalogue.evaluations(300, 4)
    assert with_metrics() == pytest.approx(alone())
    served, dense = (contender() for contender in catalogue.servers(300, 4))
    for ours, theirs, history in zip(served, dense, catalogue.make_events(300, 4), strict=True):
        unseen = [item for item in theirs if item not in (0, *history[1:])]
        assert ours[: len(unseen)].tolist() == unseen != []
