"""The shapes and inputs of `gpu.py`, and the float64 results that its programs must give."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

# A check weights only this many tokens, and compares this many rows besides their labels.
_CHECKED_TOKENS, _CHECKED_ROWS = 64, 512
_CHUNK_ROWS = 2**14


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab_size: int
    hidden_size: int
    num_sampled: int = 8192
    batch_size: int = 64
    num_steps: int = 128

    def __str__(self) -> str:
        tokens = self.batch_size * self.num_steps
        return f"N={tokens} H={self.hidden_size} V={self.vocab_size} S={self.num_sampled}"


@dataclasses.dataclass(frozen=True)
class Case:
    program: str  # "sampled", "exact", "dense" or "matmuls"
    shape: Shape

    @property
    def file_name(self) -> str:
        return f"{self.program} {self.shape}.mlir".replace(" ", "_").replace("=", "")

    @property
    def input_names(self) -> list[str]:
        if self.program == "matmuls":
            return ["queries", "rows"]
        names = ["labels", "weights", "hidden", "table", "bias"]
        return [*names, "seed"] if self.program == "sampled" else names

    @property
    def layouts(self) -> list[tuple[tuple[int, ...], str]]:
        return [_layouts(self.shape)[name] for name in self.input_names]


def _layouts(shape: Shape) -> dict[str, tuple[tuple[int, ...], str]]:
    grid, width = (shape.batch_size, shape.num_steps), shape.hidden_size
    return {
        "labels": (grid, "int32"),
        "weights": (grid, "float32"),
        "hidden": ((*grid, width), "bfloat16"),
        "table": ((shape.vocab_size, width), "bfloat16"),
        "bias": ((shape.vocab_size,), "bfloat16"),
        "seed": ((2,), "int32"),
        "queries": ((grid[0] * grid[1], width), "bfloat16"),
        "rows": ((shape.num_sampled, width), "bfloat16"),
    }


@functools.lru_cache(maxsize=1)
def make_inputs(shape: Shape) -> dict[str, np.ndarray]:
    """Zipfian labels without padding, and logits of about unit size."""
    rng, sizes = np.random.default_rng(0), {k: size for k, (size, _) in _layouts(shape).items()}

    def normal(name: str, scale: float = 1.0) -> np.ndarray:
        return (rng.standard_normal(sizes[name], np.float32) * scale).astype(ml_dtypes.bfloat16)

    return {
        "labels": (shape.vocab_size ** rng.random(sizes["labels"])).astype(np.int32),
        "weights": np.ones(sizes["weights"], np.float32),
        "seed": np.array([1, 2], np.int32),
        **{name: normal(name) for name in ("hidden", "bias", "queries")},
        **{name: normal(name, shape.hidden_size**-0.5) for name in ("table", "rows")},
    }


def checked_weights(shape: Shape) -> np.ndarray:
    """Weights for a few tokens all over the batch, which NumPy can afford at any V."""
    rng, weights = np.random.default_rng(1), np.zeros_like(make_inputs(shape)["weights"])
    places = rng.permutation(weights.size)[:_CHECKED_TOKENS]
    weights.flat[places] = rng.uniform(0.5, 2, len(places))
    return weights


def errors(case: Case, results: Sequence[Any]) -> dict[str, float]:
    """The relative error of each result of a loss's program, run with `checked_weights`."""
    inputs, weights = make_inputs(case.shape), checked_weights(case.shape)
    real, results = weights > 0, [np.asarray(result) for result in results]
    labels, hidden = inputs["labels"][real], inputs["hidden"][real].astype(np.float64)
    # Column 0 is each token's label, and the others are its rivals.
    rivals, label_counts, counts = np.arange(case.shape.vocab_size), 1.0, 1.0
    if case.program == "sampled":
        rivals, label_counts, counts = results[-3][0], results[-2][real.ravel()], results[-1][0]
    own = inputs["table"][labels].astype(np.float64)
    chunks = np.array_split(rivals, len(rivals) // _CHUNK_ROWS + 1)
    bias = inputs["bias"].astype(np.float64)
    logits = np.column_stack(
        [(hidden * own).sum(1) + bias[labels] - np.log(label_counts)]
        + [hidden @ inputs["table"][ids].astype(np.float64).T for ids in chunks]
    )
    logits[:, 1:] += np.where(rivals == labels[:, None], -np.inf, bias[rivals] - np.log(counts))
    losses, shares = np.logaddexp.reduce(logits, 1) - logits[:, 0], weights[real] / weights.sum()
    d_logits = np.exp(logits - (logits[:, 0] + losses)[:, None]) * shares[:, None]
    d_own, d_rivals = d_logits[:, 0] - shares, d_logits[:, 1:]

    d_hidden = np.zeros(inputs["hidden"].shape)
    d_hidden[real] = d_own[:, None] * own
    for ids, part in zip(chunks, np.array_split(d_rivals, len(chunks), 1), strict=True):
        d_hidden[real] += part @ inputs["table"][ids].astype(np.float64)
    spread = rivals[np.linspace(0, len(rivals) - 1, _CHECKED_ROWS).astype(int)]
    expected = {"loss": losses @ shares, "hidden": d_hidden}
    actual = {"loss": results[0], "hidden": results[1]}
    for name, rows in {"labels": np.unique(labels), "others": np.setdiff1d(spread, labels)}.items():
        d_columns = _sum_rows(d_rivals.T, rivals, rows) + _sum_rows(np.diag(d_own), labels, rows)
        expected |= {f"table, {name}": d_columns @ hidden, f"bias, {name}": d_columns.sum(1)}
        if case.program == "sampled":
            table, bias = (_sum_rows(results[i], results[i + 1], rows) for i in (2, 4))
        else:
            table, bias = results[2][rows], results[3][rows]
        actual |= {f"table, {name}": table, f"bias, {name}": bias}
    return {
        name: float(np.linalg.norm(actual[name].astype(np.float64) - x) / np.linalg.norm(x))
        for name, x in expected.items()
    }


def _sum_rows(values: np.ndarray, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of the ascending ids in `wanted`, the sum of the `values` that have it."""
    sums, found = np.zeros([len(wanted), *values.shape[1:]]), np.isin(ids, wanted)
    np.add.at(sums, np.searchsorted(wanted, ids[found]), values[found].astype(np.float64))
    return sums
