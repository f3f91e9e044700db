"""Models that 0.2.0 saved in states that later versions cannot be in.

With that release on the path, and the oldest Keras, this file wrote the folder `0.2.0/odd`.
"""

import pathlib

import keras
import numpy as np
import tensorflow as tf

import sampled_seq_loss as ssl

V, H = 256, 2
X, Y = np.array([[1, 7, 3], [9, 1, 0]]), np.array([[7, 3, 2], [1, 2, 0]])


def converted(lora=False):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(V, H), keras.layers.Dense(H), keras.layers.Dense(V)]
    model = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
    if lora:
        layers[1].enable_lora(1)
    trainer = ssl.from_model(model, V, ignore_class=0, seed=7)
    trainer.compile(keras.optimizers.Adam(0.1), run_eagerly=True)
    trainer.optimizer.build(trainer.trainable_variables)
    return model, trainer


@keras.saving.register_keras_serializable("tests")
class WithParity(keras.layers.Embedding):
    def call(self, ids):
        return super().call(ids) + tf.cast(ids % 2, tf.float32)[..., None]


def doubtful():
    """Each of these got a warning."""
    ids, embed = keras.Input([None], dtype="int32"), WithParity(V, H)
    wide = keras.Sequential([ids, keras.layers.Embedding(V, H), keras.layers.Dense(V)])
    penalised = {"activity_regularizer": keras.regularizers.L2(), "embeddings_initializer": "zeros"}
    return {
        "wide": ssl.SequenceModel(wide, ssl.SampledSoftmax(V, **penalised)),
        "tied": ssl.SequenceModel(
            keras.Model(ids, embed(ids)), ssl.SampledSoftmax(V, tie_to=embed)
        ),
    }


def write(folder):
    folder.mkdir()
    logits = {}
    for name in ("stale", "changed", "lora"):
        model, trainer = converted(lora=name == "lora")
        for _ in range(3):
            trainer.train_on_batch(X, Y)  # It left the model's own kernel behind.
        if name == "changed":
            model.layers[-1].kernel.assign(np.ones([H, V]))
        trainer.save(folder / f"{name}.keras")
        if name != "lora":
            trainer.save_weights(folder / f"{name}.weights.h5")
            tf.train.Checkpoint(model=trainer).write(folder / f"{name}.ckpt")
        logits[name] = trainer.to_model()(X)
        trainer.train_on_batch(X, Y)
        logits[f"{name}, a step later"] = trainer.to_model()(X)
    for name, model in doubtful().items():
        model.save(folder / f"{name}.keras")
        logits[name] = model(X)
    np.savez_compressed(folder / "logits", **logits)


if __name__ == "__main__":
    assert ssl.__version__ == "0.2.0"
    write(pathlib.Path(__file__).parent / "0.2.0" / "odd")
