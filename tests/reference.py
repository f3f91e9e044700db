"""The losses in plain float64 NumPy, one token at a time. Shares no code with the library."""

import numpy as np


def logits(hidden, table, bias, similarity="dot", temperature=1.0, soft_cap=None):
    if similarity == "cosine":
        hidden = hidden / np.linalg.norm(hidden)
        table = table / np.linalg.norm(table, axis=1, keepdims=True)
    z = (table @ hidden + bias) / temperature
    return z if soft_cap is None else soft_cap * np.tanh(z / soft_cap)


def log_sum_exp(values):
    return np.logaddexp.reduce(np.asarray(values, np.float64))


def excluded_in(exclude, row):
    if exclude is None:
        return set()
    return set(exclude[row] if len(exclude) and np.ndim(exclude[0]) else exclude)


def full(
    labels, hidden, table, bias, weights, label_smoothing=0.0, exclude=None, z_loss=0.0, **scoring
):
    """Weighted `[B, T]` losses."""
    losses = np.zeros(labels.shape)
    for row, step in np.argwhere(weights):
        z = logits(hidden[row, step], table, bias, **scoring)
        allowed = sorted(set(range(len(z))) - excluded_in(exclude, row))
        log_probs = z - log_sum_exp(z[allowed])
        losses[row, step] = -(1 - label_smoothing) * log_probs[labels[row, step]]
        if label_smoothing:
            losses[row, step] -= label_smoothing * log_probs[allowed].mean()
        losses[row, step] += z_loss * log_sum_exp(z[allowed]) ** 2
    return losses * weights


def sampled(
    labels,
    hidden,
    table,
    bias,
    weights,
    sampled_values,
    negatives="batch",
    label_smoothing=0.0,
    exclude=None,
    z_loss=0.0,
    **scoring,
):
    """Weighted `[B, T]` losses."""
    ids, label_counts, counts = sampled_values
    losses = np.zeros(labels.shape)
    for row, step in np.argwhere(weights):
        z = logits(hidden[row, step], table, bias, **scoring)
        draw = {"batch": (), "sequence": row, "timestep": step, "token": (row, step)}[negatives]
        label, label_count = labels[row, step], label_counts[row, step]
        live = ~np.isin(ids[draw], [label, *excluded_in(exclude, row)])
        others, inverse_counts = z[ids[draw][live]], 1 / counts[draw][live]
        true = z[label] - np.log(label_count)
        without_label = log_sum_exp(others + np.log(inverse_counts))
        with_label = np.logaddexp(true, without_label)
        losses[row, step] = with_label - true
        if label_smoothing:
            share = np.clip(label_count, 1 / (1 + inverse_counts.sum()), 1)
            log_total = share * with_label + (1 - share) * without_label if live.any() else true
            mean_logit = np.average([z[label], *others], weights=[1, *inverse_counts])
            losses[row, step] += label_smoothing * (log_total - mean_logit - losses[row, step])
        losses[row, step] += z_loss * np.logaddexp(z[label], without_label) ** 2
    return losses * weights


def several(classes, z, ids=None, counts=None, objective="softmax"):
    """One token's loss with the true `classes`, given all logits and each class's count."""
    if ids is None:
        return log_sum_exp(z) - z[classes].mean()
    z = z - np.log(counts)
    if objective == "nce":
        targets = np.r_[np.full(len(classes), 1 / len(classes)), np.zeros(len(ids))]
        return np.sum(np.logaddexp(0, z[np.r_[classes, ids]]) - targets * z[np.r_[classes, ids]])
    return log_sum_exp(z[[*classes, *(i for i in ids if i not in classes)]]) - z[classes].mean()


def gradients(function, *arrays, step=1e-6):
    """Central differences of a scalar function, for every entry of every array."""
    results = [np.zeros_like(array) for array in arrays]
    for array, result in zip(arrays, results, strict=True):
        for index in np.ndindex(array.shape):
            original = array[index]
            array[index] = original + step
            above = function(*arrays)
            array[index] = original - step
            result[index] = (above - function(*arrays)) / (2 * step)
            array[index] = original
    return results
