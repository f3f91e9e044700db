"""The loss and its gradients in float64 NumPy, against which the programs are checked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpu_suite.cases import Case, Shape, make_inputs

# A check weights only this many tokens, and compares this many rows besides their labels.
_CHECKED_TOKENS, _CHECKED_ROWS = 64, 512
_CHUNK_ROWS = 2**14
_ROWS_IN_ORIGIN = 256


def checked_weights(shape: Shape) -> np.ndarray:
    """Weights for a few tokens all over the batch, which NumPy can afford at any V."""
    rng, weights = np.random.default_rng(1), np.zeros_like(make_inputs(shape)["weights"])
    places = rng.permutation(weights.size)[:_CHECKED_TOKENS]
    weights.flat[places] = rng.uniform(0.5, 2, len(places))
    return weights


def errors(case: Case, results: Sequence[np.ndarray]) -> dict[str, float]:
    """The relative error of each result of a loss's program, run with `checked_weights`."""
    softmax = _Softmax(case.shape, _negatives(case, results))
    if case.program == "guided":
        softmax.measure_from_edge(case.shape.num_sampled)
        softmax.keep_only(_sum_rows(results[4], results[5], np.arange(case.shape.vocab_size)))
    expected = {"loss": softmax.loss, "hidden": softmax.hidden_gradient()}
    actual = {"loss": results[0], "hidden": results[1]}
    for name, rows in softmax.rows_to_check().items():
        keys = f"table, {name}", f"bias, {name}"
        expected.update(zip(keys, softmax.row_gradients(rows), strict=True))
        actual.update(zip(keys, _row_gradients(case, results, rows), strict=True))
    return {
        name: float(np.linalg.norm(actual[name].astype(np.float64) - x) / np.linalg.norm(x))
        for name, x in expected.items()
    }


class _Negatives(NamedTuple):
    """The classes that compete with the labels, and the expected counts that correct the logits."""

    ids: np.ndarray
    counts: np.ndarray
    label_counts: np.ndarray  # One for each position of the flattened batch.


def _negatives(case: Case, results: Sequence[np.ndarray]) -> _Negatives:
    """The draw at the end of the sampled program's results, or else every class."""
    if case.program == "sampled":
        ids, label_counts, counts = results[-3:]
        return _Negatives(ids[0], counts[0], label_counts)
    vocab_size, tokens = case.shape.vocab_size, case.shape.batch_size * case.shape.num_steps
    return _Negatives(np.arange(vocab_size), np.ones(vocab_size), np.ones(tokens))


def _row_gradients(case: Case, results: Sequence[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
    """A program's gradients for some rows of the table and of the bias."""
    if case.is_sparse:  # Each is sparse: values, and then their rows.
        return [_sum_rows(results[i], results[i + 1], rows) for i in (2, 4)]
    return [results[2][rows], results[3][rows]]


class _Softmax:
    """The cross-entropy of the checked tokens, each against its label and the negatives."""

    def __init__(self, shape: Shape, negatives: _Negatives) -> None:
        self._inputs, self._negatives = make_inputs(shape), negatives
        weights = checked_weights(shape)
        self._real = weights > 0
        self._labels = self._inputs["labels"][self._real]
        self._hidden = self._inputs["hidden"][self._real].astype(np.float64)

        logits, shares = self._logits(), weights[self._real] / weights.sum()
        normalizers = np.logaddexp.reduce(logits, 1)
        self.loss = (normalizers - logits[:, 0]) @ shares
        d_logits = np.exp(logits - normalizers[:, None]) * shares[:, None]
        self._d_labels, self._d_negatives = d_logits[:, 0] - shares, d_logits[:, 1:]
        self._origin = np.zeros(self._hidden.shape[1])

    def measure_from_edge(self, num_sampled: int) -> None:
        """The guided loss takes the rows from the mean of those just too unlikely to be drawn."""
        squares = np.square(self._d_negatives).sum(0)
        edge = np.argsort(-squares)[: num_sampled + _ROWS_IN_ORIGIN][-_ROWS_IN_ORIGIN:]
        self._origin = self._rows(edge).mean(0)

    def keep_only(self, bias_gradient: np.ndarray) -> None:
        """Weights the classes as a guided draw did, which its gradient of the bias shows."""
        factors = bias_gradient / self._d_negatives.sum(0)
        factors[self._labels] = 1
        self._d_negatives *= factors

    def hidden_gradient(self) -> np.ndarray:
        gradient = np.zeros(self._inputs["hidden"].shape)
        gradient[self._real] = self._d_labels[:, None] * (self._rows(self._labels) - self._origin)
        for columns, rows in self._chunks():
            gradient[self._real] += self._d_negatives[:, columns] @ (rows - self._origin)
        return gradient

    def rows_to_check(self) -> dict[str, np.ndarray]:
        """Two groups, since the labels' large gradients would hide a fault in the others'."""
        ids = self._negatives.ids[self._d_negatives.any(0)]
        spread = ids[np.linspace(0, len(ids) - 1, _CHECKED_ROWS).astype(int)]
        return {"labels": np.unique(self._labels), "others": np.setdiff1d(spread, self._labels)}

    def row_gradients(self, rows: np.ndarray) -> list[np.ndarray]:
        """The gradients for some ascending rows of the table and of the bias."""
        d_logits = _sum_rows(self._d_negatives.T, self._negatives.ids, rows)
        d_logits += _sum_rows(np.diag(self._d_labels), self._labels, rows)
        return [d_logits @ self._hidden, d_logits.sum(1)]

    def _logits(self) -> np.ndarray:
        """Column 0 is each token's label. A negative that equals the label gets -inf."""
        (ids, counts, label_counts), labels = self._negatives, self._labels
        bias = self._inputs["bias"].astype(np.float64)
        of_labels = (self._hidden * self._rows(labels)).sum(1)
        of_labels += bias[labels] - np.log(label_counts[self._real.ravel()])
        of_negatives = np.hstack([self._hidden @ rows.T for _, rows in self._chunks()])
        of_negatives += np.where(ids == labels[:, None], -np.inf, bias[ids] - np.log(counts))
        return np.column_stack([of_labels, of_negatives])

    def _chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The negatives' rows a few at a time, since a whole table in float64 takes gigabytes."""
        for start in range(0, len(self._negatives.ids), _CHUNK_ROWS):
            columns = slice(start, start + _CHUNK_ROWS)
            yield columns, self._rows(self._negatives.ids[columns])

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        return self._inputs["table"][ids].astype(np.float64)


def _sum_rows(values: np.ndarray, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of the ascending ids in `wanted`, the sum of the `values` that have it."""
    sums, found = np.zeros([len(wanted), *values.shape[1:]]), np.isin(ids, wanted)
    np.add.at(sums, np.searchsorted(wanted, ids[found]), values[found].astype(np.float64))
    return sums
