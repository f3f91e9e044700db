"""Time and BLEU with and without a shortlist: `python benchmarks/decoding.py --train=FILE`.

It takes the flags of `examples/translate.py`, and trains or resumes as that does.
"""

import functools
import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

from absl import flags

import translate
from launching import command_line
from measuring import on_tensorflow, timing
from text_data.batching import Ids


def main() -> None:
    data = translate.read_data()
    model, batches = translate.resume_and_train(data), data.source_batches()
    contenders = {"all words": False, "shortlist": True}
    functions = [
        translate.make_translate(model, data, shortlist) for shortlist in contenders.values()
    ]
    for function in functions:
        function(batches[0])
    outputs: list[list[Ids]] = [[], []]

    def translate_next(i: int) -> None:
        outputs[i].append(functions[i](batches[len(outputs[i])]).numpy())

    steps = [functools.partial(translate_next, i) for i in range(2)]
    seconds = [sum(times) / 1000 for times in timing.take_turns(steps, len(batches))]
    print(f"{on_tensorflow.describe_machine()}; {len(data.valid):,} sentences")
    for name, ids, spent in zip(contenders, outputs, seconds, strict=True):
        bleu = data.bleu(data.as_text(ids))
        print(f"{name:12}BLEU {bleu:6.2f}{spent:8.1f} s{seconds[0] / spent:7.2f}x")


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    command_line.run(main)
