"""A copy of a trained model with room for more classes."""

import functools

import keras
import numpy as np
import tensorflow as tf

from sampled_seq_loss.base.checks import require_int
from sampled_seq_loss.base.private_apis import learning_rate_of
from sampled_seq_loss.layers.head import SampledSoftmax
from sampled_seq_loss.models.conversion.example_inputs import made_up
from sampled_seq_loss.models.fine_tuning import has_lora
from sampled_seq_loss.models.model import SequenceModel
from sampled_seq_loss.models.model_inputs import embeddings_of, is_stateful
from sampled_seq_loss.models.resizing.copying import by_name, copy_with_size, final_layer_of
from sampled_seq_loss.models.resizing.transfer import (
    transfer_optimizer,
    transfer_weights,
)
from sampled_seq_loss.optimizers.decay import updating_optimizers
from sampled_seq_loss.projection.table import MAX_VOCAB_SIZE

_FAULTS = (TypeError, ValueError, KeyError, NotImplementedError, tf.errors.InvalidArgumentError)
_MOST_SPECIAL_TOKENS = 8


def resize_vocabulary(
    model: SequenceModel, new_size: int, *, into: SequenceModel | None = None
) -> SequenceModel:
    """A compiled copy of `model` with `new_size` classes, that goes on training where it stopped.

    The head grows, and so do the embeddings that have a row for each class, the sampler's counts
    and the optimiser's state. The old classes keep their ids and their logits. A new class starts
    with the mean of the old logits, and with a typical count. `model` stays as it is.

    Args:
        model: A built `SequenceModel`, or a trainer from `from_model`.
        new_size: The new V, which is at least the old one.
        into: A model that you have built like `model`, but with `new_size` classes, to fill in
            place of a copy. It keeps its own sampler and the new rows of its frozen tables, and is
            compiled like `model`. Any of its embeddings may have more rows, after the old ones.
            Pass one to give a tower the new items' attributes, or if a layer has no `get_config`.

    Examples:
        >>> from sampled_seq_loss import SampledSoftmax
        >>> embed = keras.layers.Embedding(1000, 8)
        >>> body = keras.Sequential([keras.Input([None], dtype="int32"), embed])
        >>> model = SequenceModel(body, SampledSoftmax(1000, tie_to=embed))
        >>> resize_vocabulary(model, 1002)(tf.constant([[7, 1001]])).shape.as_list()
        [1, 2, 1002]
    """
    for name, value in {"model": model, "into": model if into is None else into}.items():
        if not isinstance(value, SequenceModel):
            raise TypeError(
                f"`{name}` must be a SequenceModel, as from `from_model`. Received: a "
                f"{type(value).__name__}."
            )
    if not model.built:
        raise ValueError("`model` must be built. Received: one that is not. Call or fit it first.")
    new_size = require_int("new_size", new_size, model.head.vocab_size, MAX_VOCAB_SIZE)
    if new_size > model.head.vocab_size:
        _check_no_lora(model)
    with model.distribute_strategy.scope():
        bigger = _copy(model, new_size) if into is None else _fill(model, new_size, into)
        if model.compiled:
            _compile_alike(model, bigger)
    return bigger


def _check_no_lora(model: SequenceModel) -> None:
    tables = [x for x in embeddings_of(model) if x.input_dim == model.head.vocab_size]
    for layer in [*tables, *filter(None, [final_layer_of(model)])]:
        if has_lora(layer):
            raise ValueError(
                "A table of `model` that grows must not have LoRA, which would leave its new rows "
                f"frozen. Received: {layer.name!r}. Resize the model before `enable_lora`."
            )


def _copy(model: SequenceModel, size: int) -> SequenceModel:
    try:
        bigger = copy_with_size(model, size)
        transfer_weights(model, bigger, keeps_frozen=False)
        _check_new_ids_are_known(model, bigger)
        _check_same_outputs(model, bigger)
    except _FAULTS as error:
        raise ValueError(
            "`model` must be made of layers whose configs say all about the new classes. "
            f"Received: one whose copy failed: {str(error)[-500:]} Build the larger model "
            "yourself, and pass it as `into`."
        ) from error
    return bigger


def _check_new_ids_are_known(model: SequenceModel, bigger: SequenceModel) -> None:
    """A table whose size no config holds stays as it was, and would fail at the first new id."""
    size = model.head.vocab_size
    if bigger.head.vocab_size == size:
        return
    for old, new in zip(embeddings_of(model), embeddings_of(bigger), strict=True):
        # A few more rows are likely the classes and special tokens, in an order that nothing says.
        if size <= old.input_dim == new.input_dim <= size + _MOST_SPECIAL_TOKENS:
            raise ValueError(f"{new.name!r} still has {new.input_dim} rows.")
    if bigger.head.tower is not None:
        bigger.head.tower(tf.constant([bigger.head.vocab_size - 1]))


def _check_same_outputs(model: SequenceModel, bigger: SequenceModel) -> None:
    """Another size in a config may have equalled V by chance, or `into` may be built otherwise."""
    inputs = made_up(model._untracked.inputs, keep_rows=is_stateful(model.body))

    def outputs(one: SequenceModel) -> np.ndarray:
        with keras.StatelessScope():
            rows = [] if one.head.tower is None else [one.head.tower(tf.zeros([1], tf.int32))]
            parts = [one(inputs, training=False, logits=False), *rows]
        return np.concatenate([tf.reshape(tf.cast(x, tf.float64), [-1]) for x in parts])

    try:
        before, again = outputs(model), outputs(model)
    except _FAULTS:  # It takes no made-up inputs.
        return
    is_same = functools.partial(np.allclose, before, rtol=1e-3, atol=1e-4, equal_nan=True)
    if is_same(again) and not is_same(outputs(bigger)):
        raise ValueError("it gives other states for the same inputs.")


def _fill(model: SequenceModel, size: int, into: SequenceModel) -> SequenceModel:
    rule = f"`into` must be a separate model like `model`, with {size} classes. Received: one"
    if into.head.vocab_size != size:
        raise ValueError(f"{rule} with {into.head.vocab_size}.")
    if not into.built:
        into._build_for(model._untracked.inputs)
    if {*map(id, model.weights)} & {*map(id, into.weights)}:
        raise ValueError(f"{rule} that shares its weights.")
    try:
        _check_same_scoring(model.head, into.head)
        transfer_weights(model, into, keeps_frozen=True)
        _check_same_outputs(model, into)
    except ValueError as error:
        raise ValueError(f"{rule} that differs: {error}") from None
    return into


def _check_same_scoring(old: SampledSoftmax, new: SampledSoftmax) -> None:
    for name in ("similarity", "temperature", "soft_cap"):
        if (found := getattr(new, name)) != (wanted := getattr(old, name)):
            raise ValueError(f"its `{name}` is {found!r}, and not {wanted!r}.")


def _compile_alike(model: SequenceModel, bigger: SequenceModel) -> None:
    optimizers = updating_optimizers(model.optimizer)
    parts = [*optimizers, *map(learning_rate_of, optimizers), *model._untracked.metrics.as_given]
    with keras.saving.custom_object_scope(by_name(parts)):
        bigger.compile_from_config(model.get_compile_config())
    if model.optimizer.built:
        transfer_optimizer(model, bigger)
