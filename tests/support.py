"""Small random batches, and ways to run a loss on them."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

import sampled_seq_loss as ssl

MODES = ["eager", "graph", "xla"]
NEGATIVES = ["batch", "sequence", "timestep", "token"]
SEED = np.array([3, 4])

# Pure functions, so that two calls can be compared.
LOSSES = {
    "full": ssl.full_softmax_loss,
    **{
        negatives: functools.partial(
            ssl.sampled_softmax_loss, num_sampled=5, negatives=negatives, seed=SEED
        )
        for negatives in NEGATIVES
    },
}


@dataclasses.dataclass
class Batch:
    labels: np.ndarray
    hidden: np.ndarray
    table: np.ndarray
    bias: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray

    @property
    def inputs(self):
        return self.labels, self.hidden, self.table, self.bias

    @property
    def real(self):
        return self.weights != 0

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


def make_batch(seed=0, lengths=(4, 1, 3), vocab_size=12, hidden_size=3, dtype=np.float64):
    rng = np.random.default_rng(seed)
    lengths = np.array(lengths)
    real = np.arange(lengths.max()) < lengths[:, None]
    return Batch(
        labels=rng.integers(vocab_size, size=real.shape),
        hidden=rng.normal(size=(*real.shape, hidden_size)).astype(dtype),
        table=rng.normal(size=(vocab_size, hidden_size)).astype(dtype),
        bias=rng.normal(size=vocab_size).astype(dtype),
        weights=(rng.uniform(0.5, 2, real.shape) * real).astype(dtype),
        lengths=lengths,
    )


def make_draw(batch, negatives="batch", num_sampled=6, repeats=True, seed=1):
    """`sampled_values` with unequal counts, so that a wrong correction cannot cancel."""
    rng = np.random.default_rng(seed)
    rows, steps = batch.labels.shape
    shape = {"batch": (), "sequence": (rows,), "timestep": (steps,), "token": (rows, steps)}
    ids = np.zeros((*shape[negatives], num_sampled), np.int64)
    for index in np.ndindex(shape[negatives]):
        ids[index] = rng.choice(len(batch.table), num_sampled, replace=repeats)
    counts = rng.uniform(0.05, 1.5, len(batch.table)).astype(batch.table.dtype)
    return ids, counts[batch.labels], counts[ids]


def run(mode, function, *arguments):
    """Calls `function` eagerly, or traced with the first two axes of every argument unknown."""
    arguments = [x if isinstance(x, tf.RaggedTensor) else tf.constant(x) for x in arguments]
    if mode == "eager":
        return function(*arguments)

    def spec(x):
        kept = [-1] if x.dtype.is_floating and x.shape.rank == 3 else []
        shape = [None] * (x.shape.rank - len(kept)) + [x.shape[i] for i in kept]
        if isinstance(x, tf.RaggedTensor):
            return tf.RaggedTensorSpec(shape, x.dtype, ragged_rank=x.ragged_rank)
        return tf.TensorSpec(shape, x.dtype)

    signature = [spec(x) for x in arguments]
    traced = tf.function(
        lambda *xs: function(*xs), signature, autograph=False, jit_compile=mode == "xla"
    )
    return traced(*arguments)


def loss_and_gradients(mode, loss, batch, **options):
    """The loss and the dense gradients of hidden, table and bias. Arrays go in as arguments."""
    table, bias = tf.Variable(batch.table), tf.Variable(batch.bias)
    fed = [name for name in ("weights", "lengths") if options.get(name) is not None]

    def step(labels, hidden, *values):
        with tf.GradientTape() as tape:
            source = hidden.values if isinstance(hidden, tf.RaggedTensor) else hidden
            tape.watch(source)
            value = loss(
                labels, hidden, table, bias, **options | dict(zip(fed, values, strict=True))
            )
        return value, [tf.convert_to_tensor(g) for g in tape.gradient(value, [source, table, bias])]

    value, gradients = run(mode, step, batch.labels, batch.hidden, *(options[name] for name in fed))
    return [value.numpy(), *(gradient.numpy() for gradient in gradients)]


@functools.cache
def mirrored():
    """Just one: the collective ops of a second would clash with those of the first."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def assert_all_close(actual, expected, tolerance=1e-9):
    for one, other in zip(actual, expected, strict=True):
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(
            np.asarray(one, np.float64), other, rtol=tolerance, atol=tolerance, equal_nan=False
        )
