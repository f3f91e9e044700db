"""A head gives the logits, and keeps the rules, of the layer that it is tied to or made from."""

import keras
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.models.conversion.user_models import quantise
from tests.small_models import H, V, make_data, make_model
from tests.support import assert_all_close

X, Y = make_data()


@keras.saving.register_keras_serializable("tests")
class Reversible(keras.layers.Embedding):
    """Like KerasHub's layer, for the versions of Keras that lack their own."""

    save_own_variables = keras.Layer.save_own_variables  # Embedding's own knows only one table.
    load_own_variables = keras.Layer.load_own_variables

    def __init__(self, *args, tie_weights=True, logit_soft_cap=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.tie_weights, self.logit_soft_cap = tie_weights, logit_soft_cap

    def build(self, shape=None):
        super().build(shape)
        if not self.tie_weights:
            self.reverse_embeddings = self.add_weight((H, V), "normal")

    def call(self, inputs, reverse=False):
        if not reverse:
            return super().call(inputs)
        kernel = tf.transpose(self.embeddings) if self.tie_weights else self.reverse_embeddings
        logits, cap = tf.matmul(inputs, kernel), self.logit_soft_cap
        return logits if cap is None else cap * tf.tanh(logits / cap)

    def get_config(self):
        own = {"tie_weights": self.tie_weights, "logit_soft_cap": self.logit_soft_cap}
        return super().get_config() | own


REVERSIBLE = getattr(keras.layers, "ReversibleEmbedding", Reversible)


def tied_model(embed, **options):
    body = keras.Sequential([keras.Input([None], dtype="int32"), embed])
    return ssl.SequenceModel(
        body, ssl.SampledSoftmax(V, 8, tie_to=embed, use_bias=False, **options)
    )


@pytest.mark.parametrize("kind", dict.fromkeys([REVERSIBLE, Reversible]))
@pytest.mark.parametrize("options", [{"logit_soft_cap": 0.5}, {"tie_weights": False}])
def test_a_reversible_embedding_keeps_its_logits_through_training_and_saving(
    kind, options, tmp_path
):
    embed = kind(V, H, embeddings_initializer=keras.initializers.RandomNormal(0, 1), **options)
    model = tied_model(embed)
    model.compile(ssl.RowAdam(0.1), run_eagerly=True)
    before = [variable.numpy() for variable in embed.weights]
    model.train_on_batch(X, Y)
    assert all((x.numpy() != old).any() for x, old in zip(embed.weights, before, strict=True))
    model.save(tmp_path / "model.keras")
    expected = embed(embed(X), reverse=True).numpy()
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_all_close([model(X), loaded(X)], [expected] * 2, 1e-5)


def test_a_head_from_before_caps_and_reverse_tables_keeps_its_own_logits():
    model = tied_model(REVERSIBLE(V, H, logit_soft_cap=0.001, tie_weights=False))
    config = model.get_config()
    for key in ("soft_cap", "reverse_table"):
        del config["head"]["config"][key]
    old = ssl.SequenceModel.from_config(config)
    table = old.head.tie_to.embeddings.numpy()
    assert_all_close([old(X)], [table[X] @ table.T], 1e-6)


class Scaled(keras.layers.Embedding):
    def call(self, ids):
        return super().call(ids) * 3 + tf.range(tf.shape(ids)[1], dtype=tf.float32)[:, None]


class WithFeatures(keras.layers.Embedding):
    def call(self, ids):
        return super().call(ids) + tf.gather(tf.eye(H), ids % H)


class Doubled(Reversible):
    def call(self, inputs, reverse=False):
        return super().call(inputs, reverse) * 2


class Capped(Reversible):
    def call(self, inputs, reverse=False):
        result = super().call(inputs, reverse)
        return 30 * tf.tanh(result / 30) if reverse else result


class WithWeights(Reversible):
    """Its further weights start at zero."""

    def build(self, shape=None):
        super().build(shape)
        self.extra = self.add_weight((V, H), "zeros")


class WithBias(WithWeights):
    def call(self, inputs, reverse=False):
        return super().call(inputs, reverse) + (self.extra[:, 0] if reverse else 0)


class WithCategories(keras.layers.Embedding):
    def build(self, shape=None):
        super().build(shape)
        self.extra = self.add_weight((V, H), "zeros")

    def call(self, ids):
        return super().call(ids) + tf.gather(self.extra, ids % 5)


class WithPositions(WithCategories):
    def call(self, ids):
        return keras.layers.Embedding.call(self, ids) + self.extra[: tf.shape(ids)[1]]


@pytest.mark.parametrize("kind", [Scaled, WithWeights, WithPositions])
def test_a_subclass_that_treats_all_classes_alike_is_tied_by_its_table(kind):
    embed = kind(V, H)
    assert tied_model(embed).head.embeddings is embed.embeddings


@pytest.mark.parametrize("kind", [WithFeatures, Doubled, Capped, WithBias, WithCategories])
def test_a_subclass_that_changes_the_logits_is_refused_unless_that_is_meant(kind):
    with pytest.raises(ValueError, match=f"Received: a {kind.__name__}.*raw_tie=True"):
        tied_model(kind(V, H))
    embed = kind(V, H)
    logits = tied_model(embed, raw_tie=True)(X)
    assert_all_close([logits], [embed(X).numpy() @ embed.embeddings.numpy().T], 1e-5)


def test_a_tie_that_is_quantised_gives_no_logits():
    embed = keras.layers.Embedding(V, H)
    model = tied_model(embed)
    quantise(embed)
    embed.enable_lora(2)
    with pytest.raises(ValueError, match=r"`tie_to` must not be quantised.*int8"):
        model(X)


def test_from_dense_trains_as_the_dense_layer_would_also_after_saving(tmp_path):
    dense = keras.layers.Dense(
        V,
        kernel_regularizer=keras.regularizers.OrthogonalRegularizer(0.5, "rows"),
        bias_regularizer=keras.regularizers.L2(0.3),
        kernel_constraint=keras.constraints.MaxNorm(0.2, axis=0),
        bias_constraint=keras.constraints.NonNeg(),
        bias_initializer="normal",
    )
    body = keras.Sequential([keras.Input([None], dtype="int32"), keras.layers.Embedding(V, H)])
    body.trainable = False
    plain = keras.Sequential([body, dense])
    plain(X)
    ssl.SequenceModel(body, ssl.SampledSoftmax.from_dense(dense)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    plain.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=True)
    model.compile(keras.optimizers.SGD(0.5), run_eagerly=True)
    assert model.train_on_batch(X, Y) == pytest.approx(plain.train_on_batch(X, Y), 1e-5)
    back = model.head.to_dense()
    assert_all_close(back.get_weights(), dense.get_weights(), 1e-5)
    assert_all_close([sum(back.losses)], [sum(dense.losses)], 1e-5)


def test_from_dense_keeps_what_is_frozen():
    def trainable(dense, **options):
        return [x.name for x in ssl.SampledSoftmax.from_dense(dense, **options).trainable_weights]

    dense = keras.layers.Dense(V)
    dense.build((None, H))
    dense.kernel.trainable = False
    assert trainable(dense) == ["bias"]
    dense.trainable = False
    assert trainable(dense) == [] and trainable(dense, trainable=True) == ["embeddings", "bias"]
    assert not ssl.SampledSoftmax.from_dense(dense).to_dense().trainable


def test_a_variable_that_is_frozen_alone_stays_so_in_a_file_and_in_a_dense_layer(tmp_path):
    model = make_model()
    model.head.embeddings.trainable = False
    model.save(tmp_path / "model.keras")
    head = keras.saving.load_model(tmp_path / "model.keras").head
    for layer in (head, head.to_dense()):
        assert [x.name for x in layer.trainable_weights] == ["bias"]


def test_to_dense_takes_the_rules_of_a_tied_embedding():
    embed = keras.layers.Embedding(V, H, embeddings_regularizer="l2")
    head = tied_model(embed).head
    assert_all_close(head.to_dense().losses, embed.losses, 1e-6)
    embed.trainable = False
    assert head.to_dense().trainable_weights == []


def test_to_dense_refuses_a_rule_that_would_act_on_other_numbers():
    head = ssl.SampledSoftmax(V, temperature=0.1, embeddings_constraint="unit_norm")
    head.build((None, H))
    with pytest.raises(ValueError, match="what would be a kernel_constraint"):
        head.to_dense()
