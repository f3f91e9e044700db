"""Trains a Transformer on sentence pairs, scores it with sacreBLEU, and translates with it.

    python examples/translate.py --train=pairs.tsv
    python examples/translate.py --train=train.en --train_target=train.de
    echo "Where is the station?" | python examples/translate.py --input=-

Run the same training command again to resume from its checkpoint. `translating/transformer_loop.py`
shows `from_model`, and `translating/gru_loop.py` the loss in a custom step.
"""

import sys

from absl import flags

from launching import command_line
from text_data import files, lexicon, pairs
from text_data.batching import Ids
from text_data.bitext import Bitext
from text_data.pairs import Pair
from text_models.recurrent import RecurrentTranslator
from text_training import checkpoints, options, resuming, splits
from translating import choices, export, scores
from translating.gru_loop import GruLoop
from translating.transformer_loop import TransformerLoop
from translating.translator import Network, Translator

PROGRAM = "translate"


def read_pairs(source: flags.FlagHolder, target: flags.FlagHolder) -> list[Pair]:
    """Empty if the flag is not set."""
    return (
        pairs.read_pairs(source.value, target.value, choices.QUOTED.value) if source.value else []
    )


def resume_and_train() -> tuple[Network, Bitext]:
    saved = checkpoints.read_settings(resuming.directory_of(PROGRAM))
    model, max_tokens = choices.choose_model(saved), options.max_tokens(saved)
    train = read_pairs(options.TRAIN, choices.TRAIN_TARGET)
    valid = read_pairs(options.VALID, choices.VALID_TARGET)
    train, valid = (train, valid) if valid else files.hold_out(train)
    splitter = choices.choose_splitter(model, saved, train)
    data = Bitext(train, valid, splitter, choices.MAX_LENGTH.value)
    vocabularies = data.languages.source, data.languages.target
    splits.describe(data.train, data.valid, len(data.languages.target))

    loop = (GruLoop if model == "gru" else TransformerLoop)(data, max_tokens)
    settings = choices.settings_of(model, splitter)
    resuming.resume_and_train(PROGRAM, loop, data.valid, vocabularies, settings)
    return loop.network, data


def likely_translations(data: Bitext) -> Ids:
    source_size = len(data.languages.source)
    return lexicon.likely_translations(data.train, source_size, choices.SHORTLIST.value)


def train() -> tuple[Translator, list[Pair]]:
    """The trained model, and the validation pairs."""
    network, data = resume_and_train()
    # The Transformer has none by default, so that its scores are those of --input.
    asked = choices.SHORTLIST.present or choices.FREQUENT.present
    limited = choices.SHORTLIST.value and (asked or isinstance(network, RecurrentTranslator))
    shortlist = likely_translations(data) if limited else None
    return Translator(network, data.languages, shortlist), list(data.valid_pairs)


def main() -> None:
    choices.check_files()
    if choices.INPUT.value:
        translator = Translator.load(resuming.directory_of(PROGRAM))
        lines = translator.translate(pairs.read_sentences(choices.INPUT.value))
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        return

    test = read_pairs(choices.TEST, choices.TEST_TARGET)
    if choices.EXPORT.value:
        files.check_writable(choices.EXPORT.value, "--export_dir")
    if options.TRAIN.value:
        translator, valid = train()
    else:
        translator, valid = Translator.load(resuming.directory_of(PROGRAM)), []
    if test or valid:
        scores.report("Test" if test else "Validation", translator, test or valid)
    if choices.EXPORT.value:
        export.export(translator, choices.EXPORT.value)
        print(f"Exported to {choices.EXPORT.value}")


if __name__ == "__main__":
    flags.adopt_module_key_flags(options)
    flags.adopt_module_key_flags(choices)
    command_line.run(main)
