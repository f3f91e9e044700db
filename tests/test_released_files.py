"""Files from each release must open whole. To add a release's, run this module as a program."""

import pathlib

import keras
import numpy as np
import pytest

import sampled_seq_loss as ssl
from tests.small_models import V, make_data, make_model
from tests.support import assert_all_close

FOLDER = pathlib.Path(__file__).parent / "released"
X, Y = make_data()


def contents(model):
    variables = [*model.weights, *model.optimizer.variables]
    return [model.evaluate(X, Y, verbose=0), *(variable.numpy() for variable in variables)]


@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*/*.keras")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_released_model_opens_whole_and_trains_on(path):
    model = keras.saving.load_model(path)
    model.run_eagerly = True
    with np.load(path.with_suffix(".npz")) as expected:
        assert_all_close(contents(model), list(expected.values()), 1e-5)
    model.train_on_batch(X, Y)
    assert model.optimizer.iterations == 3


def write(folder):
    counts = np.arange(V, 0, -1)
    mixed = ssl.InBatchSampler(counts, share=0.5, base=ssl.UnigramSampler(counts))
    cases = {
        "in_batch": ({"sampler": mixed, "tied": True}, ssl.RowAdam(0.1)),
        "learned": (
            {"sampler": ssl.LearnedUnigramSampler(V), "objective": "nce"},
            ssl.RowLossScaleOptimizer(ssl.RowAdam(0.1)),
        ),
    }
    folder.mkdir(parents=True)
    for name, (options, optimizer) in cases.items():
        plain = make_model(ignore_class=0, **options)
        model = ssl.SequenceModel(plain.body, plain.head, check_finite=True)
        model.compile(optimizer, metrics=[ssl.Perplexity()])
        model.fit(X, Y, epochs=2, verbose=0)
        model.save(folder / f"{name}.keras")
        np.savez_compressed(folder / name, *contents(model))


if __name__ == "__main__":
    write(FOLDER / ssl.__version__)
