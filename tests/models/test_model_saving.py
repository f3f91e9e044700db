import json
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.small_models import H, Translator, V, make_data, make_model
from tests.support import assert_all_close

X, Y = make_data()
PAIRS = {"source": X[:, :2], "target": X}
LONGER = make_data((9, 2))[0]

NEW_PROCESS = """
import json, sys, numpy as np, tensorflow as tf

folder, longer = sys.argv[1], tf.constant(json.loads(sys.argv[2]))
server = tf.saved_model.load(folder + "/served")
served = server.serve({"source": longer, "target": longer})
assert "sampled_seq_loss" not in sys.modules

import keras
from tests.models import test_model_saving as saving

model = keras.saving.load_model(folder + "/model.keras")
assert model.head.embeddings is model.body.target.embeddings
np.savez(folder + "/result.npz", served, *saving.go_on(model))
"""


def go_on(model):
    """What depends on the sampler, its seed, the tie, the metrics and the optimiser's state."""
    losses = model.fit(PAIRS, Y, epochs=2, shuffle=False, verbose=0).history["loss"]
    return [losses, model.evaluate(PAIRS, Y, verbose=0), *model.get_weights()]


def test_a_new_process_serves_without_the_package_and_resumes_training(tmp_path):
    body, sampler = Translator(), ssl.UnigramSampler(np.arange(V) ** 2, power=0.5)
    head = ssl.SampledSoftmax(V, 8, sampler=sampler, tie_to=body.target, ignore_class=0)
    model = ssl.SequenceModel(body, head)
    model.compile(
        keras.optimizers.Adam(0.1),
        metrics=[ssl.Perplexity(ignore_class=1)],
        weighted_metrics=["accuracy"],
        run_eagerly=True,
    )
    save = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    model.fit(PAIRS, Y, epochs=2, callbacks=[save], verbose=0)
    model.export(str(tmp_path / "served"), verbose=False)

    command = [sys.executable, "-c", NEW_PROCESS, tmp_path, json.dumps(LONGER.tolist())]
    root = pathlib.Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = [model({"source": LONGER, "target": LONGER}), *go_on(model)]
    assert_all_close(np.load(tmp_path / "result.npz").values(), expected, 1e-5)


def nested_functional():
    inner = make_model().body
    source, target = (keras.Input([None], dtype="int32") for _ in range(2))
    other = keras.layers.Embedding(V, H)(source)
    body = keras.Model([source, target], keras.layers.Add()([other, inner(target)]))
    return ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8, tie_to=inner.layers[0]))


def without_an_input():
    embed = keras.layers.Embedding(V, H)
    body = keras.Sequential([embed, keras.layers.Dense(H)])
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8, tie_to=embed))
    model(X)
    return model


def a_bare_layer():
    model = ssl.SequenceModel(keras.layers.Embedding(V, H), ssl.SampledSoftmax(V, 8))
    model.build((None, 5))
    return model


@pytest.mark.parametrize("make", [make_model, nested_functional, without_an_input, a_bare_layer])
def test_every_kind_of_body_reloads_and_then_serves_any_length(make, tmp_path):
    model = make()
    x = [LONGER[::-1], LONGER] if make is nested_functional else LONGER
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights) == len(model.weights)
    loaded.export(str(tmp_path / "served"), verbose=False)
    server = tf.saved_model.load(tmp_path / "served")
    assert_all_close([loaded(x), server.serve(x)], [model(x)] * 2, 1e-6)


def test_weights_and_checkpoints_hold_the_seed_and_the_draws(tmp_path):
    model, *others = (make_model(tied=True, seed=seed) for seed in range(3))
    hidden = model.body(X)
    model.head.loss(Y, hidden)
    model.save_weights(tmp_path / "model.weights.h5")
    others[0].load_weights(tmp_path / "model.weights.h5")
    path = tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(model=others[1]).restore(path).assert_consumed()
    assert len({float(one.head.loss(Y, hidden)) for one in (model, *others)}) == 1


def test_a_sampler_without_a_config_leaves_the_old_file_whole(tmp_path):
    class Sampler:
        def __call__(self, request):
            return ssl.UniformSampler()(request)

    path = tmp_path / "model.keras"
    make_model().save(path)
    saved = path.read_bytes()
    with pytest.raises(TypeError, match="get_config"):
        make_model(sampler=Sampler()).save(path)
    assert path.read_bytes() == saved


def test_a_registered_function_is_saved_as_the_sampler(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    def sampler(request):
        return ssl.UniformSampler()(request)

    make_model(sampler=sampler).save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").head.sampler is sampler


@pytest.mark.parametrize("declared", [True, False])
def test_a_stateful_body_keeps_its_batch_size(declared, tmp_path):
    first = [keras.Input([5], batch_size=4, dtype="int32")] * declared
    recur = keras.layers.SimpleRNN(H, return_sequences=True, stateful=True)
    body = keras.Sequential([*first, keras.layers.Embedding(V, H), recur])
    model = ssl.SequenceModel(body, ssl.SampledSoftmax(V, 8))
    logits = model(X)
    recur.reset_state()
    model.save(tmp_path / "model.keras")
    assert_all_close([keras.saving.load_model(tmp_path / "model.keras")(X)], [logits], 1e-6)
