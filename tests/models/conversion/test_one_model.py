"""Whenever the user's code runs, the user's model has the weights that the trainer has."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import sampled_seq_loss as ssl
from sampled_seq_loss.models.conversion.kernel_cache import KernelCache
from tests.models.conversion import user_models
from tests.models.conversion.test_from_model import X, Y, compiled
from tests.models.conversion.user_models import H, V, inputs_for, make
from tests.support import assert_all_close

QUIET = {"verbose": 0}
IN_ORDER = QUIET | {"shuffle": False, "batch_size": 2}


def named(seed=0):
    """Its paths are the same at every call."""
    parts = layers.Embedding(V, H, name="words"), layers.LayerNormalization(name="norm")
    parts += layers.Dense(H, "tanh", name="mix"), layers.Dense(V, name="last")
    model = keras.Sequential([user_models.ids(), *parts], name="model")
    rng = np.random.default_rng(seed)
    model.set_weights([rng.normal(0, 0.7, x.shape) for x in model.weights])
    return model


def pair(optimizer, **options):
    """A model with its trainer, and a twin that Keras trains by itself."""
    model, twin = named(), named()
    trainer = ssl.from_model(model, V, ignore_class=0)
    trainer.compile(optimizer(), **{"run_eagerly": True} | options)
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)
    twin.compile(optimizer(), loss, **{"run_eagerly": True} | options)
    return model, trainer, twin


def momentum(**options):
    return keras.optimizers.SGD(0.3, momentum=0.5, **options)


class Side:
    """Things that a user does, with `trainer` for training and `model` for all else."""

    def __init__(self, model, trainer, folder):
        self.model, self.trainer, self.folder, self.seen = model, trainer, folder, []
        folder.mkdir()
        self.save_weights()

    def look(self, *_, **__):
        self.seen.append(self.model(X).numpy())

    def shrink(self, *_, **__):
        kernel = self.model.layers[-1].kernel
        kernel.assign(kernel * np.where(np.arange(H) > 0, 0.9, 1)[:, None])

    def clip_through_the_trainer(self, *_, **__):
        for variable in self.trainer.trainable_variables:
            variable.assign(tf.clip_by_value(variable, -1, 1))

    def without_optimizer(self):
        return keras.Model(self.model.inputs, self.model.outputs)

    def save_weights(self, *_, **__):
        self.without_optimizer().save_weights(self.folder / "model.weights.h5")

    def roll_back(self, *_, **__):
        self.without_optimizer().load_weights(self.folder / "model.weights.h5")

    def set_weights(self, *_, **__):
        self.trainer.set_weights([x * 0.8 if x.ndim else x for x in self.trainer.get_weights()])

    def step(self, *_, **__):
        self.trainer.train_on_batch(X, Y)

    def evaluate(self, *_, **__):
        self.seen.append(self.trainer.evaluate(X, Y, **QUIET))

    def predict(self, *_, **__):
        self.seen.append(self.trainer.predict_on_batch(X))

    def reload(self):
        self.trainer.save(self.folder / "trainer.keras")
        self.trainer = keras.saving.load_model(self.folder / "trainer.keras")
        self.model = getattr(self.trainer, "to_model", lambda: self.trainer)()

    def fit(self, hooks):
        backup = self.folder / "backup.weights.h5"
        callbacks = [
            keras.callbacks.LambdaCallback(**{hook: getattr(self, action)})
            for hook, action in hooks
        ]
        callbacks.insert(
            1, keras.callbacks.ModelCheckpoint(backup, save_weights_only=True, save_freq=3)
        )
        self.trainer.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=callbacks, **IN_ORDER)
        if hooks[0][0].endswith("end"):
            self.trainer.load_weights(backup)


IN_CALLBACKS = ["look", "shrink", "clip_through_the_trainer", "save_weights", "roll_back"]
IN_CALLBACKS += ["set_weights", "predict"]
HOOKS = [f"on_{x}_{edge}" for x in ("train", "epoch", "train_batch") for edge in ("begin", "end")]
HOOKS += ["on_batch_end", "on_test_begin", "on_test_batch_begin", "on_test_batch_end"]


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_steps_loads_saves_and_callbacks_gives_what_keras_does(seed, tmp_path):
    model, trainer, twin = pair(momentum, run_eagerly=seed > 0)
    ours, theirs = Side(model, trainer, tmp_path / "ours"), Side(twin, twin, tmp_path / "theirs")
    rng, done = np.random.default_rng(seed), []
    for action in ["step", *rng.permutation([*IN_CALLBACKS, "step", "evaluate", "reload", "fit"])]:
        hooks = list(zip(rng.choice(HOOKS, 4), rng.choice(IN_CALLBACKS, 4), strict=True))
        done.append([action, hooks] if action == "fit" else action)
        for side in (ours, theirs):
            side.trainer.reset_metrics()
            getattr(side, action)(*([hooks] if action == "fit" else []))
        try:
            assert_all_close(ours.model.get_weights(), theirs.model.get_weights(), 2e-4)
            assert_all_close(ours.seen, theirs.seen, 1e-3)
        except AssertionError as error:
            raise AssertionError(f"After {done}") from error


def test_a_model_saved_from_a_batch_callback_is_the_trained_one(tmp_path):
    model, trainer, twin = pair(momentum, run_eagerly=False)
    saving = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: model.save(tmp_path / f"{batch}.keras")
    )
    trainer.fit(X, Y, callbacks=[saving], **IN_ORDER)
    twin.train_on_batch(X[:2], Y[:2])
    assert_all_close([keras.saving.load_model(tmp_path / "0.keras")(X)], [twin(X)], 1e-4)


def test_the_heads_methods_follow_the_model_also_when_traced():
    model, trainer, _ = pair(momentum)
    log_probs = tf.function(lambda: trainer.head.log_probs(Y, trainer(X, logits=False)))
    for seed in (1, 2):
        trainer.train_on_batch(X, Y)
        model.set_weights(named(seed).get_weights())
        expected = tf.gather(tf.nn.log_softmax(model(X)), Y, batch_dims=2) * (Y > 0)
        assert_all_close([log_probs()], [expected], 1e-5)
        best = trainer.head.top_k(trainer(X, logits=False), 1).indices[..., 0]
        np.testing.assert_array_equal(best, np.argmax(model(X), -1))


def test_the_kernel_is_listed_and_saved_once(tmp_path):
    model, trainer, _ = pair(ssl.RowAdam)
    kernel = model.layers[-1].kernel
    assert trainer.count_params() == model.count_params() + 2  # The head's seed and its draws.
    assert list(map(id, trainer.trainable_weights)) == list(map(id, trainer.trainable_variables))
    shapes = {x.path: tuple(x.shape) for x in trainer.trainable_variables}
    assert shapes == {x.path: tuple(x.shape) for x in model.weights} | {kernel.path: (V, H)}

    trainer.save_weights(tmp_path / "trainer.weights.h5")
    sizes = []
    with h5py.File(tmp_path / "trainer.weights.h5") as file:
        file.visititems(lambda _, x: sizes.append(getattr(x, "size", 0)))
    assert sum(sizes) == trainer.count_params() + 2  # The optimiser's step and rate.


@pytest.mark.parametrize("optimizer", [keras.optimizers.Adam, ssl.RowAdam])
def test_a_state_tree_resumes_in_another_trainer(optimizer):
    trainers = [ssl.from_model(named(seed), 6, ignore_class=0) for seed in (0, 1)]
    for trainer in trainers:
        trainer.compile(optimizer(0.1), run_eagerly=True)
    trainers[0].fit(X, Y, **IN_ORDER)
    tree = trainers[0].get_state_tree(value_format="numpy_array")
    assert tree["trainable_variables"]["model"]["last"]["kernel"].shape == (H, V)
    trainers[1].set_state_tree(tree)
    for trainer in trainers:
        trainer.train_on_batch(X, Y)
    assert_all_close(*(trainer.to_model().get_weights() for trainer in trainers), 1e-6)


def test_a_tensorflow_checkpoint_resumes_in_another_trainer(tmp_path):
    (_, trainer, twin), (model, other, _) = pair(momentum), pair(momentum)
    for one in (trainer, twin, twin):
        one.train_on_batch(X, Y)
    other.optimizer.build(other.trainable_variables)
    path = tf.train.Checkpoint(model=trainer).write(tmp_path / "state")
    tf.train.Checkpoint(model=other).read(path).assert_consumed()
    other.train_on_batch(X, Y)
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-5)


@pytest.mark.parametrize("swap", [None, False, True], ids=["no swap", "validation", "epoch"])
def test_averaged_weights_are_those_of_keras(swap):
    model, trainer, twin = pair(lambda: momentum(use_ema=True, ema_momentum=0.7))
    seen = []
    for one, plain in ((trainer, model), (twin, twin)):
        seen.append([])

        def look(*_, plain=plain, **__):
            seen[-1].extend(plain.get_weights())

        callbacks = [] if swap is None else [keras.callbacks.SwapEMAWeights(swap)]
        callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=look, on_test_begin=look))
        one.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=callbacks, **IN_ORDER)
        look()
    assert_all_close(*seen, 1e-4)


def test_single_steps_end_with_the_averages_if_you_ask():
    model, trainer, twin = pair(lambda: momentum(use_ema=True, ema_momentum=0.7))
    for one in (trainer, twin):
        for _ in range(2):
            one.train_on_batch(X, Y)
        one.optimizer.finalize_variable_values(one.trainable_weights)
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-5)


def by_path():
    optimizers = {".*/last/kernel": keras.optimizers.SGD(0.9)}
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(momentum(), optimizers))


def muon():
    return keras.optimizers.Muon(0.1, exclude_layers=["last"], exclude_embeddings=True)


@pytest.mark.skipif(not hasattr(keras.optimizers, "OptimizerMap"), reason="Not in Keras 3.10.")
@pytest.mark.parametrize("optimizer", [by_path, muon], ids=["OptimizerMap", "Muon"])
def test_an_optimiser_finds_the_cache_by_the_kernels_path(optimizer):
    model, trainer, twin = pair(optimizer)
    for one in (trainer, twin):
        one.train_on_batch(X, Y)
    assert_all_close(model.layers[-1].get_weights(), twin.layers[-1].get_weights(), 1e-4)


def test_keras_callbacks_have_the_kernel_written_only_when_they_need_it(tmp_path, monkeypatch):
    writes, write_back = [], KernelCache.write_back
    monkeypatch.setattr(KernelCache, "write_back", lambda x: (writes.append(1), write_back(x)))
    _, trainer, _ = pair(momentum, run_eagerly=False)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "trainer.keras", save_freq=15),
        ssl.PlainModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.TerminateOnNaN(),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    counts = []
    for steps in (10, 40):
        writes.clear()
        trainer.fit(
            tf.data.Dataset.from_tensors((X, Y)).repeat(steps), callbacks=callbacks, **QUIET
        )
        counts.append(len(writes))
    assert counts[0] <= 4 and counts[1] == counts[0] + 3  # Those are the checkpoints.


def test_a_list_of_callbacks_that_is_made_beforehand():
    model, trainer, twin = pair(momentum)
    for one, plain in ((trainer, model), (twin, twin)):
        kernel = plain.layers[-1].kernel
        halving = keras.callbacks.LambdaCallback(
            on_batch_end=lambda *_, x=kernel, **__: x.assign(x / 2)
        )
        one.fit(
            X, Y, callbacks=keras.callbacks.CallbackList([halving], True, model=one), **IN_ORDER
        )
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-5)


def test_the_hooks_of_a_dataset_see_the_trained_model():
    class Mining(keras.utils.PyDataset):
        num_batches, seen = 2, None

        def __getitem__(self, index):
            return X, Y

        def on_epoch_end(self):
            self.seen = model(X)

    (model, trainer, _), data = pair(momentum), Mining()
    trainer.fit(data, **QUIET)
    assert_all_close([data.seen], [model(X)], 0)


def test_a_second_fit_does_not_trace_again(monkeypatch):
    traces, step = [], ssl.SequenceModel.train_step
    monkeypatch.setattr(ssl.SequenceModel, "train_step", lambda *x: (traces.append(1), step(*x))[1])
    _, trainer, _ = pair(ssl.RowAdam, run_eagerly=False)
    for _ in range(2):
        trainer.fit(X, Y, **IN_ORDER)
    assert traces == [1]


def test_a_step_of_your_own_takes_the_models_variables_and_not_the_trainers():
    model, trainer, twin = pair(momentum)
    with tf.GradientTape(persistent=True) as tape:
        loss = trainer.head.loss(Y, trainer(X, logits=False))
    with pytest.raises(RuntimeError, match="Use the model's variables"):
        tape.gradient(loss, trainer.trainable_variables)
    momentum().apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    twin.train_on_batch(X, Y)
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-5)


def adapted_subclass():
    model = make("subclassed")
    model.trainable = False
    for layer in (model.target, model.last):
        layer.trainable = True
        layer.enable_lora(2)
    model.last.bias.trainable = False
    return model


@pytest.mark.parametrize("name", ["subclassed", "quantised with lora"])
def test_a_lora_run_that_is_saved_takes_the_step_that_it_would_have(name, tmp_path):
    model, x = adapted_subclass() if name == "subclassed" else make(name), inputs_for(name, X)
    trainer = compiled(model, keras.optimizers.Adam(0.1), 6)
    trainer.fit(x, Y, **IN_ORDER)
    trainer.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    assert [x.trainable for x in loaded.weights] == [x.trainable for x in trainer.weights]
    for one in (trainer, loaded):
        one.train_on_batch(x, Y)
    assert_all_close(loaded.get_weights(), trainer.get_weights(), 1e-6)
