"""The shapes at which `gpu.py` runs its programs, and their inputs."""

import dataclasses
import functools

import ml_dtypes
import numpy as np


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes of a batch, a table and a sample."""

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
    """A program at one shape."""

    program: str  # "sampled", "guided", "exact", "dense" or "matmuls"
    shape: Shape

    @property
    def file_name(self) -> str:
        return f"{self.program} {self.shape}.mlir".replace(" ", "_").replace("=", "")

    @property
    def is_sparse(self) -> bool:
        """Whether it draws a sample, and gives the gradients of those rows alone."""
        return self.program in ("sampled", "guided")

    @property
    def input_names(self) -> list[str]:
        if self.program == "matmuls":
            return ["queries", "rows"]
        names = ["labels", "weights", "hidden", "table", "bias"]
        return [*names, "seed"] if self.is_sparse else names

    @property
    def layouts(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of each input."""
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
