"""`recommender(k)` serves the best unseen items: live, from a file, and from an export."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.models.next_item_models import (
    NORMAL,
    last_logits,
    make_histories,
    make_recommender,
    without_seen,
)
from tests.small_models import V

X, Y = make_histories()
OPTIONS = {"similarity": "cosine", "temperature": 0.2, "exclude": [3]}
SERVE = """
import json, sys
sys.modules["sampled_seq_loss"] = None
import tensorflow as tf
served = tf.saved_model.load(sys.argv[1])
result = served.serve(tf.constant(json.loads(sys.argv[2])))
print(json.dumps({name: x.numpy().tolist() for name, x in result.items()}))
"""


def assert_serves(found, model, x=X, k=4):
    logits = without_seen(last_logits(model, x), x)
    best = np.argsort(-logits, 1)[:, :k]
    np.testing.assert_array_equal(found["ids"], best)
    np.testing.assert_allclose(found["scores"], np.take_along_axis(logits, best, 1), atol=1e-5)


def test_it_ranks_from_the_last_real_step_and_follows_training():
    model = make_recommender(**OPTIONS)
    server = model.recommender(4)
    for x in (X, make_histories(left=True)[0], tf.RaggedTensor.from_tensor(X, padding=0)):
        assert_serves(server(x), model)
    model.head.bias.assign(np.linspace(0, 3, V))
    assert_serves(server.predict(X, batch_size=5, verbose=0), model)


def test_the_recall_of_the_served_ids_is_the_metric():
    model = make_recommender()
    model.compile(metrics=[ssl.RecallAtK(12)], run_eagerly=True)
    recall = np.mean(np.any(model.recommender(12)(X)["ids"] == Y[:, None], 1))
    assert 0 < recall == pytest.approx(model.evaluate(X, Y, verbose=0)[1])


def test_ids_are_minus_one_where_items_run_out_and_for_an_empty_history():
    found = make_recommender().recommender(V)(np.array([[4, 5], [0, 0]]))
    assert sorted(found["ids"][0].numpy()) == [-1] * 3 + sorted(set(range(1, V)) - {4, 5})
    assert np.all(found["ids"][1] == -1) and np.all(found["scores"][1] == -np.inf)


def test_a_file_and_an_export_serve_the_same(tmp_path):
    model = make_recommender(tower=True, **OPTIONS)
    model.recommender(4).save(tmp_path / "server.keras")
    loaded = keras.saving.load_model(tmp_path / "server.keras")
    assert_serves(loaded(X), model)
    loaded.export(tmp_path / "served", verbose=False)
    command = [sys.executable, "-c", SERVE, tmp_path / "served", json.dumps(X.tolist())]
    assert_serves(json.loads(subprocess.check_output(command)), model)


def test_an_export_holds_the_towers_rows_and_not_its_arithmetic(tmp_path):
    model = make_recommender(tower=True)
    expected = model.recommender(4)(X)["ids"]
    model.recommender(4).export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    kernel = model.head.tower.layers[1].kernel
    (copy,) = (x for x in served.variables if x.shape == kernel.shape and np.all(x == kernel))
    copy.assign(-copy)
    np.testing.assert_array_equal(served.serve(X)["ids"], expected)


def make_converted():
    layers = keras.layers.Embedding(V, 4, mask_zero=True, **NORMAL), keras.layers.Dense(V)
    plain = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
    return plain, ssl.from_model(plain, 8, seen=keras.layers.Identity())


@pytest.mark.parametrize("way", ["call", "predict", "predict_on_batch", "export", "trainer"])
def test_it_serves_the_weights_that_a_converted_model_has_now(way, tmp_path):
    plain, trainer = make_converted()
    server = trainer.recommender(4)
    plain.set_weights([-x[::-1] for x in plain.get_weights()])
    if way == "trainer":
        trainer.export(tmp_path, verbose=False)
        served = tf.saved_model.load(tmp_path)
        np.testing.assert_allclose(served.serve(X), plain(X), atol=1e-5)
    elif way == "export":
        server.export(tmp_path, verbose=False)
        served = tf.saved_model.load(tmp_path)
        assert_serves(served.serve(X), plain)
    else:
        assert_serves(getattr(server, "__call__" if way == "call" else way)(X), plain)


def test_a_traced_recommender_starts_from_the_converted_models_weights():
    plain, trainer = make_converted()
    plain.set_weights([-x[::-1] for x in plain.get_weights()])
    assert_serves(tf.function(trainer.recommender(4), autograph=False)(X), plain)


def test_the_padding_is_never_served():
    model = make_recommender(seen=False)
    assert sorted(model.recommender(V)(X)["ids"][0].numpy()) == [-1, *range(1, V)]


def test_class_zero_is_an_item_if_the_inputs_are_shifted():
    embed = keras.layers.Embedding(V + 1, 4, mask_zero=True)
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed])
    model = ssl.SequenceModel(
        body, ssl.SampledSoftmax(V, 8), seen=keras.layers.Lambda(lambda x: x - 1)
    )
    found = model.recommender(V)(np.array([[V, 0]]))["ids"]
    assert sorted(found[0].numpy()) == list(range(-1, V - 1))


def test_padding_that_no_mask_marks_is_refused_by_the_export_too(tmp_path):
    model, (left, _) = make_recommender(mask_zero=False, ignore_class=0), make_histories(left=True)
    model.recommender(4).export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    for serve in (model.recommender(4).predict_on_batch, served.serve):
        assert_serves(serve(left), model, left)
        with pytest.raises(tf.errors.InvalidArgumentError, match="ends in padding"):
            serve(X)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=f"`k` must be an int from 1 to {V}. Received: 31"):
        make_recommender().recommender(V + 1)
    model = make_recommender()
    with pytest.raises(TypeError, match="`seen` must be a Keras layer"):
        ssl.SequenceModel(model.body, model.head, seen=lambda x: x)
    model = ssl.SequenceModel(model.body, model.head, seen=keras.layers.Lambda(lambda x: x + V))
    for serve in (model.recommender(2), model.recommender(2).predict_on_batch):
        with pytest.raises(tf.errors.InvalidArgumentError, match="`seen` must hold ids"):
            serve(X)
