"""The translation example's Transformer on batches by tokens, and on random batches of rows.

python benchmarks/token_batches.py --train=FILE
"""

import pathlib
import sys
from collections.abc import Sequence

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import numpy as np
from absl import flags

from launching import command_line
from measuring import on_tensorflow, timing
from measuring.timing import Contender
from text_data import batching, pairs
from text_data.batching import Batch
from text_data.bitext import Bitext
from text_training import keras_loop, options
from translating import choices
from translating.transformer_loop import TransformerLoop

_WARM_UP, _STEPS = 2, 60


def make_step(loop: TransformerLoop, batches: Sequence[Batch]) -> Contender:
    remaining = iter(list(keras_loop.as_dataset(batches)))
    return lambda: float(loop.model.train_step(next(remaining))["loss"])


def main() -> None:
    train = pairs.read_pairs(options.TRAIN.value)
    splitter = choices.choose_splitter("transformer", {}, train)
    data = Bitext(train, [], splitter, choices.MAX_LENGTH.value)
    order = np.random.default_rng(0).permutation(len(data.train))
    rows = np.array_split(order, max(len(order) // options.BATCH_SIZE.value, 1))
    epochs = {
        "random rows": [batching.pad([data.train[i] for i in picks]) for picks in rows],
        "batch_by_tokens": batching.batches_by_tokens(data.train, options.MAX_TOKENS.value, 0),
    }
    count = min(_WARM_UP + timing.scaled(_STEPS), *map(len, epochs.values()))
    loop = TransformerLoop(data, None)
    steps = [make_step(loop, batches[:count]) for batches in epochs.values()]
    seconds = np.array(timing.take_turns(steps, count))[:, _WARM_UP:].sum(1) / 1000

    print(f"{on_tensorflow.describe_machine()}; V={len(data.languages.target):,}")
    print(f"{'':18}{'real':>6}{'shapes':>8}{'tokens a step':>15}{'tokens/s':>10}")
    for (name, batches), spent in zip(epochs.items(), seconds, strict=True):
        grids = [ids for batch in batches for ids in batch]
        real = sum(map(np.count_nonzero, grids)) / sum(ids.size for ids in grids)
        shapes = len({tuple(ids.shape for ids in batch) for batch in batches})
        tokens = [np.count_nonzero(target[:, 1:]) for _, target in batches[_WARM_UP:count]]
        print(f"{name:18}{real:6.0%}{shapes:8}{np.mean(tokens):15,.0f}{sum(tokens) / spent:10,.0f}")


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    command_line.run(main)
