"""A Keras model that trains with the sampled loss and evaluates with the exact one."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import require_bool
from sampled_seq_loss.base.guards import any_fault, fail_if, may_have_faults
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, restore, serializable
from sampled_seq_loss.base.names import MODEL_NAMES
from sampled_seq_loss.base.private_apis import BuildHook, ExportHook, parts_of, pass_masks_on
from sampled_seq_loss.base.replicas import logs_of_all_replicas, share_of_replica
from sampled_seq_loss.base.types import Config, DenseOrRagged, Flag, Gradient, Nested, Shape
from sampled_seq_loss.base.upgrades import upgrade_head
from sampled_seq_loss.batch.reduction import Unreduced, reduce
from sampled_seq_loss.batch.tokens import Tokens
from sampled_seq_loss.diagnostics.faults import CheckedTensor, skips_overflows
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.layers.kept_table import KeptTable
from sampled_seq_loss.layers.tying import read_width
from sampled_seq_loss.losses.scoring import Estimate, Inspected, Observed
from sampled_seq_loss.metrics.token_metrics import MetricLike, TokenMetrics
from sampled_seq_loss.models.batches import BatchReader
from sampled_seq_loss.models.class_weights import ClassWeight, ClassWeights
from sampled_seq_loss.models.distilling import Distilling
from sampled_seq_loss.models.fine_tuning import Adapters, describe_tuning, has_lora, restore_tuning
from sampled_seq_loss.models.model_inputs import (
    Specs,
    declared_inputs,
    embeddings_of,
    is_stateful,
    pad_ragged,
    serving_signature,
    symbolic,
)
from sampled_seq_loss.models.next_item import check_seen, left_out_ids
from sampled_seq_loss.models.plain_model import plain_model
from sampled_seq_loss.models.recommender import Recommender
from sampled_seq_loss.models.recording import Recording
from sampled_seq_loss.models.serving import ServedModel
from sampled_seq_loss.models.sharing import find_shared, with_shared
from sampled_seq_loss.models.step_check import StepCheck
from sampled_seq_loss.models.step_functions import Logs, StepFunction
from sampled_seq_loss.models.training_loss import PROBED_TOKENS, ExactLosses, TrainingLoss
from sampled_seq_loss.optimizers.decay import exclude_positions, undecayed_positions
from sampled_seq_loss.optimizers.loss_scaling import RowLossScaleOptimizer
from sampled_seq_loss.optimizers.preparing import count_batch_by, merge_for
from sampled_seq_loss.optimizers.skipping import update_unless
from sampled_seq_loss.projection.inputs import Projection
from sampled_seq_loss.projection.targets import Penalties
from sampled_seq_loss.projection.teachers import Teacher
from sampled_seq_loss.search.standing import Standing, losses_and_standing

# What Keras gives for the loss and the metrics depends on their number, and on `return_dict`.
Results: TypeAlias = Any

_UNEXPLAINED = "The batch is invalid. To see why, compile the model with jit_compile=False."
_LEAST_TELLING_SIZE = 256  # Below this, a hidden size may well equal the number of classes.


@dataclasses.dataclass
class _Untracked:
    """State in a plain object, which Keras neither tracks nor locks when the model is built."""

    any_length: bool  # The body does not say how long its inputs are.
    names_faults: bool
    batches: BatchReader
    metrics: TokenMetrics
    check: StepCheck
    inputs: Specs | None = None
    training_loss: TrainingLoss | None = None
    is_fitting: bool = False
    class_weights: ClassWeights = dataclasses.field(default_factory=ClassWeights)
    distilling: Distilling | None = None


class _Scored(NamedTuple):
    """One replica's forward pass."""

    mean: tf.Tensor
    objective: tf.Tensor  # The same, or its mixture with a teacher's `divergence`.
    divergence: tf.Tensor | None
    added: list[tf.Tensor]  # The terms of regularisers and `add_loss`.
    losses: tf.Tensor  # [N]
    tokens: Tokens
    standing: Standing | None  # Only for ranking metrics.
    estimate: Estimate | None  # Only if `losses` are not the cross-entropies.
    exact_losses: ExactLosses
    bad: Flag  # A guard has failed that leaves the loss as it is.

    def share_of_all_replicas(self) -> tf.Tensor:
        """This replica's part of the whole batch's loss."""
        loss = self.objective * share_of_replica(tf.reduce_sum(self.tokens.weights))
        if not self.added:
            return loss
        # Keras's added terms are means over sequences, or the same on every replica.
        return loss + sum(self.added) * share_of_replica(
            tf.cast(self.tokens.batch_size, loss.dtype)
        )


@serializable
class SequenceModel(BuildHook, ExportHook, ServedModel):
    """A body and a `SampledSoftmax` head, for `compile`, `fit`, `evaluate` and `predict`.

    `fit` samples, and logs a close estimate of the cross-entropy. `evaluate` and validation give
    the exact one and the metrics, as means over the real tokens of all batches. `predict` and
    calls give logits. A step with a bad id, a bad label or a NaN changes nothing, and raises an
    error.

    Labels are `[B, T]`, one for each step, or `[B]` for the item after each row's last real step.

    Args:
        body: A Keras layer or model from the inputs to `[B, T, H]` states, or to `[B, H]` for one
            label a sequence. Ragged inputs reach it padded with zeros, unless it has a
            `keras.Input` with `ragged=True`. A Keras mask on its output marks padding.
        head: The `SampledSoftmax`. If it is tied, then to an embedding of `body`.
        likely: A Keras layer or model from the same inputs to the `likely` ids of
            `sampled_softmax_loss`. It runs in training only.
        seen: A Keras layer or model from the same inputs to `[B, K]` ids that the ranking metrics
            and `recommender` leave out. A label among them is a miss. It changes no loss.
        check_finite: Whether the error for a NaN or an infinity says where it arose. That keeps
            every layer's output and its gradient, which takes memory.
        **kwargs: Those of `keras.Model`, such as `name`.

    Examples:
        >>> from sampled_seq_loss import Perplexity
        >>> embed = keras.layers.Embedding(1000, 8, mask_zero=True)
        >>> body = keras.Sequential([keras.Input([None], dtype="int32"), embed])
        >>> model = SequenceModel(body, SampledSoftmax(1000, tie_to=embed))
        >>> model.compile("adam", metrics=[Perplexity()], run_eagerly=True)
        >>> x, y = tf.constant([[1, 7, 0]]), tf.constant([[7, 2, 0]])
        >>> sorted(model.fit(x, y, validation_data=(x, y), verbose=0).history)
        ['loss', 'val_loss', 'val_perplexity']
    """

    optimizer: keras.optimizers.Optimizer
    train_function: StepFunction
    test_function: StepFunction
    _masks_labels = True

    def __init__(
        self,
        body: keras.Layer,
        head: SampledSoftmax,
        *,
        likely: keras.Layer | None = None,
        seen: keras.Layer | None = None,
        check_finite: bool = False,
        **kwargs: Any,
    ) -> None:
        require_tensorflow_backend("SequenceModel")
        # The body casts its own inputs. Half precision would round ids that come as floats.
        super().__init__(**{"autocast": False} | kwargs)
        if not isinstance(body, keras.Layer):
            raise TypeError(f"`body` must be a Keras layer or model. Received: {body!r}.")
        if not isinstance(head, SampledSoftmax):
            raise TypeError(f"`head` must be a SampledSoftmax. Received: {head!r}.")
        require_bool("check_finite", check_finite)
        for name, layer in {"likely": likely, "seen": seen}.items():
            if layer is not None and not isinstance(layer, keras.Layer):
                raise TypeError(
                    f"`{name}` must be a Keras layer or model from the inputs to ids. "
                    f"Received: a {type(layer).__name__}."
                )
        if head.tie_to is not None and head.tie_to not in embeddings_of(body):
            raise ValueError(
                "The head's `tie_to` must be a layer of `body`, which trains and saves it. "
                f"Received: {head.tie_to.name!r}, which is not in {body.name!r}."
            )
        head._refuse_activity_regularizer()
        self.body, self.head, self.likely, self.seen = body, head, likely, seen
        self.supports_masking = True
        self._untracked = _Untracked(
            any_length=declared_inputs(body) is None,
            names_faults=check_finite,
            batches=BatchReader(body, head, self._masks_labels),
            metrics=TokenMetrics(None, None),
            check=StepCheck(self.distribute_strategy),
        )
        # A built model takes no more layers or metrics, which a subclass may be about to add.
        if declared_inputs(body) is not None and type(self) is SequenceModel:
            self.build(None)

    def __call__(self, inputs: Nested, *args: Any, **kwargs: Any) -> DenseOrRagged:
        inputs = pad_ragged(inputs, self.body)
        if not self.built:
            self._build_for(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def _build_for(self, inputs: Nested | Specs) -> None:
        self._untracked.inputs = symbolic(pad_ragged(inputs, self.body), is_stateful(self.body))
        with tf.init_scope():
            self.build(None)

    def build(self, input_shape: Shape | Sequence[Shape] | Mapping[str, Shape] | None) -> None:
        """Creates the variables. If the body has no `keras.Input`, shapes are those of ids."""
        if self.built:
            return
        if not self._untracked.any_length:
            self._untracked.inputs = symbolic(declared_inputs(self.body))
        elif self._untracked.inputs is None:
            self._untracked.inputs = keras.tree.map_shape_structure(
                lambda shape: keras.KerasTensor(shape, "int32"), input_shape
            )
        self._pass_masks_on()
        outputs = keras.tree.flatten(self.body(symbolic(self._untracked.inputs)))
        self._pass_masks_on()  # Now for the layers that the call made.
        if len(outputs) != 1:
            raise ValueError(f"`body` must have one output, [B, T, H]. Received: {len(outputs)}.")
        for layer in (self.likely, self.seen):
            if layer is not None:
                layer(symbolic(self._untracked.inputs))
        if not self.head.built:
            read_width(outputs[0].shape, self.head.tie_to, MODEL_NAMES)
            _check_not_logits(outputs[0].shape, self.head)
        self.head.build(outputs[0].shape)

    def _pass_masks_on(self) -> None:
        pass_masks_on(self.body)

    def call(
        self, inputs: Nested, training: bool | None = None, logits: bool = True
    ) -> DenseOrRagged:
        """The logits; with `logits=False`, the body's states."""
        (hidden,) = keras.tree.flatten(self.body(inputs, training=training))
        return self.head(hidden) if logits else hidden

    def compute_mask(self, inputs: Nested, mask: Nested) -> None:
        """Adds no mask to the one that the body leaves."""

    def compile(
        self,
        optimizer: str | keras.optimizers.Optimizer = "rmsprop",
        loss: None = None,
        loss_weights: None = None,
        metrics: Sequence[MetricLike] | None = None,
        weighted_metrics: Sequence[MetricLike] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Sets the optimiser and the metrics. The loss is the head's.

        Args:
            optimizer: Any Keras optimiser, or its name. `RowAdam` updates only the sampled rows.
            loss: Must be None.
            loss_weights: Must be None.
            metrics: For `evaluate` and validation. `Perplexity` and the ranking metrics share the
                pass of the loss. Any other gets the real tokens' ids and logits.
            weighted_metrics: The same, weighted by `sample_weight`.
            *args: The further arguments of `keras.Model.compile`.
            **kwargs: The same by name, such as `jit_compile`.
        """
        if loss is not None or loss_weights is not None:
            raise ValueError(
                "SequenceModel takes its loss from its head, so `loss` and `loss_weights` must be "
                f"None; for further terms use `add_loss`. Received: {loss!r} and {loss_weights!r}."
            )
        with self.distribute_strategy.scope():
            token_metrics = self._read_metrics(metrics, weighted_metrics)
        given = keras.optimizers.get(optimizer)
        super().compile(given, None, None, None, None, *args, **kwargs)
        if self.optimizer is not given:  # Keras added its own loss scaling.
            self.optimizer = RowLossScaleOptimizer(given, name=self.optimizer.name)
        self._untracked.metrics = token_metrics
        self._untracked.training_loss = TrainingLoss(self.distribute_strategy)

    def _read_metrics(
        self, metrics: Sequence[MetricLike] | None, weighted_metrics: Sequence[MetricLike] | None
    ) -> TokenMetrics:
        return TokenMetrics(metrics, weighted_metrics)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [*super().metrics, *self._untracked.metrics.for_keras]

    def fit(
        self, *args: Any, class_weight: ClassWeight | None = None, **kwargs: Any
    ) -> keras.callbacks.History:
        """Trains with the sampled loss. The arguments are Keras's.

        `class_weight` is a dict from ids to weights, in which a missing class has 1, or `[V]`. It
        acts as the loss's `class_weights`, in training only.
        """
        if isinstance(self.distribute_strategy, tf.distribute.ParameterServerStrategy):
            raise NotImplementedError(
                "Keras's `fit` does not run under ParameterServerStrategy. Call "
                "sampled_softmax_loss in a step that a ClusterCoordinator schedules."
            )
        self._untracked.is_fitting = True
        try:
            return self._train(super().fit, args, kwargs, class_weight)
        finally:
            self._untracked.is_fitting = False

    def _train(
        self,
        method: Callable[..., Results],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        class_weight: ClassWeight | None,
    ) -> Results:
        """Keras must not see `class_weight`, since it would read `[B, T]` ids as one-hot rows."""
        named = {} if class_weight is None else {"class_weight": class_weight}
        arguments = inspect.signature(method).bind(*args, **kwargs, **named).arguments
        weights, strategy = self._untracked.class_weights, self.distribute_strategy
        weights.set(arguments.pop("class_weight", None), self.head.vocab_size, strategy)
        try:
            return self._keeping_table(method, **arguments)
        finally:
            weights.is_set = False

    def _training_settings(self) -> tuple[object, ...]:
        """A training step must be traced again if one of these objects is replaced."""
        return self._untracked.class_weights.is_set, self._untracked.distilling

    def reset_metrics(self) -> None:
        """`fit` calls this before each epoch, whose first step then scores some tokens exactly."""
        super().reset_metrics()
        if self._untracked.distilling is not None:
            self._untracked.distilling.tracker.reset_state()
        if self._untracked.is_fitting and self._untracked.training_loss is not None:
            self._untracked.training_loss.reset()

    def evaluate(self, *args: Any, **kwargs: Any) -> Results:
        """The exact loss and the metrics. The arguments are Keras's."""
        return self._keeping_table(super().evaluate, *args, **kwargs)

    def train_on_batch(
        self, *args: Any, class_weight: ClassWeight | None = None, **kwargs: Any
    ) -> Results:
        """Makes one update. The arguments are Keras's, with `class_weight` as in `fit`."""
        self.reset_metrics()  # Keras 3.10 would report a mean with all earlier batches.
        return self._train(super().train_on_batch, args, kwargs, class_weight)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Results:
        super().reset_metrics()
        return self._keeping_table(super().test_on_batch, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        self._untracked.check.clear()  # Nobody reads what a step finds that is called directly.
        if force or self.train_function is None:
            self.train_function = StepFunction(self, self.head, self._untracked.check, True)

    def make_test_function(self, force: bool = False) -> None:
        self._untracked.check.clear()
        if force or self.test_function is None:
            self.test_function = StepFunction(self, self.head, self._untracked.check, False)

    def _prepare_training(self) -> None:
        """Comes before a training step is traced."""
        if self.head.num_sampled == 0 and self.likely is None and type(self.head) is SampledSoftmax:
            raise ValueError(
                "Without `likely`, `num_sampled` must be 1 or more. Received: 0 in the head. Give "
                "the SequenceModel a `likely` layer, or the head a sample size."
            )
        if self.built and not self.optimizer.built:  # Or the step would be traced twice.
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)

    def train_step(self, data: Nested) -> Logs:
        recording = self._recording(data, training=True)
        distilling = self._untracked.distilling
        # Outside the tape, which would keep all of its activations.
        teacher = distilling.teacher_for(self._unpack(data)[0], recording) if distilling else None
        with tf.GradientTape() as tape, recording.running():
            scored = self._score(data, training=True, teacher=teacher)
            loss = self.optimizer.scale_loss(scored.share_of_all_replicas())
        variables = self.trainable_variables
        if not self.optimizer.built:
            self.optimizer.build(variables)
        sources = [*variables, *recording.outputs]
        gradients = tape.gradient(loss, sources)
        of_variables, may_overflow = gradients[: len(variables)], skips_overflows(self.optimizer)
        # The update waits for the logged loss, which reads the table. Or XLA would copy the table.
        has_fault = may_have_faults(
            [scored.mean, scored.divergence, self._log(scored), *scored.added]
        )
        has_fault |= may_have_faults(of_variables) & tf.logical_not(may_overflow)
        pairs = list(zip(sources, gradients, strict=True))
        skips = self._check(data, recording, scored, has_fault, pairs, may_overflow)

        def update(gradients: list[Gradient]) -> None:
            self.optimizer.apply(merge_for(self.optimizer, gradients), variables)

        recording.undo_if(skips)
        count_batch_by(self.optimizer, scored.tokens.weights)
        update_unless(skips, update, of_variables)
        if distilling is None:
            return logs_of_all_replicas(super().metrics)
        distilling.tracker.update_state(scored.divergence, tf.reduce_sum(scored.tokens.weights))
        return logs_of_all_replicas([*super().metrics, distilling.tracker])

    def test_step(self, data: Nested) -> Logs:
        recording = self._recording(data, training=False)
        with recording.running():
            scored = self._score(data, training=False)
        self._log(scored)
        self._untracked.metrics.update(scored.losses, scored.standing, scored.tokens, self.head)
        # A label that the model rules out has a loss of infinity, which is no fault here.
        has_fault = tf.math.is_nan(scored.mean + sum(scored.added))
        recording.undo_if(self._check(data, recording, scored, has_fault))
        return logs_of_all_replicas(self.metrics)

    def _recording(self, data: Nested, training: bool) -> Recording:
        if not self.built:
            self._build_for(keras.utils.unpack_x_y_sample_weight(data)[0])
        parts = [part for part in (self.body, self.head.tower) if part is not None]
        return Recording(parts, training, keeps_outputs=self._untracked.names_faults)

    def _check(
        self,
        data: Nested,
        recording: Recording,
        scored: _Scored,
        has_fault: tf.Tensor,
        gradients: Sequence[tuple[keras.Variable | tf.Tensor, Gradient | None]] = (),
        may_overflow: Flag = False,
    ) -> tf.Tensor:
        """Whether the step must stop. A guard of a loss that fails under XLA makes it NaN."""

        def tensors() -> list[CheckedTensor]:
            head, x = self.head, keras.utils.unpack_x_y_sample_weight(data)[0]
            by_class = [head.bias, *([head.embeddings] if head.tower is None else [])]
            variables = [*self.trainable_weights, *self.non_trainable_weights]
            losses = [scored.losses, *scored.added]
            return recording.tensors(
                variables, by_class, x, scored.tokens, losses, gradients, may_overflow
            )

        return self._untracked.check.inspect(
            has_fault | scored.bad | recording.has_bad_ids,
            recording.guards,
            tensors if self._untracked.names_faults else None,
        )

    def _score(self, data: Nested, training: bool, teacher: Teacher | None = None) -> _Scored:
        """Runs the body and the loss."""
        given, y, sample_weight = self._unpack(data)
        if y is None or keras.tree.is_nested(y):
            raise ValueError(
                "`y` must be one tensor of labels, as in batches of (x, y) or (x, y, "
                f"sample_weight). Received: {type(y).__name__}."
            )
        x = pad_ragged(given, self.body)
        hidden = self(x, training=training, logits=False)
        batch = self._untracked.batches.read(given, y, sample_weight, hidden, training)
        loss = functools.partial(self.head.loss, batch.labels, batch.hidden, **batch.options)
        flags = [batch.bad]
        likely = self.likely(x) if training and self.likely is not None else None
        # An override of `loss` may do anything with the tokens' losses.
        is_plain = type(self.head).loss is SampledSoftmax.loss
        standings: list[Standing] = []
        estimates: list[Estimate] = []
        reduction: Unreduced = Observed(MODEL_NAMES, summed=is_plain, tell=estimates.append)

        def exact_losses(picked: tf.Tensor) -> tuple[tf.Tensor, Tokens]:
            budget = {"max_tokens": PROBED_TOKENS} if tokens.runtime.compiled else {}
            unreduced = Unreduced(MODEL_NAMES)
            return loss(training=False, weights=picked, likely=None, reduction=unreduced, **budget)

        def rank(tokens: Tokens, projection: Projection, penalties: Penalties) -> tf.Tensor:
            left_out = left_out_ids(self.seen, x, self.body, self.head)
            losses, standing = losses_and_standing(tokens, projection, penalties, left_out)
            flags.append(tf.reduce_any(standing.bad & tokens.real_labels()))
            if self.seen is not None:
                flags.append(check_seen(standing.missed, tokens))
            standings.append(standing)
            return losses

        if not training and self._untracked.metrics.need_ranks:
            reduction = Inspected(MODEL_NAMES, exact_losses=rank)
        by_class = self._untracked.class_weights.options() if training else {}
        losses, tokens = loss(training=training, likely=likely, reduction=reduction, **by_class)
        if tokens.runtime.compiled:  # An override of the head may hide a guard in a function.
            fail_if(tokens.any_invalid(), _UNEXPLAINED)
        mean = reduce(losses, tokens, "mean")
        objective, divergence = mean, None
        if teacher is not None and (distilling := self._untracked.distilling) is not None:
            divergence = distilling.divergence(self.head, teacher, batch, by_class)
            objective = distilling.mixed(mean, divergence)
        added = [tf.reduce_sum(tf.cast(term, mean.dtype)) for term in self.losses]
        estimate = estimates[-1] if estimates and training else None
        if estimate is not None and not is_plain:
            estimate = estimate._replace(cross_entropies=losses)
        standing = standings[-1] if standings else None
        bad = any_fault(*flags)
        return _Scored(
            mean,
            objective,
            divergence,
            added,
            losses,
            tokens,
            standing,
            estimate,
            exact_losses,
            bad,
        )

    def _unpack(self, data: Nested) -> tuple[Nested, Nested, Nested]:
        return keras.utils.unpack_x_y_sample_weight(data)

    def _log(self, scored: _Scored) -> tf.Tensor:
        """Adds this replica's share to the logged loss, and returns its cross-entropy."""
        mean, tokens, training_loss = scored.mean, scored.tokens, self._untracked.training_loss
        if scored.estimate is not None and training_loss is not None:
            found = training_loss.mean(
                scored.estimate, tokens, scored.exact_losses, self.head, self.optimizer.iterations
            )
            mean = tf.where(tf.math.is_finite(mean), found, mean)
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(mean + sum(scored.added), sample_weight=tf.reduce_sum(tokens.weights))
        return mean

    def _unsaved_variables(self) -> dict[str, tf.Variable]:
        parts = {"check": self._untracked.check, "training_loss": self._untracked.training_loss}
        return {name: part.state for name, part in parts.items() if part is not None}

    def to_model(self) -> keras.Model:
        """A plain Keras model with the same logits, which loads without this library.

        For a trainer from `from_model`, it is the model that you converted. Otherwise it is a new
        one, of the body itself and a copy of the head's weights. That copy does not follow further
        training, so call this again afterwards.
        """
        (signature,) = self._serving_signature()
        return plain_model(self.body, self.head, signature)

    def recommender(self, k: int = 10) -> keras.Model:
        """A Keras model from the same inputs to the best `k` next items, for serving.

        It ranks from each row's last real step, leaves out the `seen` ids and the padding, and
        gives `{"ids", "scores"}`, each `[B, k]` and best first. Where the items run out, and for a
        row of nothing but padding, the ids are -1. It shares this model's weights, and has
        `predict`, `save` and `export`. The export needs only TensorFlow.
        """
        self._serving_signature()
        return Recommender(self, k)

    @property
    def _kept_table(self) -> KeptTable:
        return self.head._kept_table

    @property
    def _adapters(self) -> Adapters | None:
        """Keras saves and loads what it finds under a private name last."""
        layers = [layer for layer in parts_of(self) if has_lora(layer)]
        return Adapters(layers) if layers else None

    def _serving_signature(self) -> list[Specs]:
        if not self.built:
            raise ValueError(
                "Only a built model can be exported or converted. Call or fit it first."
            )
        if self._untracked.any_length:
            return serving_signature(self._untracked.inputs, any_length=True)
        return serving_signature(declared_inputs(self.body), any_length=False)

    def get_config(self) -> Config:
        parts = {"body": self.body, "head": self.head, "inputs": self._untracked.inputs}
        parts["any_length"] = self._untracked.any_length
        # Only if set, since the constructor of a subclass need not take them.
        parts |= {name: x for name in ("likely", "seen") if (x := getattr(self, name)) is not None}
        if self._untracked.names_faults:
            parts["check_finite"] = True
        config = super().get_config() | keras.saving.serialize_keras_object(parts)
        config["tuning"] = describe_tuning(self)
        # A subclassed body makes its layers anew, under new names, so the tie is a position.
        tie = self.head.tie_to
        config["tie"] = None if tie is None else embeddings_of(self.body).index(tie)
        config["head"]["config"]["tie_to"] = None
        for name, layer in {"tower": self.head.tower, "seen": self.seen}.items():
            if layer is not None and (shared := find_shared(name, layer, self.body)):
                config[f"shared_by_{name}"] = shared
        return config

    @classmethod
    def from_config(cls, config: Config) -> "SequenceModel":
        config = copy.deepcopy(config)
        inputs, tie = keras.saving.deserialize_keras_object(config.pop("inputs")), config.pop("tie")
        body, any_length = restore(config.pop("body")), config.pop("any_length")
        if inputs is not None and declared_inputs(body) is None:
            body(symbolic(inputs))  # It may make its embedding only now.
        if tie is not None:
            config["head"]["config"]["tie_to"] = embeddings_of(body)[tie]
        for name, owner in {"tower": config["head"]["config"], "seen": config}.items():
            if name in owner:
                shared = config.pop(f"shared_by_{name}", [])
                owner[name] = with_shared(restore(owner[name]), body, shared)
        if "likely" in config:
            config["likely"] = restore(config["likely"])
        head, tuning = restore(config.pop("head")), config.pop("tuning", None)
        upgrade_head(head)
        model = cls(body, head, **config)
        if inputs is not None:
            # A loaded Sequential declares the length that it first saw, and floats.
            model._untracked.any_length = any_length
            model._build_for(inputs)
        if tuning is not None:
            restore_tuning(model, tuning)
        return model

    def set_state_tree(self, state_tree: Config) -> None:
        """As in Keras, which would skip the state of an optimiser that is unbuilt or renumbered."""
        saved = state_tree.get("optimizer_variables")
        if self.compiled and saved:
            if len(keras.tree.flatten(saved)) > len(self.optimizer.variables):
                self._prepare_training()
            names = dict.fromkeys(x.path.split("/")[0] for x in self.optimizer.variables)
            if len(names) == len(saved) and names.keys() != saved.keys():
                renamed = dict(zip(sorted(names), map(saved.get, sorted(saved)), strict=True))
                state_tree = state_tree | {"optimizer_variables": renamed}
        super().set_state_tree(state_tree)

    def get_build_config(self) -> None:
        """`from_config` builds the model."""

    def get_compile_config(self) -> Config:
        config = super().get_compile_config()
        if not config:
            return config
        undecayed = undecayed_positions(self.optimizer, self.trainable_variables)
        return config | self._untracked.metrics.get_config() | {"undecayed": undecayed}

    def compile_from_config(self, config: Config) -> None:
        arguments = keras.saving.deserialize_keras_object(config)
        undecayed = arguments.pop("undecayed", [])
        self.compile(**arguments)
        if self.built and self.optimizer is not None:
            exclude_positions(self.optimizer, self.trainable_variables, undecayed)
            self.optimizer.build(self.trainable_variables)


def _check_not_logits(shape: Shape, head: SampledSoftmax) -> None:
    is_wide = shape[-1] == head.vocab_size >= _LEAST_TELLING_SIZE
    if is_wide and head.tie_to is None and not head._is_as_meant:
        raise ValueError(
            f"`body` must end in states, and not in logits. Received: an output of width "
            f"V={head.vocab_size}. Leave off its last layer, whose place the head takes. If the "
            f"states are that wide, call head.build([None, {head.vocab_size}]) first."
        )
