"""`from_model`, and the `SequenceModel` that it returns."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import require_bool
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, serializable
from sampled_seq_loss.base.private_apis import finalize_within
from sampled_seq_loss.base.types import Config, Divergence, Nested
from sampled_seq_loss.losses.options import LogitOptions, LossOptions
from sampled_seq_loss.metrics.metric_inputs import MetricInputs
from sampled_seq_loss.metrics.token_metrics import MetricLike, TokenMetrics
from sampled_seq_loss.models.conversion.probing import probe
from sampled_seq_loss.models.conversion.shared_head import SharedHead
from sampled_seq_loss.models.conversion.teacher import as_teacher
from sampled_seq_loss.models.conversion.trunk import Trunk
from sampled_seq_loss.models.distilling import Distilling, Teaching
from sampled_seq_loss.models.model import SequenceModel
from sampled_seq_loss.models.model_inputs import Specs, declared_inputs, serving_signature
from sampled_seq_loss.models.step_functions import Logs
from sampled_seq_loss.optimizers.decay import (
    exclude_positions,
    undecayed_positions,
    updating_optimizers,
)
from sampled_seq_loss.sampling.guided import GuidedSampler
from sampled_seq_loss.sampling.request import Sampler

# The head's arguments that leave its logits alone.
_HEAD_OPTIONS = sorted(
    {*LossOptions.names(), "seed"} - {*LogitOptions.names(), "num_sampled", "sampler"}
)
_WRAPPER = """
class Forward(keras.Model):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def call(self, inputs, training=None):
        return ...  # The logits, from the layers of self.model as in its train_step.
"""


def from_model(
    model: keras.Model,
    num_sampled: int | None = None,
    sampler: Sampler | None = None,
    *,
    output: int | str | None = None,
    replace_loss: bool = False,
    projection: keras.Layer | str | None = None,
    example: Nested = None,
    likely: keras.Layer | None = None,
    seen: keras.Layer | None = None,
    check_finite: bool = False,
    teacher: keras.Model | None = None,
    teacher_weight: float = 0.5,
    teacher_temperature: float = 1.0,
    divergence: Divergence = "forward",
    **head_options: Any,
) -> "Trainer":
    """A trainer for a Keras model that ends in logits, or in their softmax.

    Compile and fit the trainer, and `model` is trained. You can read, change and save `model` at
    any time, in callbacks too. Calling the trainer, and its `predict`, give what `model` gives.
    Converting changes no logit, and a model whose logits or loss the trainer could not reproduce is
    refused.

    Args:
        model: A built functional, sequential or subclassed model. Its logits come from a `Dense`,
            `TimeDistributed(Dense)`, `EinsumDense` or `ReversibleEmbedding`. It may then add a
            bias, scale them by a constant, cap them with a tanh, and take a softmax or its log.
        num_sampled: S, the number of ids in a draw. V or more gives the exact loss and gradient.
            By default they are exact up to V=16,384. Beyond that a guided sample has twice as many
            ids as the batch has tokens, from 4,096 to a third of V.
        sampler: By default a `GuidedSampler`, which is right for any tokeniser and for a pretrained
            model. To train from scratch, a `UnigramSampler` is much faster.
        output: Of several outputs, the position, key or name of the logits. By default it is the
            one that has a compiled loss.
        replace_loss: Whether to train with the cross-entropy even if the model has another loss,
            or its own `train_step`. Nothing is then taken over from that loss.
        projection: The layer that makes the logits, or its name. By default it is the last layer
            of those kinds to give as many numbers as the model does.
        example: A small batch of inputs, for a model that does not run on made-up ones. The
            conversion calls the model a few times, and changes none of its state.
        likely: A Keras layer from the model's inputs to `likely` ids, as in `SequenceModel`.
        seen: A Keras layer from the model's inputs to the ids that ranking leaves out, likewise.
        check_finite: Whether the error for a NaN or an infinity says where it arose.
        teacher: A model to distil, with the same inputs and classes: one that this function takes,
            or a `SequenceModel`. It runs in training steps only, and is neither trained nor saved.
            `fit` logs the `divergence` from it, beside the labels' `loss`.
        teacher_weight: The divergence's share of what is minimised. The rest is the labels' loss.
        teacher_temperature: Divides both sides' logits in the divergence, which training then
            multiplies by its square.
        divergence: As in `distillation_loss`. Only `"forward"` uses `num_sampled`.
        **head_options: The arguments of `SampledSoftmax` that change no logit: `ignore_class`,
            `label_smoothing`, `z_loss`, `max_tokens`, `negatives`, `objective`,
            `remove_accidental_hits` and `seed`. The first two default to those of the model's own
            loss.

    Returns:
        A `SequenceModel` that shares the variables of `model`.

    Examples:
        >>> import numpy as np
        >>> keras.utils.set_random_seed(0)
        >>> layers = keras.layers.Embedding(1000, 8), keras.layers.Dense(1000, "softmax")
        >>> model = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
        >>> trainer = from_model(model, num_sampled=64, ignore_class=0)
        >>> trainer.compile(keras.optimizers.Adam(0.1), run_eagerly=True)
        >>> x, y = np.array([[1, 7, 0]]), np.array([[7, 2, 0]])
        >>> _ = trainer.fit(x, y, epochs=30, verbose=0)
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
    require_bool("replace_loss", replace_loss)
    teaching = Teaching(teacher_weight, teacher_temperature, divergence)
    if teacher is None and teaching != Teaching():
        raise ValueError(
            f"With options for it, `teacher` must be a model. Received: None, and {teaching}."
        )
    if refused := sorted(set(head_options) - set(_HEAD_OPTIONS)):
        raise ValueError(
            "`from_model` keeps the logits and the weights of `model`, so `head_options` must be "
            f"among {_HEAD_OPTIONS}. Received: {refused}."
        )
    with model.distribute_strategy.scope():
        trunk, options = probe(model, projection, example, output, replace_loss)
        final = trunk.final
        head = SharedHead(
            final.vocab_size,
            num_sampled,
            sampler=GuidedSampler() if sampler is None else sampler,
            tie_to=final.owner if final.is_tied else None,
            use_bias=trunk.bias is not None,
            name="head",
            dtype=final.owner.dtype_policy,
            **options | head_options,
        )
        trainer = Trainer(
            trunk,
            head,
            likely=likely,
            seen=seen,
            check_finite=check_finite,
            dtype=model.dtype_policy,
            name="trainer",
        )
        head.check_logits()
    trainer._teaching = teaching
    trainer.set_teacher(teacher, example)
    return trainer


def _check_model(model: keras.Model) -> None:
    if not isinstance(model, keras.Model) or isinstance(model, SequenceModel):
        raise TypeError(
            "`model` must be a Keras 3 model that is not yet a SequenceModel. Received: a "
            f"{type(model).__name__}."
        )
    if type(model).call is keras.Model.call:
        raise ValueError(
            f"`model` must have a `call` that gives its logits. Received: {model.name!r}, which "
            f"has none. Call this wrapper on a batch, and convert it:\n{_WRAPPER}"
        )
    if not model.built:
        raise ValueError(
            f"`model` must be built. Received: {model.name!r}, which is not. Call it on a batch."
        )


@serializable
class Trainer(SequenceModel):
    """A `SequenceModel` whose body and head are the two parts of one plain model."""

    body: Trunk
    head: SharedHead

    def __init__(self, body: Trunk, head: SharedHead, **kwargs: Any) -> None:
        head.attach(body)
        super().__init__(body, head, **kwargs)
        self._lists_cache, self._teaching = True, Teaching()
        self._build_for(body.input_specs)

    @property
    def _masks_labels(self) -> bool:  # type: ignore[override]
        return self.body.cut.keeps_mask

    def call(self, inputs: Nested, training: bool | None = None, logits: bool = True) -> Nested:
        """What the model gives; with `logits=False`, the states that reach its final layer."""
        if logits and tf.executing_eagerly():
            self._kept_table.release()
        return (self.body.model if logits else self.body)(inputs, training=training)

    def train_step(self, data: Nested) -> Logs:
        """Outside `fit` and `train_on_batch`, a step itself fills the cache and writes it back."""
        cache, replica = self._kept_table, tf.distribute.get_replica_context()
        if cache.is_filled:
            return super().train_step(data)
        try:
            replica.merge_call(cache.fill)
            logs = super().train_step(data)
            replica.merge_call(lambda _: cache.release())
        finally:
            cache.is_filled = False
        return logs

    def _unsaved_variables(self) -> dict[str, tf.Variable]:
        cache = self.head.cache
        return super()._unsaved_variables() | ({"cache": cache.table.value} if cache else {})

    def set_teacher(self, teacher: keras.Model | None, example: Nested = None) -> None:
        """Distils this model from now on, or none. A loaded trainer needs its teacher again."""
        if teacher is None:
            self._untracked.distilling = None
            return
        with self.distribute_strategy.scope():
            source = as_teacher(teacher, self, example)
            self._untracked.distilling = Distilling(self._teaching, source)

    def get_config(self) -> Config:
        if self._untracked.distilling is None:
            return super().get_config()
        return super().get_config() | {"teaching": dataclasses.asdict(self._teaching)}

    @classmethod
    def from_config(cls, config: Config) -> "Trainer":
        trainer = cast(
            "Trainer", super().from_config({k: x for k, x in config.items() if k != "teaching"})
        )
        if "teaching" in config:
            trainer._teaching = Teaching(**config["teaching"])
            trainer._untracked.distilling = Distilling(trainer._teaching, None)
        return trainer

    def to_model(self) -> keras.Model:
        """The model that `from_model` was given."""
        self._kept_table.release()  # `PlainModelCheckpoint` may ask between two steps.
        return self.body.model

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """Those that the optimiser updates. In place of a kernel, they have its cache."""
        variables, cache = super().trainable_variables, self.head.cache
        if not (cache and self._lists_cache and any(x is cache.kernel for x in variables)):
            return variables
        if tf.executing_eagerly():
            cache.refresh()
        # It follows the model's other variables, and saved optimisers rely on that order.
        variables = [x for x in variables if x is not cache.kernel]
        variables.insert(len(self.body.trainable_variables) - 1, cache.table)
        return variables

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        """The same, since Keras takes either."""
        return self.trainable_variables

    @contextlib.contextmanager
    def _listing_kernel(self) -> Iterator[None]:
        self._kept_table.release()  # Orbax's callback may ask between two steps.
        self._lists_cache = False
        try:
            yield
        finally:
            self._lists_cache = True

    def get_state_tree(self, *args: Any, **kwargs: Any) -> Config:
        with self._listing_kernel():
            return super().get_state_tree(*args, **kwargs)

    def set_state_tree(self, state_tree: Config) -> None:
        optimizer = {k: x for k, x in state_tree.items() if k == "optimizer_variables"}
        super().set_state_tree(optimizer)
        with self._listing_kernel():
            super().set_state_tree({k: x for k, x in state_tree.items() if k not in optimizer})

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `SequenceModel.compile`, but a metric gets what the model itself outputs."""
        super().compile(*args, **kwargs)
        self._follow_weight_decay()
        if any(getattr(x, "use_ema", False) for x in updating_optimizers(self.optimizer)):
            finalize_within(self.optimizer, self._changing_cache)

    @contextlib.contextmanager
    def _changing_cache(self) -> Iterator[None]:
        with self._kept_table.keeping(), self._kept_table.reading(self.distribute_strategy):
            yield

    def _prepare_training(self) -> None:
        self._follow_weight_decay()
        super()._prepare_training()

    def _follow_weight_decay(self) -> None:
        """An optimiser that is to spare the kernel must spare the cache."""
        if (cache := self.head.cache) is None:
            return
        for optimizer in updating_optimizers(self.optimizer):
            if optimizer and not optimizer.built and undecayed_positions(optimizer, [cache.kernel]):
                variables = [*self.variables, cache.table]
                spared = [*undecayed_positions(optimizer, self.variables), len(variables) - 1]
                exclude_positions(optimizer, variables, spared)

    def _unpack(self, data: Nested) -> tuple[Nested, Nested, Nested]:
        """Labels and weights may come for each of the model's outputs."""
        x, y, weights = super()._unpack(data)
        output = self.body.cut.output
        return x, output.given("y", y), output.given("sample_weight", weights)

    def _reading_table(self) -> contextlib.AbstractContextManager[None]:
        """The model's own call reads its kernel."""
        return contextlib.nullcontext()

    def _pass_masks_on(self) -> None:
        """That could change the model's logits. The trunk finds the mask in another way."""

    def _read_metrics(
        self, metrics: Sequence[MetricLike] | None, weighted_metrics: Sequence[MetricLike] | None
    ) -> TokenMetrics:
        inputs = MetricInputs(self.body.cut.ending, has_time_axis=self.body.cut.states_rank == 3)
        given = {"metrics": metrics, "weighted_metrics": weighted_metrics}
        own = [self._own_metrics(name, structure) for name, structure in given.items()]
        found = TokenMetrics(own[0], own[1], inputs)
        found.require_chunks(self.head.vocab_size, self.head.ignore_class)
        return found

    def _own_metrics(
        self, argument: str, given: Sequence[MetricLike] | None
    ) -> Sequence[MetricLike] | None:
        """Keras also takes a dict, or a list with a list or None for each output."""
        is_nested = isinstance(given, list) and any(x is None or isinstance(x, list) for x in given)
        if not (is_nested or isinstance(given, dict)):
            return given
        own: MetricLike = self.body.cut.output.given(argument, given)
        return own if own is None or isinstance(own, list) else [own]

    def _serving_signature(self) -> list[Specs]:
        declared = declared_inputs(self.body.model)
        if declared is None:
            return super()._serving_signature()
        return serving_signature(declared, any_length=False)
