"""`from_model`, and the `SequenceModel` that it returns."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, serializable
from sampled_seq_loss.base.types import DenseOrRagged, Nested
from sampled_seq_loss.models import tying
from sampled_seq_loss.models.conversion.probing import find_trunk
from sampled_seq_loss.models.conversion.shared_head import SharedHead
from sampled_seq_loss.models.conversion.synchronizing import Synchronizer
from sampled_seq_loss.models.conversion.trunk import Trunk
from sampled_seq_loss.models.evaluation import MetricLike, TokenMetrics
from sampled_seq_loss.models.metric_inputs import MetricInputs
from sampled_seq_loss.models.model import Results, SequenceModel
from sampled_seq_loss.models.model_inputs import Specs, declared_inputs, serving_signature
from sampled_seq_loss.optimizers.decay import exclude_positions, undecayed_positions
from sampled_seq_loss.sampling.guided import GuidedSampler
from sampled_seq_loss.sampling.request import Sampler

# The head's arguments that leave its logits alone.
_HEAD_OPTIONS = (
    "ignore_class",
    "label_smoothing",
    "max_tokens",
    "negatives",
    "objective",
    "remove_accidental_hits",
    "seed",
    "z_loss",
)
_TRAINING_METHODS = ("train_step", "test_step", "compute_loss")


def from_model(
    model: keras.Model,
    num_sampled: int | None = None,
    sampler: Sampler | None = None,
    *,
    projection: keras.Layer | str | None = None,
    example: Nested = None,
    likely: keras.Layer | None = None,
    seen: keras.Layer | None = None,
    check_finite: bool = False,
    **head_options: Any,
) -> SequenceModel:
    """A trainer for a Keras model that ends in logits, or in their softmax.

    Compile and fit the trainer, and `model` is trained: it holds the new weights whenever an epoch
    ends, before your callbacks run, and when `fit` returns or raises. At any other time,
    `trainer.to_model()` brings it up to date. Converting changes no logit, and a model whose
    logits the trainer could not reproduce is refused.

    Args:
        model: A built functional, sequential or subclassed model with one output. Its logits come
            from a `Dense`, `TimeDistributed(Dense)`, `EinsumDense` or `ReversibleEmbedding`.
        num_sampled: S, the number of ids in a draw. V or more gives the exact loss and gradient.
            By default they are exact up to V=16,384. Beyond that a guided sample has twice as many
            ids as the batch has tokens, from 4,096 to a third of V.
        sampler: By default a `GuidedSampler`, which is right for any tokeniser and for a pretrained
            model. To train from scratch, a `UnigramSampler` is much faster.
        projection: The layer that makes the logits, or its name. By default it is the last layer
            of those kinds to give as many numbers as the model does.
        example: A small batch of inputs, for a model that does not run on made-up ones. The
            conversion calls the model a few times, and changes none of its state.
        likely: A Keras layer from the model's inputs to `likely` ids, as in `SequenceModel`.
        seen: A Keras layer from the model's inputs to the ids that ranking leaves out, likewise.
        check_finite: Whether `fit` stops at the first NaN or infinity, and says where it arose.
        **head_options: The arguments of `SampledSoftmax` that change no logit: `ignore_class`,
            `label_smoothing`, `z_loss`, `max_tokens`, `negatives`, `objective`,
            `remove_accidental_hits` and `seed`. If `model` is compiled with a loss that has an
            `ignore_class`, that is the default.

    Returns:
        A `SequenceModel` that shares the variables of `model`.

    Examples:
        >>> import numpy as np
        >>> layers = keras.layers.Embedding(1000, 8), keras.layers.Dense(1000, "softmax")
        >>> model = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
        >>> trainer = from_model(model, num_sampled=64, ignore_class=0)
        >>> trainer.compile(keras.optimizers.Adam(0.1), run_eagerly=True)
        >>> x, y = np.array([[1, 7, 0]]), np.array([[7, 2, 0]])
        >>> _ = trainer.fit(x, y, epochs=10, verbose=0)
        >>> model(x).numpy().argmax(-1)[0, :2].tolist()
        [7, 2]
    """
    require_tensorflow_backend("from_model")
    if not tf.executing_eagerly():
        raise RuntimeError(
            "`from_model` runs the model, so it must be called eagerly. Received: a call inside a "
            "tf.function or a TensorFlow 1 graph."
        )
    _check_model(model)
    if refused := sorted(set(head_options) - set(_HEAD_OPTIONS)):
        raise ValueError(
            "`from_model` keeps the logits and the weights of `model`, so `head_options` must be "
            f"among {list(_HEAD_OPTIONS)}. Received: {refused}."
        )
    if "ignore_class" not in head_options:
        head_options["ignore_class"] = _ignore_class_of(model)
    with model.distribute_strategy.scope():
        trunk = find_trunk(model, projection, example)
        final = trunk.final
        head = SharedHead(
            final.vocab_size,
            num_sampled,
            sampler=GuidedSampler() if sampler is None else sampler,
            tie_to=final.owner if final.is_tied else None,
            use_bias=trunk.bias is not None,
            soft_cap=tying.cap_of(final.owner),
            dtype=final.owner.dtype_policy,
            **head_options,
        )
        trainer = Trainer(
            trunk,
            head,
            likely=likely,
            seen=seen,
            check_finite=check_finite,
            dtype=model.dtype_policy,
        )
        head.check_logits()
    return trainer


def _check_model(model: keras.Model) -> None:
    if not isinstance(model, keras.Model) or isinstance(model, SequenceModel):
        raise TypeError(
            "`model` must be a Keras 3 model that is not yet a SequenceModel. Received: a "
            f"{type(model).__name__}."
        )
    if not model.built:
        raise ValueError(
            f"`model` must be built. Received: {model.name!r}, which is not. Call it on a batch."
        )
    own = [x for x in _TRAINING_METHODS if getattr(type(model), x) is not getattr(keras.Model, x)]
    if own:
        warnings.warn(
            f"{model.name!r} has its own `{own[0]}`, which the trainer does not call. The loss is "
            "the cross-entropy, with any regularisers and `add_loss` terms.",
            stacklevel=3,
        )


def _ignore_class_of(model: keras.Model) -> int | None:
    """That of the loss that the model is compiled with. Another loss may mask in its own way."""
    for loss in keras.tree.flatten(getattr(model, "loss", None)):
        if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
            return loss.get_config().get("ignore_class")
        if (
            loss is not None
            and getattr(loss, "__name__", loss) != "sparse_categorical_crossentropy"
        ):
            warnings.warn(
                f"{model.name!r} is compiled with the loss {loss!r}, which the trainer does not "
                "call. Its own is the sparse cross-entropy. Pass the label of your padding as "
                "`ignore_class`, or ignore_class=None if a mask or a weight marks it.",
                stacklevel=3,
            )
    return None


@serializable
class Trainer(SequenceModel):
    """A `SequenceModel` whose body and head are the two parts of one plain model."""

    body: Trunk
    head: SharedHead

    def __init__(self, body: Trunk, head: SharedHead, **kwargs: Any) -> None:
        head.attach(body)
        super().__init__(body, head, **kwargs)
        self._build_for(body.input_specs)
        self._synchronizer = Synchronizer(head)

    def __call__(self, inputs: Nested, *args: Any, **kwargs: Any) -> DenseOrRagged:
        if tf.executing_eagerly() and kwargs.get("logits", True):  # Not in a step.
            self._catch_up(quickly=True)
        return super().__call__(inputs, *args, **kwargs)

    def to_model(self) -> keras.Model:
        """The model that `from_model` was given, with the weights that the trainer has now."""
        self._synchronizer.update_model()
        return self.body.model

    def _catch_up(self, quickly: bool = False) -> None:
        self._synchronizer.update_copy(quickly)

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """Without a kernel whose copy the head trains."""
        return [x for x in super().trainable_variables if x is not self.head.kernel]

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        """Without a kernel whose copy the head trains."""
        return [x for x in super().trainable_weights if x is not self.head.kernel]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `SequenceModel.compile`, but a metric gets what the model itself outputs."""
        self.head.follow_freezing()
        super().compile(*args, **kwargs)

    def fit(
        self,
        x: object = None,
        y: Nested = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """As `SequenceModel.fit`, and it keeps the model up to date."""
        self.head.follow_freezing()
        self._follow_weight_decay()
        with self._synchronizer.fitting(keras.tree.flatten(callbacks or [])) as callbacks:
            return super().fit(x, y, batch_size, epochs, verbose, callbacks, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Results:
        self._catch_up()
        return super().evaluate(*args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Results:
        self._catch_up(quickly=True)
        self._synchronizer.note_step()
        self._follow_weight_decay()
        return super().train_on_batch(*args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Results:
        self._catch_up(quickly=True)
        return super().test_on_batch(*args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        # Making the optimiser's variables inside the step would have it traced twice.
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        super().make_train_function(force)

    def _follow_weight_decay(self) -> None:
        """If the optimiser is to spare the kernel, it must spare the copy."""
        optimizer, kernel = getattr(self, "optimizer", None), self.head.kernel
        if optimizer is None or optimizer.built or kernel is None or not kernel.trainable:
            return
        if undecayed_positions(optimizer, [kernel]):
            variables = self.trainable_variables
            originals = [kernel if x is self.head.embeddings else x for x in variables]
            exclude_positions(optimizer, variables, undecayed_positions(optimizer, originals))

    def _pass_masks_on(self) -> None:
        """That could change the model's logits. The trunk finds the mask in another way."""

    def _read_metrics(
        self, metrics: Sequence[MetricLike] | None, weighted_metrics: Sequence[MetricLike] | None
    ) -> TokenMetrics:
        inputs = MetricInputs(self.body.cut.ending, has_time_axis=self.body.cut.states_rank == 3)
        found = TokenMetrics(metrics, weighted_metrics, inputs)
        found.require_chunks(self.head.vocab_size, self.head.ignore_class)
        return found

    def _serving_signature(self) -> list[Specs]:
        declared = declared_inputs(self.body.model)
        if declared is None:
            return super()._serving_signature()
        return serving_signature(declared, any_length=False)
