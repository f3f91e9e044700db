"""KerasHub's own models, tiny and with random weights, against their own training."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

import sampled_seq_loss as ssl
from tests.small_models import make_data
from tests.support import assert_all_close

V = 30
SIZES = {"vocabulary_size": V, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 16}
CLASSIC = SIZES | {"num_heads": 2, "max_sequence_length": 16, "dropout": 0.0}
GROUPED = SIZES | {"num_query_heads": 2, "num_key_value_heads": 1}
X, Y = make_data()
REAL = X != 0
CAUSAL = {"token_ids": X, "padding_mask": REAL}
SEQ2SEQ = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in CAUSAL.items()}
MASKED = CAUSAL | {"segment_ids": 0 * X, "mask_positions": X % 5}


def gemma(**options):
    return models.GemmaCausalLM(
        models.GemmaBackbone(**GROUPED, head_dim=4, final_logit_soft_cap=2.0, **options)
    )


def with_lora():
    model = gemma()
    model.backbone.enable_lora(2)
    return model


MODELS = {
    "gpt2": (lambda: models.GPT2CausalLM(models.GPT2Backbone(**CLASSIC)), CAUSAL),
    "llama": (lambda: models.LlamaCausalLM(models.LlamaBackbone(**GROUPED)), CAUSAL),
    "gemma": (gemma, CAUSAL),
    "gemma with lora": (with_lora, CAUSAL),
    "bart": (lambda: models.BartSeq2SeqLM(models.BartBackbone(**CLASSIC)), SEQ2SEQ),
    "bert": (lambda: models.BertMaskedLM(models.BertBackbone(**CLASSIC)), MASKED),
}


def make(make_model):
    model, rng = make_model(), np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.5, x.shape) for x in model.weights])
    return model


def own_loss(model, x):
    logits = tf.cast(model(x), tf.float32)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(Y, logits)[REAL])


@pytest.mark.parametrize("name", MODELS)
def test_an_exact_step_is_that_of_the_model_itself(name, tmp_path):
    make_model, x = MODELS[name]
    model, twin = make(make_model), make(make_model)
    trainer = ssl.from_model(model, V)
    trainer.compile(keras.optimizers.SGD(0.1), metrics=["accuracy"], run_eagerly=True)
    assert_all_close([trainer(x)], [twin(x)], 1e-5)
    with tf.GradientTape() as tape:
        loss = own_loss(twin, x)
    accuracy = np.mean((np.argmax(twin(x), -1) == Y)[REAL])
    assert_all_close(trainer.evaluate(x, Y, sample_weight=REAL, verbose=0), [loss, accuracy], 1e-5)

    trainer.fit(x, Y, sample_weight=REAL, verbose=0)
    variables = twin.trainable_weights
    keras.optimizers.SGD(0.1).apply(tape.gradient(loss, variables), variables)
    assert_all_close(model.get_weights(), twin.get_weights(), 1e-5)

    trainer.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    assert_all_close([loaded(x), loaded.to_model()(x)], [twin(x)] * 2, 1e-4)


def test_a_callback_generates_what_the_model_has_learned():
    keras.utils.set_random_seed(0)
    model, ids = MODELS["llama"][0](), np.array([[1, 17, 4, 29, 2]], np.int32)
    model.compile(sampler="greedy", jit_compile=False)
    prompt, texts = {"token_ids": ids * (ids == 1), "padding_mask": ids == 1}, []

    def generate(epoch, logs):
        texts.append(model.generate(prompt, stop_token_ids=None)["token_ids"].tolist())

    trainer = ssl.from_model(model, 8, seed=0)
    trainer.compile(ssl.RowAdam(0.02))
    batch = {"token_ids": ids[:, :-1], "padding_mask": ids[:, :-1] > 0}, ids[:, 1:]
    callback = keras.callbacks.LambdaCallback(on_epoch_end=generate)
    trainer.fit(tf.data.Dataset.from_tensors(batch).repeat(60), callbacks=[callback], verbose=0)
    assert texts == [ids.tolist()]


def test_a_model_in_bfloat16():
    model = make(lambda: gemma(dtype="bfloat16"))
    trainer = ssl.from_model(model, 8, ignore_class=0)
    trainer.compile(ssl.RowAdam(0.02), run_eagerly=True)
    before = trainer.evaluate(CAUSAL, Y, verbose=0)
    assert before == pytest.approx(float(own_loss(model, CAUSAL)), 0.02)
    trainer.fit(CAUSAL, Y, epochs=4, verbose=0)
    assert own_loss(model, CAUSAL) < before - 0.2


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma with lora"])
def test_a_model_gains_special_tokens(name):
    model = make(MODELS[name][0])
    trainer = ssl.from_model(model, 8, ignore_class=0)
    trainer.compile(ssl.RowAdam(0.02), run_eagerly=True)
    trainer.train_on_batch(CAUSAL, Y)
    bigger = ssl.resize_vocabulary(trainer, V + 2)
    assert_all_close([bigger.to_model()(CAUSAL)[..., :V]], [model(CAUSAL)], 1e-5)
    assert len(bigger.trainable_weights) == len(trainer.trainable_weights)
    x, y = CAUSAL | {"token_ids": (V + 1) * REAL}, V * REAL
    losses = bigger.fit(x, y, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
