"""Times what a model pays beside its loss: `python benchmarks/overheads.py`.

That is `RowAdam` on a body's many dense variables, and `batch_by_tokens`.
"""

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import sampled_seq_loss as seq
from measuring import on_tensorflow, timing
from measuring.on_tensorflow import Comparison
from measuring.timing import Contender

OPTIMIZERS = seq.RowAdam, keras.optimizers.Adam
# With these pairs, both kinds of batch have about as many rows.
NUM_PAIRS, BATCH_SIZE, MAX_TOKENS = 160_000, 128, 1792


def tracer(
    kind: type[keras.Optimizer], width: int, layers: int = 100, xla: bool = False
) -> Callable[[], Contender]:
    """Each call traces a new step for `layers` kernels and as many biases."""
    shapes = [[width, width], [width]] * layers
    variables = [keras.Variable(np.ones(shape, np.float32)) for shape in shapes]
    optimizer, gradients = kind(), [tf.random.normal(shape, seed=0) for shape in shapes]
    optimizer.build(variables)

    def trace() -> Contender:
        step = tf.function(lambda x: optimizer.apply(x), autograph=False, jit_compile=xla)
        return functools.partial(step.get_concrete_function(gradients), gradients)

    return trace


def steps(width: int, layers: int = 100, xla: bool = False) -> list[Contender]:
    return [tracer(kind, width, layers, xla)() for kind in OPTIMIZERS]


def pairs(count: int, cached: bool) -> tf.data.Dataset:
    """Sentences of about ten ids: as the rows of ragged tensors, or dense and in memory."""
    lengths = np.clip(np.random.default_rng(0).lognormal(2.2, 0.4, [2, count]), 1, 100).astype(int)
    sides = [tf.RaggedTensor.from_row_lengths(np.ones(x.sum(), np.int32), x) for x in lengths]
    rows = tf.data.Dataset.from_tensor_slices(tuple(sides))
    return rows.map(lambda *pair: pair).cache() if cached else rows


def epochs(count: int, cached: bool) -> list[Contender]:
    """An epoch of our batches, and one of plain ones. Each gives the number of its rows."""
    rows = pairs(count, cached)
    dense = rows if cached else rows.map(lambda *pair: pair)
    both = seq.batch_by_tokens(rows, MAX_TOKENS), dense.padded_batch(BATCH_SIZE)
    return [functools.partial(lambda x: sum(len(ids) for ids, _ in x), x) for x in both]


def comparisons() -> Iterator[Comparison]:
    yield "RowAdam / Adam, tracing", 2, lambda: [tracer(kind, 256) for kind in OPTIMIZERS]
    for width, xla in ((256, False), (64, False), (256, True)):
        title = f"RowAdam / Adam, step, width {width}{', XLA' if xla else ''}"
        yield title, 50, functools.partial(steps, width, xla=xla)
    for title, cached in {"ragged rows": False, "cached rows": True}.items():
        yield (
            f"batch_by_tokens / padded_batch, {title}",
            3,
            functools.partial(epochs, NUM_PAIRS, cached),
        )


def main(_: list[str]) -> None:
    print(f"{on_tensorflow.describe_machine()}; Keras {keras.__version__}")
    on_tensorflow.report(comparisons())


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
