"""The translation example's Transformer on batches by tokens, and on random batches of rows.

python benchmarks/token_batches.py --train=FILE
"""

import pathlib
import sys
from collections.abc import Sequence

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import keras
import numpy as np
from absl import flags

import sampled_seq_loss
import translate
from common import batches as batching
from common import options, program
from common.batches import Batch
from contest.bitext import Bitext
from measuring import on_tensorflow, timing
from measuring.timing import Contender
from translating.pairs import Pairs

_STEPS_PER_TURN, _STEPS = 2, 60
_WARM_UP = _STEPS_PER_TURN


def make_step(model: keras.Model, batches: Sequence[Batch]) -> Contender:
    """A call takes the next `_STEPS_PER_TURN` steps, through the function that `fit` calls."""
    remaining = iter(batching.as_dataset(batches))
    return lambda: float(model.train_function(remaining)["loss"])


def main() -> None:
    train = Pairs(options.TRAIN.value)
    settings = translate.choose({}, train)
    data = Bitext(train, [], translate.splitter_of(settings))
    order = np.random.default_rng(0).permutation(len(data.train))
    rows = np.array_split(order, max(len(order) // options.BATCH_SIZE.value, 1))
    epochs = {
        "random rows": [batching.pad([data.train[i] for i in picks]) for picks in rows],
        "batch_by_tokens": batching.by_tokens(data.train, options.MAX_TOKENS.value, 0),
    }
    count = min(_WARM_UP + timing.scaled(_STEPS), *map(len, epochs.values()))
    count -= count % _STEPS_PER_TURN
    model = translate.make_model(settings, data.source, data.target)
    optimizer = sampled_seq_loss.RowAdam(translate.WarmUp(), global_clipnorm=1.0)
    model.compile(optimizer, steps_per_execution=_STEPS_PER_TURN, jit_compile=False)
    model.make_train_function()
    steps = [make_step(model, batches[:count]) for batches in epochs.values()]
    seconds = np.array(timing.take_turns(steps, count // _STEPS_PER_TURN))[:, 1:].sum(1) / 1000

    print(f"{on_tensorflow.describe_machine()}; V={len(data.target):,}")
    print(f"{'':18}{'real':>6}{'shapes':>8}{'tokens a step':>15}{'tokens/s':>10}")
    for (name, batches), spent in zip(epochs.items(), seconds, strict=True):
        grids = [ids for batch in batches for ids in batch]
        real = sum(map(np.count_nonzero, grids)) / sum(ids.size for ids in grids)
        shapes = len({tuple(ids.shape for ids in batch) for batch in batches})
        tokens = [np.count_nonzero(target[:, 1:]) for _, target in batches[_WARM_UP:count]]
        print(f"{name:18}{real:6.0%}{shapes:8}{np.mean(tokens):15,.0f}{sum(tokens) / spent:10,.0f}")


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    program.run(main)
