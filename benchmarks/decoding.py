"""Time and BLEU with and without a shortlist: `python benchmarks/decoding.py --train=FILE`.

It takes the flags of `examples/translate.py`, and trains or resumes as that does.
"""

import dataclasses
import functools
import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import sacrebleu
from absl import flags

import translate
from common import options, program
from measuring import on_tensorflow, timing
from translating.pairs import Pairs

_SENTENCES_PER_TURN = 64


def main() -> None:
    flags.FLAGS["shortlist"].present = 1
    valid = list(translate.pairs_of(options.VALID, translate.VALID_TARGET))
    pairs = Pairs(options.TRAIN.value, translate.TRAIN_TARGET.value)
    limited, valid = translate.train(pairs, valid)
    translators = [dataclasses.replace(limited, lexicon=None), limited]
    by_length = sorted(valid, key=lambda pair: len(limited.splitter.split(pair[0].text)))
    sources, references = zip(*by_length, strict=True)
    for translator in translators:
        translator.translate(sources[:1])
    outputs: list[list[str]] = [[], []]

    def translate_next(i: int) -> None:
        outputs[i] += translators[i].translate(sources[len(outputs[i]) :][:_SENTENCES_PER_TURN])

    steps = [functools.partial(translate_next, i) for i in range(2)]
    turns = -(-len(sources) // _SENTENCES_PER_TURN)
    seconds = [sum(times) / 1000 for times in timing.take_turns(steps, turns)]
    print(f"{on_tensorflow.describe_machine()}; {len(sources):,} sentences")
    for name, texts, spent in zip(["all words", "shortlist"], outputs, seconds, strict=True):
        bleu = sacrebleu.corpus_bleu(texts, [[x.text for x in references]], force=True).score
        print(f"{name:12}BLEU {bleu:6.2f}{spent:8.1f} s{seconds[0] / spent:7.2f}x")


if __name__ == "__main__":
    flags.mark_flag_as_required("train")
    program.run(main)
