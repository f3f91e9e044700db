"""The models that each release saves, and what is recorded about them.

Weights files and checkpoints are loaded into these same models, so add models and change none.
"""

import json
import zipfile

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss import compat
from tests.small_models import H, V, make_data, make_model

X, Y = make_data()
COUNTS = np.arange(V, 0, -1)
PREFIX = "sampled_seq_loss>"
# Keras 3.10 also saves the options of every optimiser for a loss scaler, and later versions do not.
SCALER_SETTINGS = ("name", "inner_optimizer", "initial_scale", "dynamic_growth_steps")


def checked(optimizer, **options):
    plain = make_model(ignore_class=0, **options)
    model = ssl.SequenceModel(plain.body, plain.head, check_finite=True)
    model.compile(optimizer, metrics=[ssl.Perplexity()])
    return model


def in_batch():
    sampler = ssl.InBatchSampler(COUNTS, share=0.5, base=ssl.UnigramSampler(COUNTS))
    return checked(ssl.RowAdam(0.1), sampler=sampler, tied=True)


def learned():
    optimizer = ssl.RowLossScaleOptimizer(ssl.RowAdam(0.1))
    return checked(optimizer, sampler=ssl.LearnedUnigramSampler(V), objective="nce")


def log_uniform():
    """Its options are not the defaults, so that a lost one shows."""
    body = make_model().body
    head = ssl.SampledSoftmax(
        V,
        6,
        sampler=ssl.LogUniformSampler(),
        negatives="sequence",
        max_tokens=16,
        label_smoothing=0.1,
        similarity="cosine",
        temperature=0.5,
        exclude=[0, 4],
        bias_initializer=ssl.UnigramBias(COUNTS - 1, temperature=0.5),
        seed=7,
    )
    model = ssl.SequenceModel(body, head)
    options = {"weight_decay": 0.1, "sparse_only": ["embeddings"], "global_clipnorm": 0.5}
    model.compile(
        ssl.RowAdam(0.05, 0.8, 0.9, 1e-3, **options),
        metrics=[ssl.Perplexity(ignore_class=17, name="known")],
        weighted_metrics=["accuracy"],
    )
    return model


def uniform():
    plain = make_model(sampler=ssl.UniformSampler(), use_bias=False, ignore_class=0)
    model = ssl.SequenceModel(plain.body, plain.head, likely=keras.layers.Identity())
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    return model


def sequence_loss():
    """An ordinary Keras model, with the head as its last layer."""
    keras.utils.set_random_seed(0)
    head = ssl.SampledSoftmax(V, sampler=ssl.UnigramSampler(COUNTS**2, power=0.5))
    embed = keras.layers.Embedding(V, H, mask_zero=True)
    model = keras.Sequential([keras.Input([None], dtype="int32"), embed, head])
    loss = compat.SequenceLoss(True, True, False, False, name="averaged")
    model.compile(ssl.RowAdam(0.1), loss, metrics=[ssl.Perplexity(ignore_class=0)])
    return model


def converted():
    keras.utils.set_random_seed(0)
    layers = keras.layers.Embedding(V, H, mask_zero=True), keras.layers.Dense(V, "softmax")
    plain = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
    trainer = ssl.from_model(plain, 6, ignore_class=0, z_loss=0.01, seed=7)
    trainer.compile(ssl.RowAdam(0.1), metrics=["accuracy"])
    return trainer


def towered():
    """The tower shares a part of itself with the body."""
    body = make_model().body
    tower = keras.Sequential(
        [keras.Input([], dtype="int32"), body.layers[0], keras.layers.Dense(H)]
    )
    head = ssl.SampledSoftmax(V, 6, sampler=ssl.UniformSampler(), tower=tower, soft_cap=3.0, seed=7)
    first_item = keras.Sequential(
        [
            keras.Input([None], dtype="int32"),
            keras.layers.Reshape([-1, 1]),
            keras.layers.Cropping1D((0, 4)),
            keras.layers.Reshape([-1]),
        ]
    )
    model = ssl.SequenceModel(body, head, seen=first_item)
    metrics = [ssl.RecallAtK(5, ignore_class=17), ssl.NDCG(7), ssl.MeanReciprocalRank(9)]
    model.compile(ssl.RowAdam(0.1), metrics=metrics)
    return model


def constrained():
    """The head's constraint is that of a kernel."""
    body, dense = (
        make_model().body,
        keras.layers.Dense(V, kernel_constraint=keras.constraints.MaxNorm(0.5)),
    )
    dense.build([None, H])
    head = ssl.SampledSoftmax.from_dense(dense, num_sampled=6, sampler=ssl.UniformSampler(), seed=7)
    model = ssl.SequenceModel(body, head)
    model.compile(keras.optimizers.SGD(0.1))
    return model


MODELS = {
    make.__name__: make
    for make in (
        in_batch,
        learned,
        log_uniform,
        uniform,
        sequence_loss,
        converted,
        towered,
        constrained,
    )
}
# Saved as weights and as checkpoints too. They have every kind of variable between them.
WITH_WEIGHTS = ("in_batch", "learned", "log_uniform")


def variables_of(model):
    return [*model.weights, *model.optimizer.variables]


def contents(model):
    variables = variables_of(model)
    return [model.evaluate(X, Y, verbose=0), *(variable.numpy() for variable in variables)]


def checkpoint_of(model):
    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def draw(sampler):
    sizes = {"num_sampled": 6, "vocab_size": V, "num_groups": 2}
    request = ssl.SampleRequest(labels=Y[Y > 0], seed=[1, 2], training=False, **sizes)
    parts = (part.numpy().tolist() for part in sampler(request))
    return dict(zip(("ids", "label counts", "counts"), parts, strict=True))


def go_on(model):
    """What the model draws, and its losses as it trains on. They depend on all of its state."""
    head = model.head if isinstance(model, ssl.SequenceModel) else model.layers[-1]
    figures = {} if isinstance(head.sampler, ssl.GuidedSampler) else draw(head.sampler)
    if isinstance(head.bias_initializer, ssl.UnigramBias):
        figures["first bias"] = head.bias_initializer([V]).numpy().tolist()
    if isinstance(model, ssl.SequenceModel):
        model._untracked.training_loss = None  # Then `fit` logs the objective, as was recorded.
        model.make_train_function(force=True)
    history = model.fit(X, Y, epochs=2, shuffle=False, verbose=0).history
    figures["training losses"] = history["loss"]
    return figures | model.evaluate(X, Y, verbose=0, return_dict=True)


def served(recommender):
    return {name: values.numpy().tolist() for name, values in recommender(X).items()}


class Loop:
    """A training loop of one's own, whose checkpoint has the head, sampler and optimiser apart."""

    def __init__(self):
        keras.utils.set_random_seed(0)
        self.inputs = tf.Variable(np.sin(np.arange(V * H, dtype="float32")).reshape(V, H))
        self.head = ssl.SampledSoftmax(V, 6, ignore_class=0)
        self.head.build([None, H])
        self.sampler = ssl.LearnedUnigramSampler(V, power=0.5)
        self.trained = [self.inputs, *self.head.trainable_variables]
        self.optimizer = ssl.RowAdam(0.1, weight_decay=0.1)
        self.optimizer.build(self.trained)
        parts = {name: getattr(self, name) for name in ("head", "sampler", "optimizer")}
        self.checkpoint = tf.train.Checkpoint(inputs=self.inputs, **parts)
        self.variables = [self.inputs, *(x for part in parts.values() for x in part.variables)]

    def step(self):
        with tf.GradientTape() as tape:
            loss = self.head.loss(Y, tf.gather(self.inputs, X), sampler=self.sampler)
        self.optimizer.apply(tape.gradient(loss, self.trained), self.trained)
        return float(loss)

    def contents(self):
        return [variable.numpy() for variable in self.variables]

    def go_on(self):
        return draw(self.sampler) | {"training losses": [self.step(), self.step()]}


def registered_classes():
    return sorted(name for name in keras.saving.get_custom_objects() if name.startswith(PREFIX))


def config_in(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("config.json"))


def settings(config, path="", ours=False):
    """Yields `(path, value)` for the class and each setting of this library's objects."""
    if not isinstance(config, dict | list):
        if ours:
            yield path, config
    elif isinstance(config, dict) and "registered_name" in config:
        ours = str(config["registered_name"]).startswith(PREFIX)
        yield from settings(config["registered_name"], f"{path}/class", ours)
        options = config["config"]
        if config["registered_name"] == f"{PREFIX}RowLossScaleOptimizer":
            options = {name: options[name] for name in SCALER_SETTINGS}
        yield from settings(options, path, ours)
        yield from settings(config.get("compile_config", {}), f"{path}/compile")
    else:
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from settings(value, f"{path}/{key}", ours)
