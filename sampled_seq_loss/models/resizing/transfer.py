"""Fills a model of more classes with an old one's weights, and its optimiser with the old state."""

import numpy as np

from sampled_seq_loss.base.private_apis import moving_averages, variables_of
from sampled_seq_loss.models.model import SequenceModel
from sampled_seq_loss.models.model_inputs import embeddings_of
from sampled_seq_loss.models.resizing.copying import final_layer_of
from sampled_seq_loss.optimizers.decay import updating_optimizers
from sampled_seq_loss.optimizers.row_adam import RowAdam, start_rows_now
from sampled_seq_loss.sampling.learned import LearnedUnigramSampler, count_new_classes

# A class with a lower bias was shut out on purpose, and is no example for a new one.
_LEAST_USUAL_BIAS = -1e3


def _grown_axes(old: SequenceModel, new: SequenceModel) -> list[int | None]:
    """For each weight, the axis that has more classes or embeddings. No other may differ."""
    tables = {
        id(x) for layer in embeddings_of(new) for x in layer.weights if x.name == "embeddings"
    }
    sizes = old.head.vocab_size, new.head.vocab_size
    if len(old.weights) != len(new.weights):
        raise ValueError(f"it has {len(new.weights)} weights, and not {len(old.weights)}.")
    axes = []
    for one, other in zip(old.weights, new.weights, strict=True):
        pairs = list(zip(one.shape, other.shape, strict=False))
        changed = [axis for axis, (before, after) in enumerate(pairs) if before != after]
        has_more_rows = id(other) in tables and changed == [0] and one.shape[0] < other.shape[0]
        fits = has_more_rows or [pairs[axis] for axis in changed] in ([], [sizes])
        if one.ndim != other.ndim or not fits:
            raise ValueError(f"{other.path!r} is {other.shape}, where the old one is {one.shape}.")
        axes.append(changed[0] if changed else None)
    return axes


def transfer_weights(old: SequenceModel, new: SequenceModel, keeps_frozen: bool) -> None:
    """A new class gets the mean of the old ones, so its logit is the mean of theirs.

    With `keeps_frozen`, a table that does not train keeps its new rows, such as items' features.
    """
    usual_classes, head = _usual_classes(old), new.head
    tables = [head.embeddings] if head.tower is None else head.tower.trainable_weights
    tables += getattr(final_layer_of(new), "weights", [])
    of_items = {id(x) for part in (new.body, head.tower) for x in getattr(part, "weights", ())}
    for one, other, axis in zip(old.weights, new.weights, _grown_axes(old, new), strict=True):
        other.trainable, values = one.trainable, one.numpy()
        if axis is None:
            other.assign(values)
            continue
        rows, grown = np.moveaxis(values, axis, 0), np.moveaxis(other.numpy(), axis, 0)
        first = len(rows)
        usual = usual_classes if first == len(usual_classes) else np.ones(first, bool)
        grown[:first] = rows
        if keeps_frozen and not other.trainable:
            pass
        elif head.similarity == "cosine" and rows.ndim == 2 and any(other is x for x in tables):
            grown[first:] = _typical_directions(rows, usual, len(grown) - first)
        elif (
            other.trainable
            or any(other is x for x in (*tables, head.bias))
            or not np.array_equal(rows, rows // 1)
        ):
            grown[first:] = _mean(rows, usual)
        elif id(other) in of_items:
            raise ValueError(f"{one.path!r} has whole numbers, such as attributes, for each class.")
        else:
            grown[first:] = 0  # No count yet; and any class may be a likely one.
        other.assign(np.moveaxis(grown, 0, axis))
    if isinstance(head.sampler, LearnedUnigramSampler) and head.vocab_size > old.head.vocab_size:
        count_new_classes(head.sampler, old.head.vocab_size)


def transfer_optimizer(old: SequenceModel, new: SequenceModel) -> None:
    """Both optimisers are built. The new rows have the state of a variable that is new."""
    optimizers = updating_optimizers(new.optimizer)
    for inner in optimizers:
        for variable, average in moving_averages(inner):
            average.assign(variable)
    for one, other in zip(old.optimizer.variables, new.optimizer.variables, strict=True):
        values = np.array(other.numpy())
        values[tuple(map(slice, one.shape))] = one.numpy()
        other.assign(values)
    pairs = zip(old.trainable_variables, new.trainable_variables, strict=True)
    old_rows = {id(other): one.shape[0] for one, other in pairs if one.shape[:1] != other.shape[:1]}
    for inner in optimizers:
        for variable in variables_of(inner) if isinstance(inner, RowAdam) else ():
            if id(variable) in old_rows:
                start_rows_now(inner, variable, old_rows[id(variable)])


def _usual_classes(model: SequenceModel) -> np.ndarray:
    head = model.head
    usual = np.ones(head.vocab_size, bool)
    usual[list(head.exclude or ())] = False
    if head.bias is not None:
        usual &= head.bias.numpy() > _LEAST_USUAL_BIAS
    return usual if usual.any() else ~usual


def _mean(rows: np.ndarray, usual: np.ndarray) -> np.ndarray:
    return rows.mean(0, np.float64, where=usual.reshape(-1, *[1] * (rows.ndim - 1)))


def _typical_directions(rows: np.ndarray, usual: np.ndarray, count: int) -> np.ndarray:
    """Rows as near to the mean direction as the old ones are on average, and otherwise random.

    A cosine would stretch the mean itself to full length, which favours it.
    """
    rows = rows.astype(np.float32, copy=False)
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    mean = _mean(rows / lengths, usual)
    noise = np.random.default_rng(len(rows)).standard_normal([count, len(mean)])
    noise -= np.outer(noise @ mean, mean) / max(mean @ mean, 1e-24)
    noise /= np.maximum(np.linalg.norm(noise, axis=1, keepdims=True), 1e-12)
    return (mean + noise * np.sqrt(max(1 - mean @ mean, 0))) * _mean(lengths, usual)
