import collections

import pytest
import tensorflow as tf
from absl import flags
from absl.testing import flagsaver

import sampled_seq_loss as ssl
from common import batches, next_token
from common.training import Training
from common.vocabulary import PAD

EXAMPLES = [([i + 1] * (i % 7 + 2),) for i in range(203)]


def rows_of(found):
    return [[i for i in row if i != PAD] for (ids,) in found for row in ids.tolist()]


@pytest.mark.parametrize(("rows", "parts"), [(3, 1), (3, 3), (None, 1), (None, 3)])
def test_an_epoch_has_each_example_once_and_can_be_taken_up_at_any_step(rows, parts):
    epochs, resumed = (batches.Epochs(EXAMPLES, rows, 20, 1, parts) for _ in range(2))
    steps, found = sum(epochs.steps), []
    while len(found) < 2 * steps:
        found += epochs.rest_of_part(len(found))
    first, second = rows_of(found[:steps]), rows_of(found[steps:])
    assert sorted(first) == sorted(second) == [ids for (ids,) in EXAMPLES] and first != second
    assert all(len(ids) <= 3 if rows else ids.size <= 20 for (ids,) in found)
    resumed.steps = epochs.steps
    for step in (steps - 1, steps + 40):
        rest = resumed.rest_of_part(step)
        assert rows_of(rest) == rows_of(found[step : step + len(rest)]) != []


def test_each_step_is_traced_for_any_shape_and_its_tokens_are_counted(monkeypatch):
    shapes = collections.defaultdict(set)

    def watch(name):
        step = getattr(ssl.SequenceModel, name)

        def watched(model, data):
            shapes[name].add((tf.executing_eagerly(), *data[0].shape))
            return step(model, data)

        monkeypatch.setattr(ssl.SequenceModel, name, watched)

    watch("train_step")
    watch("test_step")
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(hidden_size=4):
        model = next_token.make_model(204, EXAMPLES, "sampled")
    epochs = batches.Epochs(EXAMPLES, None, 40, 0)
    run, valid = Training(model, epochs), batches.as_dataset(epochs.batch(EXAMPLES))
    for dataset in run.until(21):
        model.fit(dataset, validation_data=valid, callbacks=[run], shuffle=False, verbose=0)
    timed = rows_of(epochs.rest_of_part(8)[:13])
    assert run.step == 21 and run.tokens == sum(len(row) - 1 for row in timed)
    assert shapes == {name: {(False, None, None)} for name in ("train_step", "test_step")}
