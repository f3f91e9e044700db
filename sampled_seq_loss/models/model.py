"""A Keras model that trains with the sampled loss and evaluates with the exact one."""

import copy
import types
import warnings
from typing import Any

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import require_bool, reworded
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, restore, serializable
from sampled_seq_loss.base.merging import merge_on_first_replica, merge_rows
from sampled_seq_loss.base.private_apis import ModelHooks, in_xla, keras_mask, layers_of
from sampled_seq_loss.base.replicas import call_unless, logs_of_all_replicas, share_of_replica
from sampled_seq_loss.batch.budget import SURPLUS, RaiseOnSurplus
from sampled_seq_loss.batch.packing import PADDING_ADVICE, Tokens
from sampled_seq_loss.batch.padding import from_sample_weight
from sampled_seq_loss.batch.reduction import UNREDUCED, reduce
from sampled_seq_loss.batch.sequences import is_ragged
from sampled_seq_loss.models.evaluation import TokenMetrics
from sampled_seq_loss.models.head import SampledSoftmax
from sampled_seq_loss.models.model_inputs import (
    declared_inputs,
    pad_ragged,
    serving_signature,
    symbolic,
)
from sampled_seq_loss.models.recording import Recording
from sampled_seq_loss.models.step_check import Step, StepCheck
from sampled_seq_loss.optimizers.loss_scaling import RowLossScaleOptimizer
from sampled_seq_loss.optimizers.row_adam import RowAdam

_WORDING = {
    PADDING_ADVICE: "If that is padding, set the head's `ignore_class`, or `sample_weight`.",
    "`labels`": "`y`",
    "`hidden`": "the body's output",
    "`weights`": "`sample_weight`",
    ' For weights of both signs use "mean_nonzero".': "",
}


@serializable
class SequenceModel(ModelHooks, keras.Model):
    """A body and a `SampledSoftmax` head, for `compile`, `fit`, `evaluate` and `predict`.

    `fit` samples, and logs only that loss. `evaluate` and validation give the exact loss and the
    metrics, as means over the real tokens of all batches. `predict` and calls give logits.

    Args:
        body: A Keras layer or model from the inputs to `[B, T, H]` states, or to `[B, H]` for one
            label a sequence. Ragged inputs reach it padded with zeros, unless it has a
            `keras.Input` with `ragged=True`. A Keras mask on its output marks padding.
        head: The `SampledSoftmax`. If it is tied, then to an embedding of `body`.
        likely: A Keras layer or model from the same inputs to the `likely` ids of
            `sampled_softmax_loss`. It runs in training only.
        check_finite: Whether `fit` stops at the first NaN or infinity in the loss or a gradient,
            before the update, with an error that says where it arose.
        **kwargs: Those of `keras.Model`, such as `name`.

    >>> from sampled_seq_loss import Perplexity
    >>> embed = keras.layers.Embedding(1000, 8, mask_zero=True)
    >>> body = keras.Sequential([keras.Input([None], dtype="int32"), embed])
    >>> model = SequenceModel(body, SampledSoftmax(1000, num_sampled=64, tie_to=embed))
    >>> model.compile("adam", metrics=[Perplexity()], run_eagerly=True)
    >>> x, y = tf.constant([[1, 7, 0]]), tf.constant([[7, 2, 0]])
    >>> sorted(model.fit(x, y, validation_data=(x, y), verbose=0).history)
    ['loss', 'val_loss', 'val_perplexity']
    """

    optimizer: Any
    train_function: Any
    test_function: Any

    def __init__(
        self,
        body: keras.Layer,
        head: SampledSoftmax,
        *,
        likely: keras.Layer | None = None,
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
        if likely is not None and not isinstance(likely, keras.Layer):
            raise TypeError(
                "`likely` must be a Keras layer or model from the inputs to ids. "
                f"Received: a {type(likely).__name__}."
            )
        if head.tie_to is not None and head.tie_to not in _embeddings_of(body):
            raise ValueError(
                "The head's `tie_to` must be a layer of `body`, which trains and saves it. "
                f"Received: {head.tie_to.name!r}, which is not in {body.name!r}."
            )
        self.body, self.head, self.likely, self.supports_masking = body, head, likely, True
        # In a plain object, which Keras neither tracks nor locks when the model is built.
        self._untracked = types.SimpleNamespace(
            inputs=None, any_length=declared_inputs(body) is None, metrics=TokenMetrics(None, None)
        )
        self._untracked.check = StepCheck(self.distribute_strategy) if check_finite else None
        # A built model takes no more layers or metrics, which a subclass may be about to add.
        if declared_inputs(body) is not None and type(self) is SequenceModel:
            self.build(None)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = pad_ragged(inputs, self.body)
        if not self.built:
            self._build_for(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def _build_for(self, inputs: Any) -> None:
        stateful = any(getattr(layer, "stateful", False) for layer in layers_of(self.body))
        self._untracked.inputs = symbolic(pad_ragged(inputs, self.body), keep_batch_size=stateful)
        with tf.init_scope():
            self.build(None)

    def build(self, input_shape: Any) -> None:
        """Creates the variables. If the body has no `keras.Input`, shapes are those of ids."""
        if self.built:
            return
        if not self._untracked.any_length:
            self._untracked.inputs = symbolic(declared_inputs(self.body))
        elif self._untracked.inputs is None:
            self._untracked.inputs = keras.tree.map_shape_structure(
                lambda shape: keras.KerasTensor(shape, "int32"), input_shape
            )
        _pass_masks_on(self.body)
        outputs = keras.tree.flatten(self.body(symbolic(self._untracked.inputs)))
        _pass_masks_on(self.body)  # Now for the layers that the call made.
        if len(outputs) != 1:
            raise ValueError(f"`body` must have one output, [B, T, H]. Received: {len(outputs)}.")
        if self.likely is not None:
            self.likely(symbolic(self._untracked.inputs))
        with reworded(_WORDING):
            self.head.build(outputs[0].shape)

    def call(self, inputs: Any, training: bool | None = None, logits: bool = True) -> Any:
        """The logits; with `logits=False`, the body's states."""
        (hidden,) = keras.tree.flatten(self.body(inputs, training=training))
        return self.head(hidden) if logits else hidden

    def compute_mask(self, inputs: Any, mask: Any) -> None:
        """Adds no mask to the one that the body leaves."""

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: None = None,
        loss_weights: None = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As for `keras.Model`, without `loss`. Metrics see each real token's id and logits."""
        if loss is not None or loss_weights is not None:
            raise ValueError(
                "SequenceModel takes its loss from its head, so `loss` and `loss_weights` must be "
                f"None; for further terms use `add_loss`. Received: {loss!r} and {loss_weights!r}."
            )
        with self.distribute_strategy.scope():
            token_metrics = TokenMetrics(metrics, weighted_metrics)
        given = keras.optimizers.get(optimizer)
        super().compile(given, None, None, None, None, *args, **kwargs)
        if self.optimizer is not given:  # Keras added its own loss scaling.
            self.optimizer = RowLossScaleOptimizer(given, name=self.optimizer.name)
        self._untracked.metrics = token_metrics

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [*super().metrics, *self._untracked.metrics.for_keras]

    def fit(self, *args: Any, class_weight: None = None, **kwargs: Any) -> Any:
        """As for `keras.Model`, without `class_weight`."""
        _refuse_class_weight(class_weight)
        if isinstance(self.distribute_strategy, tf.distribute.ParameterServerStrategy):
            raise NotImplementedError(
                "Keras's `fit` does not run under ParameterServerStrategy. Call "
                "sampled_softmax_loss in a step that a ClusterCoordinator schedules."
            )
        return super().fit(*args, **kwargs)

    def train_on_batch(self, *args: Any, class_weight: None = None, **kwargs: Any) -> Any:
        """As for `keras.Model`, without `class_weight`."""
        _refuse_class_weight(class_weight)
        return super().train_on_batch(*args, **kwargs)

    def train_step(self, data: Any) -> dict[str, Any]:
        check, x = self._untracked.check, keras.utils.unpack_x_y_sample_weight(data)[0]
        if not self.built:
            self._build_for(x)
        recording = Recording(layers_of(self.body) if check else [])
        with tf.GradientTape() as tape, recording.running():
            mean, added, losses, tokens = self._score(data, training=True)
            loss = mean * share_of_replica(tf.reduce_sum(tokens.weights))
            if added:
                # Keras's added terms are means over sequences, or the same on every replica.
                loss += sum(added) * share_of_replica(tf.cast(tokens.batch_size, mean.dtype))
            loss = self.optimizer.scale_loss(loss)
        variables, logs = self.trainable_weights, _surplus_log(tokens)
        gradients, of_outputs = tape.gradient(loss, [variables, recording.outputs])
        reasons = [logs[SURPLUS] > 0] if logs else []
        if check:
            step = Step(x, recording, losses, tokens, added, gradients, of_outputs)
            reasons.append(check.inspect(self, step))

        def update(gradients: list[Any]) -> None:
            self.optimizer.apply(_merge_for(self.optimizer, gradients), variables)

        if reasons:  # The error comes after the step, which must leave the weights as they were.
            call_unless(tf.reduce_any(reasons), update, gradients)
        else:
            update(gradients)
        return logs_of_all_replicas(super().metrics) | logs

    def test_step(self, data: Any) -> dict[str, Any]:
        _, _, losses, tokens = self._score(data, training=False)
        self._untracked.metrics.update(losses, tokens, self.head.vocab_size, self.head)
        return logs_of_all_replicas(self.metrics) | _surplus_log(tokens)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(True)
            self.train_function = self._raising(self.train_function)
            if self._untracked.check:
                self.train_function = self._untracked.check.raising(self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            super().make_test_function(True)
            self.test_function = self._raising(self.test_function)

    def _raising(self, function: Any) -> Any:
        limit = self.head.max_tokens
        return function if limit is None else RaiseOnSurplus(function, limit)

    def _score(self, data: Any, training: bool) -> tuple[tf.Tensor, list[Any], tf.Tensor, Tokens]:
        """Logs this replica's loss. Returns its mean, added terms, `[N]` losses and tokens."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if y is None or keras.tree.is_nested(y):
            raise ValueError(
                "`y` must be one tensor of labels, as in batches of (x, y) or (x, y, "
                f"sample_weight). Received: {type(y).__name__}."
            )
        hidden = self(x, training=training, logits=False)
        _warn_of_lost_time_axis(x, y, hidden)
        likely = None
        if training and self.likely is not None:
            likely = self.likely(pad_ragged(x, self.body))
        with reworded(_WORDING):
            weights = from_sample_weight(sample_weight)
            by_step = weights is not None and weights.shape[1:].as_list() not in ([], [1])
            if not by_step and self.head.ignore_class is None and not is_ragged(y):
                _warn_of_lost_mask(self.body, hidden)
            losses, tokens = self.head.loss(
                y, hidden, training=training, weights=weights, likely=likely, reduction=UNREDUCED
            )
            mean = reduce(losses, tokens, "mean", None)
        added = [tf.reduce_sum(tf.cast(term, mean.dtype)) for term in self.losses]
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(mean + sum(added), sample_weight=tf.reduce_sum(tokens.weights))
        return mean, added, losses, tokens

    def save(self, *args: Any, **kwargs: Any) -> Any:
        """As for `keras.Model`."""
        # Keras empties the old file before it finds out that, say, a sampler has no config.
        keras.saving.serialize_keras_object(self)
        return super().save(*args, **kwargs)

    def export(self, filepath: Any, *args: Any, input_signature: Any = None, **kwargs: Any) -> Any:
        """As for `keras.Model`. The default signature has the inputs' types, and any length."""
        signature = self._serving_signature() if input_signature is None else input_signature
        return super().export(filepath, *args, input_signature=signature, **kwargs)

    def _serving_signature(self) -> list[Any]:
        if not self.built:
            raise ValueError("Only a built model can be exported. Call or fit it first.")
        if self._untracked.any_length:
            return serving_signature(self._untracked.inputs, any_length=True)
        return serving_signature(declared_inputs(self.body), any_length=False)

    def get_config(self) -> dict[str, Any]:
        parts = {"body": self.body, "head": self.head, "inputs": self._untracked.inputs}
        parts["any_length"] = self._untracked.any_length
        # Only if set, since the constructor of a subclass need not take them.
        if self.likely is not None:
            parts["likely"] = self.likely
        if self._untracked.check:
            parts["check_finite"] = True
        config = super().get_config() | keras.saving.serialize_keras_object(parts)
        # A subclassed body makes its layers anew, under new names, so the tie is a position.
        tie = self.head.tie_to
        config["tie"] = None if tie is None else _embeddings_of(self.body).index(tie)
        config["head"]["config"]["tie_to"] = None
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SequenceModel":
        config = copy.deepcopy(config)
        inputs, tie = keras.saving.deserialize_keras_object(config.pop("inputs")), config.pop("tie")
        body, any_length = restore(config.pop("body")), config.pop("any_length")
        if inputs is not None and declared_inputs(body) is None:
            body(symbolic(inputs))  # It may make its embedding only now.
        if tie is not None:
            config["head"]["config"]["tie_to"] = _embeddings_of(body)[tie]
        if "likely" in config:
            config["likely"] = restore(config["likely"])
        model = cls(body, restore(config.pop("head")), **config)
        if inputs is not None:
            # A loaded Sequential declares the length that it first saw, and floats.
            model._untracked.any_length = any_length
            model._build_for(inputs)
        return model

    def get_build_config(self) -> None:
        """`from_config` builds the model."""

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        return config and config | self._untracked.metrics.get_config()

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)


def _embeddings_of(body: keras.Layer) -> list[keras.layers.Embedding]:
    return [layer for layer in layers_of(body) if isinstance(layer, keras.layers.Embedding)]


def _pass_masks_on(body: keras.Layer) -> None:
    """In Keras 3.16 these layers compute their output's mask, but a flag has it thrown away."""
    kinds = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed
    for layer in layers_of(body):
        if isinstance(layer, kinds):
            layer.supports_masking = True


def _warn_of_lost_mask(body: keras.Layer, hidden: Any) -> None:
    unmarked = len(hidden.shape) == 3 and keras_mask(hidden) is None and not is_ragged(hidden)
    if unmarked and any(layer.mask_zero for layer in _embeddings_of(body)):
        warnings.warn(
            "The body has an Embedding with mask_zero=True, but no mask reaches its output, so "
            "padding in `y` counts in the loss. Give the head ignore_class=0; or, if `y` has no "
            "padding, ignore_class=-1.",
            stacklevel=2,
        )


def _warn_of_lost_time_axis(x: Any, y: Any, hidden: Any) -> None:
    if len(hidden.shape) != 2 or len(y.shape) != 2 or y.shape[1] == 1:
        return
    shapes = [tuple(part.shape) for part in keras.tree.flatten(x) if part is not None]
    if any(shape[1:2] == (y.shape[1],) for shape in shapes):
        warnings.warn(
            f"The body gives one state a sequence, so each row of `y`, {y.shape}, is read as "
            "several true classes of that state. For a label at each step, give the recurrent "
            "layer return_sequences=True.",
            stacklevel=2,
        )


def _surplus_log(tokens: Tokens) -> dict[str, Any]:
    return {SURPLUS: tokens.surplus} if in_xla() and tokens.surplus is not None else {}


def _merge_for(optimizer: keras.optimizers.Optimizer, gradients: list[Any]) -> list[Any]:
    """The gradients in the form from which `optimizer` makes the update of one dense batch."""
    if isinstance(optimizer, RowLossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    if isinstance(optimizer, RowAdam):
        return gradients
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    if clips or isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return merge_on_first_replica(gradients)
    return merge_rows(gradients)


def _refuse_class_weight(class_weight: Any) -> None:
    if class_weight is not None:
        raise ValueError(
            "`class_weight` must be None: Keras would read [B, T] ids as one-hot rows. Pass "
            f"sample_weight=weights[y]. Received: a {type(class_weight).__name__}."
        )
