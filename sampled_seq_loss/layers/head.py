"""The output layer for Keras."""

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import is_integer, is_number, require_bool
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, restore, serializable
from sampled_seq_loss.base.names import LOSS_NAMES
from sampled_seq_loss.base.private_apis import set_untracked
from sampled_seq_loss.base.tensors import EMPTY, sizes_of, type_of_sums
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import (
    Config,
    DenseOrRagged,
    Flag,
    Negatives,
    Objective,
    RaggedLike,
    Shape,
    Similarity,
)
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.batch.states import read_states
from sampled_seq_loss.layers import dense_layers, tying
from sampled_seq_loss.layers.dense_layers import OfWeights
from sampled_seq_loss.layers.head_methods import HeadMethods
from sampled_seq_loss.layers.kept_table import KeptTable
from sampled_seq_loss.layers.tower import Tower
from sampled_seq_loss.losses.options import LossOptions
from sampled_seq_loss.losses.sampled import sampled_softmax_loss
from sampled_seq_loss.losses.scoring import read_training
from sampled_seq_loss.projection.computed import Embeddings
from sampled_seq_loss.projection.exclusion import Exclusion
from sampled_seq_loss.projection.inputs import OutputLayer, read_projection
from sampled_seq_loss.projection.table import check_vocab_size
from sampled_seq_loss.sampling.bias import UnigramBias
from sampled_seq_loss.sampling.counting import count_in
from sampled_seq_loss.sampling.frequencies import Floats, require_classes
from sampled_seq_loss.sampling.guided import refuse_computed_rows
from sampled_seq_loss.sampling.in_batch import InBatchSampler
from sampled_seq_loss.sampling.request import Sampler
from sampled_seq_loss.sampling.samplers import UnigramSampler

InitializerLike: TypeAlias = str | keras.initializers.Initializer | Callable[..., tf.Tensor]

_RULES = ("embeddings_regularizer", "bias_regularizer", "embeddings_constraint", "bias_constraint")
# A config has these only if they are set, since the constructor of a subclass need not take them.
_OPTIONAL = dict.fromkeys(("soft_cap", "remove_accidental_hits", "tower", *_RULES)) | {"z_loss": 0}
# Those that a config describes, and does not hold as they are.
_OBJECTS = ("sampler", "tie_to", "tower", "embeddings_initializer", "bias_initializer")
# Finite, since `tf.math.in_top_k` counts every row that has an infinity as a miss.
EXCLUDED_LOGIT = -1e30


class _Option:
    """An attribute of the head that is a field of its `LossOptions`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, head: "SampledSoftmax | None", owner: type) -> Any:  # noqa: ANN401
        return self if head is None else getattr(head._options, self._name)

    def __set__(self, head: "SampledSoftmax", value: object) -> None:
        changes: Config = {self._name: value}
        head._options = dataclasses.replace(head._options, **changes)


@serializable
class SampledSoftmax(HeadMethods, keras.layers.Layer):
    """An output layer in place of `Dense(vocab_size)`, with a sampled loss for training.

    `layer(hidden)` gives the logits, and `layer.loss(labels, hidden)` the loss without them.
    Its other methods use those same logits. `SequenceModel` connects it to `compile` and `fit`.

    Args:
        vocab_size: V, the number of classes.
        num_sampled: S, the number of ids in a draw. It may be 0 if the loss gets `likely`. The
            default is that of `sampled_softmax_loss`, which is exact up to V=16,384.
        sampler: Draws the candidates. The default takes ids in any order. It follows the model's
            own predictions, or after `adapt` the counts. To be saved, one of your own must be a
            registered function, or a registered class with `get_config` and `from_config`.
        tie_to: A `keras.layers.Embedding` whose table the layer uses, in place of its own. The
            embedding stays the owner: the table is among its variables, not the layer's. With
            a `ReversibleEmbedding`, the layer takes its cap, and its reverse table if it has one,
            whose gradient is dense. It must not be quantised.
        raw_tie: Whether to score with the table of a `tie_to` whose own `call` adds more than a
            common factor or a position to its rows, or makes other logits. Otherwise it is refused.
        tower: A Keras layer from `[n]` ids to `[n, H]` vectors, which computes the table's rows.
            A training step calls it on few ids, as with a `ComputedTable`. The body may call the
            same layer on its inputs. It goes with neither `tie_to` nor a `GuidedSampler`.
        use_bias: Whether to add a `[V]` bias.
        negatives: Which tokens share a draw: those of the `"batch"`, of a `"sequence"` or of a
            `"timestep"`. With `"token"`, each has its own.
        objective: `"softmax"`, or `"nce"` for the loss of `tf.nn.nce_loss`.
        remove_accidental_hits: Whether a label that is drawn leaves its own token's candidates.
            As in TensorFlow, the default is True for the softmax and False for NCE.
        ignore_class: A label that marks padding. It may be negative.
        max_tokens: The most real tokens that a training batch may have. Under XLA the loss then
            pays for that many, and not for all `B * T` positions.
        label_smoothing: The share of the target that is spread evenly over the classes. It
            applies in training only.
        z_loss: Adds `z_loss * log(Z) ** 2` to each token's loss, where Z is the sum of the
            exponentials of its logits. It applies in training only.
        similarity: `"dot"` for the dot product of a state and a row, or `"cosine"`.
        temperature: A positive number that divides the logits.
        soft_cap: If set, each logit then becomes `soft_cap * tanh(logit / soft_cap)`.
        exclude: A list of ids that get no probability. Their logits are -1e30. -1 is filling.
        embeddings_initializer: For the layer's own `[V, H]` table.
        bias_initializer: By default zeros, or for NCE `-ln V`, until `adapt`. Without `tie_to`,
            the counts of a `UnigramSampler` or an `InBatchSampler` give it a `UnigramBias`.
        embeddings_regularizer: For the layer's own table. It makes the table's gradient dense.
        bias_regularizer: For the bias.
        embeddings_constraint: For the layer's own table. It costs every row at each step.
        bias_constraint: For the bias.
        seed: An int, or None for a random one. The layer saves it with its count of draws, so a
            loaded layer goes on as the saved one would have.
        **kwargs: Those of `keras.layers.Layer`, such as `name` and `dtype`.

    Attributes:
        bias: The `[V]` bias, or None.

    Examples:
        >>> head = SampledSoftmax(40000, ignore_class=0)
        >>> labels, hidden = [[3, 1, 0]], tf.zeros([1, 3, 8])
        >>> head(hidden).shape.as_list()
        [1, 3, 40000]
        >>> round(float(head.loss(labels, hidden, training=False)), 3)  # ln 40,000
        10.597
    """

    similarity, temperature, soft_cap, exclude = _Option(), _Option(), _Option(), _Option()
    num_sampled, sampler, negatives, objective = _Option(), _Option(), _Option(), _Option()
    remove_accidental_hits, ignore_class, max_tokens = _Option(), _Option(), _Option()
    label_smoothing, z_loss = _Option(), _Option()

    def __init__(
        self,
        vocab_size: int,
        num_sampled: int | None = None,
        *,
        sampler: Sampler | None = None,
        tie_to: keras.layers.Embedding | None = None,
        raw_tie: bool = False,
        tower: keras.Layer | None = None,
        use_bias: bool = True,
        negatives: Negatives = "batch",
        objective: Objective = "softmax",
        remove_accidental_hits: bool | None = None,
        ignore_class: int | None = None,
        max_tokens: int | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        similarity: Similarity = "dot",
        temperature: float = 1.0,
        soft_cap: float | None = None,
        exclude: Sequence[int] | None = None,
        embeddings_initializer: InitializerLike = "glorot_uniform",
        bias_initializer: InitializerLike | None = None,
        embeddings_regularizer: str | OfWeights | None = None,
        bias_regularizer: str | OfWeights | None = None,
        embeddings_constraint: str | OfWeights | None = None,
        bias_constraint: str | OfWeights | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_tensorflow_backend("SampledSoftmax")
        # The losses choose their own types, and casting the table would copy all of it.
        super().__init__(**{"autocast": False} | kwargs)
        check_vocab_size(vocab_size)
        if not is_number(temperature):
            raise TypeError(
                "`temperature` must be a number; pass a learned one to `loss`. "
                f"Received: {temperature!r}."
            )
        tying.check_tie(tie_to, vocab_size)
        self._options = LossOptions(
            similarity=similarity,
            temperature=temperature,
            soft_cap=tying.cap_of(tie_to) if soft_cap is None else soft_cap,
            exclude=_read_exclude(exclude, vocab_size),
            num_sampled=int(num_sampled) if is_integer(num_sampled) else num_sampled,
            negatives=negatives,
            objective=objective,
            remove_accidental_hits=remove_accidental_hits,
            ignore_class=ignore_class,
            max_tokens=max_tokens,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
        )
        self.sampler = sampler  # As an attribute, so that the weights of one that learns are saved.
        if (counts := _counts_of(sampler)) is not None:
            require_classes(counts, vocab_size)
        if seed is not None and not (is_integer(seed) and -(2**63) <= seed < 2**63):
            raise ValueError(f"`seed` must be None or an int of 64 bits. Received: {seed!r}.")
        require_bool("raw_tie", raw_tie)
        self.vocab_size, self.use_bias, self.seed = int(vocab_size), use_bias, seed
        self._adapted: UnigramSampler | None = None
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.tower, self._tower = tower, _read_tower(tower, tie_to, self._options, self.vocab_size)
        self._kept_table = self._tower or KeptTable()
        self._is_as_meant = raw_tie  # So is a loaded head: nothing doubts its table.
        if (tie_to is not None or tower is not None) and (
            embeddings_regularizer or embeddings_constraint
        ):
            owner = "`tie_to`, the embedding" if tower is None else "`tower`, that layer"
            raise ValueError(
                f"With {owner} owns the table, so `embeddings_regularizer` and "
                f"`embeddings_constraint` must be None. Received: {embeddings_regularizer!r} and "
                f"{embeddings_constraint!r}."
            )
        self._frozen: tuple[str, ...] = ()  # The variables that were saved as frozen.
        self._reads_reverse_table, self.supports_masking = tying.has_reverse_table(tie_to), True
        # Untracked, or a list of the body's and the head's variables would hold the table twice.
        set_untracked(self, "tie_to", tie_to)

    def build(self, input_shape: Shape) -> None:
        """Creates the variables for hidden states of this shape."""
        if self.built:
            return
        self._build_table(tying.read_width(input_shape, self.tie_to, LOSS_NAMES))
        self._build_bias()
        for name in self._frozen:
            getattr(self, name).trainable = False
        # Weights, since Keras saves no SeedGenerator; scalars, since a partitioner splits a pair.
        seed = random.getrandbits(31) if self.seed is None else self.seed
        self._first_seed, self._draws = (
            self._add(
                name,
                (),
                lambda shape, dtype, value=value: tf.constant(value, dtype),
                dtype="int64",
                trainable=False,
                aggregation="none",
            )
            for name, value in (("seed", seed), ("draws", 0))
        )

    def _build_table(self, width: int) -> None:
        if self._tower is not None:
            self._tower.build(width)
            return
        if self.tie_to is None:
            self._table = self._add(
                "embeddings",
                (self.vocab_size, width),
                self.embeddings_initializer,
                regularizer=self.embeddings_regularizer,
                constraint=self.embeddings_constraint,
            )
            return
        if not self.tie_to.built:
            self.tie_to.build((None,))
        if not self._is_as_meant:
            tying.require_like_table(self.tie_to, lambda x: self._plain_logits(x, self.soft_cap))

    def _build_bias(self) -> None:
        self.bias = None
        if self.use_bias:
            self.bias = self._add(
                "bias",
                (self.vocab_size,),
                self._start_of_bias(),
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )

    def _own_variables(self) -> dict[str, keras.Variable]:
        own = {"embeddings": self._table} if self.tie_to is None and self.tower is None else {}
        return own | ({"bias": self.bias} if self.use_bias else {})

    def _start_of_bias(self) -> InitializerLike:
        if self.bias_initializer is not None:
            return self.bias_initializer
        if self._adapted is not None:
            return UnigramBias(self._adapted.counts, self.temperature)
        # A tied table may be trained, and know the frequencies.
        if self.tie_to is None and (counts := _counts_of(self.sampler)) is not None:
            return UnigramBias(counts, self.temperature)
        if self.objective == "nce":  # It takes the logits for normalised log-probabilities.
            return keras.initializers.Constant(-math.log(self.vocab_size) * self.temperature)
        return "zeros"

    def _add(
        self, name: str, shape: Shape, initializer: InitializerLike, **options: object
    ) -> keras.Variable:
        return self.add_weight(
            name=name, shape=shape, initializer=initializer, autocast=False, **options
        )

    def adapt(self, labels: tf.data.Dataset | RaggedLike) -> None:
        """Counts the labels in one pass, for the default sampler and for the start of the bias.

        The bias starts at the log of each class's frequency, so the model need not learn those.
        One that has moved from its first values, is frozen or has a `bias_initializer` stays as it
        is, and so does a `sampler` that you named. A `.keras` file keeps the counts.

        Args:
            labels: Ids, dense or ragged; or a finite `tf.data.Dataset` of `y`, `(x, y)` or
                `(x, y, sample_weight)`. `ignore_class` and a weight of zero mark padding.

        Examples:
            >>> head = SampledSoftmax(4, ignore_class=0)
            >>> head.adapt([[3, 1, 3], [3, 2, 0]])
            >>> round(float(tf.nn.softmax(head(tf.zeros([1, 8])))[0, 3]), 2)
            0.55
        """
        if not tf.executing_eagerly():
            raise RuntimeError(
                "`adapt` must run eagerly. Received: a call inside a tf.function or a graph."
            )
        counts = count_in("`labels`", labels, self.vocab_size, self.ignore_class)
        if not counts.any():
            raise ValueError("`labels` must have a real token. Received: nothing but padding.")
        restarts = self.built and self._has_untouched_bias()
        self._adapted = UnigramSampler(counts)
        if restarts:
            self.bias.assign(self._first_bias())

    def _has_untouched_bias(self) -> bool:
        if self.bias is None or self.bias_initializer is not None or not self.bias.trainable:
            return False
        return np.array_equal(self.bias.numpy(), self._first_bias())

    def _first_bias(self) -> tf.Tensor:
        return keras.initializers.get(self._start_of_bias())(self.bias.shape, self.bias.dtype)

    @property
    def embeddings(self) -> keras.Variable | tf.Tensor:
        """The `[V, H]` table: the layer's own, that of `tie_to`, or what `tower` computes now."""
        if self._tower is not None:
            return self._tower.rows()
        if self.tie_to is None:
            return self._table
        return tying.table_of(self.tie_to, self._reads_reverse_table)

    def __dir__(self) -> list[str]:
        """Keras reads each listed attribute to save a layer, which would run the tower."""
        return [name for name in super().__dir__() if name != "embeddings" or self.tower is None]

    def _embeddings(self, training: Flag = False) -> Embeddings:
        """The table as the functions take it, of which a tower computes only what they need."""
        return self.embeddings if self._tower is None else self._tower.table(training)

    def _build_for(self, hidden: RaggedLike) -> None:
        if not self.built:
            self.build(tuple(read_states(hidden).values.shape.as_list()))

    @without_autograph
    def call(self, hidden: DenseOrRagged) -> DenseOrRagged:
        """The `[..., V]` logits of `[..., H]` states, in float32 or for float64 input in that."""
        if is_ragged(hidden):
            return hidden.with_flat_values(self.call(hidden.flat_values))
        options = self.similarity, self.temperature, self.soft_cap
        return self._logits(hidden, OutputLayer(self.embeddings, self.bias, *options), self.exclude)

    def _plain_logits(self, hidden: tf.Tensor, cap: float | None) -> tf.Tensor:
        """Without the options that the caller added on purpose."""
        return self._logits(hidden, OutputLayer(self.embeddings, None, "dot", 1.0, cap), None)

    def _logits(
        self, hidden: tf.Tensor, layer: OutputLayer, exclude: Sequence[int] | None
    ) -> tf.Tensor:
        projection, dropped = read_projection(layer, hidden), None
        table = projection.table
        scorer = dataclasses.replace(projection.scorer, dropped_logit=EXCLUDED_LOGIT)
        if exclude is not None:
            exclusion = Exclusion.shared(tf.constant(exclude, tf.int32), projection.runtime)
            dropped = exclusion.mask(0, self.vocab_size)
        queries = scorer.queries(tf.reshape(hidden, [-1, table.hidden_size]))
        keys = scorer.keys(tf.concat(table.shards, 0))
        products = scorer.product(queries, keys, transpose_b=True)
        logits, _ = scorer.logits(products, projection.offsets(), dropped=dropped)
        return tf.reshape(logits, [*sizes_of(hidden)[:-1], self.vocab_size])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.vocab_size)

    def compute_output_spec(self, hidden: keras.KerasTensor) -> keras.KerasTensor:
        of_table = self.embeddings.dtype if self.tower is None else hidden.dtype
        dtype = type_of_sums(tf.as_dtype(hidden.dtype), tf.as_dtype(of_table)).name
        shape = self.compute_output_shape(hidden.shape)
        return keras.KerasTensor(shape, dtype, ragged=hidden.ragged)

    @without_autograph
    def loss(
        self,
        labels: RaggedLike,
        hidden: RaggedLike,
        *,
        training: Flag | None = True,
        **options: Any,
    ) -> DenseOrRagged:
        """`sampled_softmax_loss` with the layer's table, bias, options and seed.

        Args:
            labels: `[B, T]` ids, or `[B]` for each row's last real step.
            hidden: `[B, T, H]`.
            training: A bool or a scalar tensor. False, or None as Keras passes it outside
                training, gives the exact loss, without smoothing or z-loss, and for a batch of
                any size.
            **options: Any keyword of `sampled_softmax_loss`, such as `weights`, `reduction` or
                `normalizer`. They override the layer's own.

        Returns:
            The loss: by default the mean over the real tokens.
        """
        self._build_for(hidden)
        training = read_training(False if training is None else training)
        if not isinstance(training, bool) and (self.label_smoothing or self.z_loss):
            raise ValueError(
                f"With `{'label_smoothing' if self.label_smoothing else 'z_loss'}`, which applies "
                "in training only, `training` must be a bool. Received: a tensor."
            )
        if training is not False:
            self._refuse_activity_regularizer()
        settings = (
            self._options.in_evaluation() if training is False else self._options
        ).keywords()
        if self.sampler is None and options.get("sampled_values") is None:
            settings["sampler"] = self._adapted
        table = self._embeddings(training)
        if training is not False and "seed" not in options:
            settings["seed"] = self._next_seed()
        return sampled_softmax_loss(
            labels, hidden, table, self.bias, training=training, **settings | options
        )

    def _next_seed(self) -> tf.Tensor:
        seed = tf.stack([self._first_seed.value, self._draws.value])
        self._draws.assign(seed[1] + 1)
        return seed

    def _refuse_activity_regularizer(self) -> None:
        if self.activity_regularizer is not None:
            raise ValueError(
                "The head's `activity_regularizer` must be None, since its loss never makes all "
                f"logits. Received: {self.activity_regularizer!r}. To keep the logits small, pass "
                "`z_loss`, or put the regulariser on the last layer of the body."
            )

    @classmethod
    def from_dense(cls, dense: keras.layers.Dense, **kwargs: Any) -> "SampledSoftmax":
        """A built layer with a copy of a trained `Dense` layer's weights, and the same logits.

        Args:
            dense: A built layer. A softmax activation is left off. Its regularisers and
                constraints carry over, and so does `trainable`.
            **kwargs: Arguments of the constructor, such as `num_sampled` and `sampler`.
        """
        layer = cls(dense_layers.count_classes(dense), **dense_layers.head_options(dense, kwargs))
        kernel = keras.ops.convert_to_numpy(dense.kernel)
        layer.build((None, len(kernel)))
        layer.embeddings.assign(kernel.T)
        if layer.bias is not None:
            layer.bias.assign(dense.bias.numpy())
        if "trainable" not in kwargs:
            dense_layers.freeze_alike(dense, layer.embeddings, layer.bias)
        return layer

    def to_dense(self) -> keras.layers.Dense:
        """A built `Dense` layer with the same logits, from a copy of the weights."""
        return dense_layers.to_dense(self)

    def get_config(self) -> Config:
        names = (*LossOptions.names(), "vocab_size", "use_bias", "seed", *_OBJECTS, *_RULES)
        config = {name: getattr(self, name) for name in names}
        for name, unset in _OPTIONAL.items():
            if config[name] == unset:
                del config[name]
        if self._adapted is not None:
            config["adapted"] = self._adapted
        if self._reads_reverse_table:
            config["reverse_table"] = True
        own = self._own_variables() if self.built else {}
        if self.trainable and (frozen := [name for name, x in own.items() if not x.trainable]):
            config["frozen"] = frozen
        return super().get_config() | keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: Config) -> "SampledSoftmax":
        # Only a `.keras` file says that two configs are one layer.
        if isinstance(config["tie_to"], dict) and "shared_object_id" not in config["tie_to"]:
            raise ValueError(
                "A tied SampledSoftmax cannot be made from its config alone, as clone_model does: "
                "its `tie_to` would be a new embedding. Use a SequenceModel, or save and load. "
                f"Received: the config of {config['name']!r}."
            )
        config = config | {
            name: restore(config[name]) for name in (*_OBJECTS, *_RULES) if name in config
        }
        reverse_table, frozen = config.pop("reverse_table", False), config.pop("frozen", ())
        adapted = config.pop("adapted", None)
        layer = cls(**config)
        layer._adapted = None if adapted is None else restore(adapted)
        layer._frozen, layer._is_as_meant = tuple(frozen), True
        # What was saved holds, even where a new head would follow its tie, or refuse it.
        layer.soft_cap, layer._reads_reverse_table = config.get("soft_cap"), reverse_table
        return layer


def _read_tower(
    layer: keras.Layer | None, tie_to: keras.Layer | None, options: LossOptions, vocab_size: int
) -> Tower | None:
    if layer is None:
        return None
    if not isinstance(layer, keras.Layer):
        raise TypeError(
            "`tower` must be a Keras layer or model from [n] ids to [n, H] vectors. Received: a "
            f"{type(layer).__name__}."
        )
    if tie_to is not None:
        raise ValueError(
            "With `tower`, which makes the table, `tie_to` must be None. Received: both."
        )
    if options.sampling.is_guided:
        refuse_computed_rows("`tower`")
    return Tower(layer, vocab_size)


def _counts_of(sampler: Sampler | None) -> Floats | None:
    return sampler.counts if isinstance(sampler, UnigramSampler | InBatchSampler) else None


def _read_exclude(exclude: Sequence[int] | None, vocab_size: int) -> tuple[int, ...] | None:
    if exclude is None:
        return None
    ids = np.asarray(exclude)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(
            "`exclude` must be a list of ints; pass ids for each row to `loss`. "
            f"Received: {ids.dtype} of shape {ids.shape}."
        )
    ids = ids[ids != EMPTY]
    if outside := ids[(ids < 0) | (ids >= vocab_size)].tolist():
        raise ValueError(
            f"`exclude` must hold ids in [0, V) with V={vocab_size}. Received: {outside[0]}."
        )
    return tuple(ids.tolist()) or None
