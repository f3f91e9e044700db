"""Next-item models on large catalogues, with made-up events: `python benchmarks/catalogue.py`."""

import functools
import pathlib
import sys
import tempfile
from collections.abc import Sequence

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags, logging

import sampled_seq_loss
from common.batches import Ids
from measuring import on_tensorflow, peak_memory, timing
from measuring.timing import Contender
from recommending import sasrec
from sampled_seq_loss import SampledSoftmax, SequenceModel

WIDTH, WINDOW, NUM_SAMPLED, K = 64, 20, 1024, 10
ROWS, ATTRIBUTES, ATTRIBUTES_PER_ITEM = 128, 1000, 4
_MEMORY_TITLE = "peak memory at V=10,000,000"


def make_events(vocab_size: int, rows: int) -> Ids:
    """`[rows, WINDOW + 1]` items whose popularity follows Zipf's law."""
    shares = np.random.default_rng(0).uniform(size=[rows, WINDOW + 1])
    return (vocab_size**shares).astype(np.int32)


def make_model(vocab_size: int, tower: bool = False, blocks: int = 2) -> SequenceModel:
    """The example's SASRec. Without blocks, little hides the head's cost."""
    keras.utils.set_random_seed(0)
    if tower:
        shape = [vocab_size, ATTRIBUTES_PER_ITEM]
        attributes = np.random.default_rng(0).integers(ATTRIBUTES, size=shape, dtype=np.int32)
        items = sasrec.ItemTower.of(attributes, vocab_size, WIDTH)
    else:
        items = sasrec.embedding(vocab_size, WIDTH, "items")
    sampler = sampled_seq_loss.UnigramSampler(1 / np.arange(1, vocab_size + 1))
    table = {"tower" if tower else "tie_to": items}
    head = SampledSoftmax(vocab_size, NUM_SAMPLED, sampler=sampler, use_bias=False, **table)
    body = sasrec.make_body(items, WINDOW, blocks, dropout=0.2)
    return SequenceModel(body, head, seen=keras.layers.Identity())


def ranking_metrics() -> list[keras.Metric]:
    return [
        sampled_seq_loss.RecallAtK(K),
        sampled_seq_loss.NDCG(K),
        sampled_seq_loss.MeanReciprocalRank(),
    ]


def training_step(model: SequenceModel) -> Contender:
    optimizer = sampled_seq_loss.RowAdam(sparse_only=["items"])
    model.compile(optimizer, metrics=ranking_metrics(), jit_compile=False)
    model.make_train_function()
    events = make_events(model.head.vocab_size, ROWS * 64)
    batches = iter(
        tf.data.Dataset.from_tensor_slices((events[:, :-1], events[:, 1:])).batch(ROWS).repeat()
    )
    return lambda: float(model.train_function(batches)["loss"])


def steps(sizes: Sequence[int], tower: bool) -> list[Contender]:
    return [training_step(make_model(size, tower)) for size in sizes]


def evaluations(vocab_size: int, rows: int) -> list[Contender]:
    """With the three metrics, and the exact loss alone."""
    model, events = make_model(vocab_size, blocks=0), make_events(vocab_size, rows)

    def contender(metrics: list[keras.Metric]) -> Contender:
        judge = SequenceModel(model.body, model.head, seen=model.seen)
        judge.compile(metrics=metrics, jit_compile=False)
        judge.make_test_function()
        batches = iter(tf.data.Dataset.from_tensors((events[:, :-1], events[:, -1])).repeat())
        return lambda: float(judge.test_function(batches)["loss"])

    return [contender(ranking_metrics()), contender([])]


def servers(vocab_size: int, rows: int) -> list[Contender]:
    """The loaded export, and the same body with a dense product that leaves nothing out."""
    model = make_model(vocab_size, blocks=0)
    histories = tf.constant(make_events(vocab_size, rows)[:, 1:])
    with tempfile.TemporaryDirectory() as folder:
        model.recommender(K).export(folder, verbose=False)
        served = tf.saved_model.load(folder)

    @tf.function(autograph=False)
    def dense(ids: tf.Tensor) -> tf.Tensor:
        logits = tf.matmul(model.body(ids)[:, -1], model.head.embeddings, transpose_b=True)
        return tf.math.top_k(logits, K).indices

    return [lambda: served.serve(histories)["ids"].numpy(), lambda: dense(histories).numpy()]


def train_and_evaluate(vocab_size: int, tower: bool) -> None:
    model = make_model(vocab_size, tower)
    step, events = training_step(model), make_events(vocab_size, 256)
    for _ in range(2):
        for _ in range(10):
            step()
        model.evaluate(events[:, :-1], events[:, -1], batch_size=256, verbose=0)


COMPARISONS: list[on_tensorflow.Comparison] = [
    ("metrics and loss / loss, V=12,000, B=512", 40, lambda: evaluations(12_000, 512)),
    ("metrics and loss / loss, V=1,000,000, B=256", 7, lambda: evaluations(10**6, 256)),
    ("export / dense top_k, V=1,000,000, B=1", 60, lambda: servers(10**6, 1)),
    ("export / dense top_k, V=1,000,000, B=256", 7, lambda: servers(10**6, 256)),
    ("tower step, V=1,000,000 / V=100,000", 100, lambda: steps([10**6, 10**5], tower=True)),
    ("tied step, V=10,000,000 / V=100,000", 100, lambda: steps([10**7, 10**5], tower=False)),
]


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # Each export logs its steps.
    timing.check_only([*(title for title, _, _ in COMPARISONS), _MEMORY_TITLE])
    print(f"{on_tensorflow.describe_machine()}; Keras {keras.__version__}; medians.")
    for tower in (False, True) if timing.is_selected(_MEMORY_TITLE) else ():
        peak = peak_memory.whole_run_mib(functools.partial(train_and_evaluate, 10**7, tower))
        print(f"{_MEMORY_TITLE}, {'tower' if tower else 'tied'}: {peak / 1024:.1f} GiB", flush=True)
    if any(timing.is_selected(title) for title, _, _ in COMPARISONS):
        on_tensorflow.report(COMPARISONS)


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)
