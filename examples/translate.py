"""Trains a Transformer on sentence pairs, scores it with sacreBLEU, and translates with it.

    python examples/translate.py --train=pairs.tsv
    python examples/translate.py --train=train.en --train_target=train.de
    echo "Where is the station?" | python examples/translate.py --input=-

Repeat a training command to resume it. The Transformer is a plain Keras model that `from_model`
trains. `translating/gru.py` has the loss in a step of its own.
"""

import base64
import itertools
import pathlib

import keras
import tensorflow as tf
from absl import flags

import sampled_seq_loss as seq
from common import batches, folders, options, program, training
from common.checkpoints import Settings
from common.program import InputError
from common.vocabulary import PAD, UNKNOWN, Vocabulary
from translating import corpus, lexicon
from translating.gru import RecurrentTranslator
from translating.pairs import Pair, Pairs, read_sentences
from translating.splitting import Splitter, Subwords, WholeWords
from translating.transformer import HEADS, Transformer
from translating.translator import Translator

TRAIN_TARGET = flags.DEFINE_string("train_target", None, "The translations of --train's lines.")
VALID_TARGET = flags.DEFINE_string("valid_target", None, "The translations of --valid's lines.")
TEST = flags.DEFINE_string("test", None, "Pairs to score at the end, in place of --valid's.")
TEST_TARGET = flags.DEFINE_string("test_target", None, "The translations of --test's lines.")
COLUMNS = flags.DEFINE_list("columns", None, "Those of the source and the target. By default 1,2.")
QUOTED = flags.DEFINE_bool("quoted", None, "Whether columns are quoted as a spreadsheet does it.")
MAX_LENGTH = flags.DEFINE_integer("max_length", 1024, "Refuse sentences of more tokens.", 1)
VOCABULARY = flags.DEFINE_enum("vocabulary", None, ["subwords", "words"], "The GRU's is words.")
VOCAB_SIZE = flags.DEFINE_integer("vocab_size", 32_000, "Subwords for both languages.", 8, 10**6)
SENTENCEPIECE = flags.DEFINE_string("sentencepiece", None, "A .model file, in place of those.")
MODEL = flags.DEFINE_enum("model", None, ["transformer", "gru"], "By default the Transformer.")
LAYERS = flags.DEFINE_integer("layers", 2, "Blocks in its encoder, and in its decoder.", 1, 48)
DROPOUT = flags.DEFINE_float("dropout", 0.1, "Its rate of dropout.", 0, 0.9)
WARMUP_STEPS = flags.DEFINE_integer("warmup_steps", 400, "Its steps to --learning_rate.", 1)
LABEL_SMOOTHING = flags.DEFINE_float("label_smoothing", 0.1, "That of its loss.", 0, 0.9)
INPUT = flags.DEFINE_string("input", None, "Translate this file, or - for standard input.")
EXPORT = flags.DEFINE_string("export_dir", None, "A folder for a SavedModel that translates ids.")
SAMPLES = flags.DEFINE_integer("samples", 8, "Translations to show.", 0, 1000)
BEAM_WIDTH = flags.DEFINE_integer("beam_width", 4, "Hypotheses for each sentence.", 1, 64)
SHORTLIST = flags.DEFINE_integer("shortlist", 20, "If given, a word's translations.", 0, 1000)
FREQUENT = flags.DEFINE_integer("frequent", 1000, "Words on every shortlist.", 0)

_CHARACTERS_FOR_SUBWORDS = 20_000_000  # More cost memory and time, and change little.


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    """Rises, and then falls as 1 / sqrt(step), so that a run can be extended at will."""

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        progress = (tf.cast(step, tf.float32) + 1) / WARMUP_STEPS.value
        return options.LEARNING_RATE.value * tf.minimum(progress, tf.math.rsqrt(progress))


def refuse(reason: str, *unusable: flags.FlagHolder) -> None:
    if given := [flag.name for flag in unusable if flag.present]:
        raise InputError(f"--{given[0]} does not go {reason}.")


def pairs_of(source: flags.FlagHolder, target: flags.FlagHolder) -> Pairs | list[Pair]:
    if not source.value:
        refuse(f"without --{source.name}", target)
        return []
    columns = [int(x) if x.isdecimal() else 0 for x in COLUMNS.value or []]
    if columns and not (len(columns) == len(set(columns)) == 2 and all(columns)):
        raise InputError(f"--columns must be two numbers from 1. Received: {COLUMNS.value}.")
    return Pairs(source.value, target.value, QUOTED.value, columns or None)


def choose(saved: Settings, pairs: Pairs) -> Settings:
    """The model and its subwords. Where no flag names them, a run goes on with those it has."""
    model, kind = MODEL.value or saved.get("--model", "transformer"), VOCABULARY.value
    settings = {"--model": model, "--hidden_size": options.HIDDEN_SIZE.value}
    settings |= {"--tokenized": options.TOKENIZED.value, "--quoted": QUOTED.value}
    if model == "gru":
        refuse("with the GRU", LAYERS, DROPOUT, WARMUP_STEPS, LABEL_SMOOTHING)
    elif (width := options.HIDDEN_SIZE.value) % HEADS:
        raise InputError(f"--hidden_size must be a multiple of {HEADS} heads. Received: {width}.")
    else:
        settings |= {"--layers": LAYERS.value, "--dropout": DROPOUT.value}
    if not kind and not (SENTENCEPIECE.value or VOCAB_SIZE.present):
        kind = saved.get("--vocabulary", (model == "gru" or options.TOKENIZED.value) and "words")
    if kind == "words":
        refuse("with --vocabulary=words", SENTENCEPIECE, VOCAB_SIZE)
        return settings | {"--vocabulary": "words"}
    if SENTENCEPIECE.value:
        refuse("with --sentencepiece", VOCAB_SIZE)
        subwords = pathlib.Path(SENTENCEPIECE.value).expanduser().read_bytes()
    elif not (subwords := base64.b64decode(saved.get("SentencePiece model", ""))):
        stride = sum(len(x.text + y.text) for x, y in pairs) // _CHARACTERS_FOR_SUBWORDS + 1
        texts = (x.text for pair in itertools.islice(pairs, 0, None, stride) for x in pair)
        subwords = Subwords.learn(texts, VOCAB_SIZE.value).model
    settings |= {"--vocabulary": "subwords", "--vocab_size": VOCAB_SIZE.value}
    return settings | {"SentencePiece model": base64.b64encode(subwords).decode()}


def splitter_of(settings: Settings) -> Splitter:
    if settings["--vocabulary"] == "words":
        return WholeWords(settings["--tokenized"])
    return Subwords(base64.b64decode(settings["SentencePiece model"]))


def make_model(settings: Settings, source: Vocabulary, target: Vocabulary) -> keras.Model:
    """What `fit` trains: the GRU itself, or a trainer that shares the Transformer's variables."""
    keras.utils.set_random_seed(options.SEED.value)
    width = settings["--hidden_size"]
    size, sampler = options.sampling(options.LOSS.value, len(target))
    if settings["--model"] == "gru":
        sample = {"num_sampled": size, "sampler": sampler}
        return RecurrentTranslator(len(source), target.counts, width, options.SEED.value, **sample)
    model = Transformer(
        len(source), len(target), width, settings["--layers"], settings["--dropout"]
    )
    model.to_logits.bias.assign(seq.UnigramBias(target.counts)([len(target)]))
    sampler = sampler or seq.UnigramSampler(target.counts)  # The quickest, to train from scratch.
    return seq.from_model(
        model, size, sampler, ignore_class=PAD, label_smoothing=LABEL_SMOOTHING.value
    )


def translator_of(model: keras.Model, settings: Settings) -> Translator:
    network = model.to_model() if isinstance(model, seq.SequenceModel) else model
    source, target = map(Vocabulary, settings["vocabulary"])
    limits = settings.get("slack", corpus.USUAL_SLACK), BEAM_WIDTH.value, MAX_LENGTH.value
    return Translator(network, splitter_of(settings), source, target, *limits)


def train(pairs: Pairs, valid_pairs: list[Pair]) -> tuple[Translator, list[Pair]]:
    """The trained model, and the validation pairs."""
    for path in filter(None, [pairs.path, pairs.target_path]):
        if not pathlib.Path(path).is_file():
            raise InputError(f"Training reads its files several times, but {path} is no file.")
    checkpoint = options.checkpoint_of("translate")
    checkpoint.require(settings := choose(checkpoint.saved, pairs))
    splitter, longest = splitter_of(settings), MAX_LENGTH.value
    data = corpus.encode_once(checkpoint.folder, pairs, splitter, longest, not valid_pairs)
    (source, target), valid_pairs = data.vocabularies, valid_pairs or data.held_out
    examples = data.encode(valid_pairs, splitter, longest)
    options.describe(len(data), len(data.ids[1]) - len(data), examples, len(target))

    model, is_gru = make_model(settings, source, target), settings["--model"] == "gru"
    rate = options.LEARNING_RATE.value if is_gru else WarmUp()
    model.compile(
        options.OPTIMIZERS[options.OPTIMIZER.value](rate, global_clipnorm=1.0),
        metrics=None if is_gru else [seq.Perplexity(ignore_class=UNKNOWN)],
        steps_per_execution=training.STEPS_PER_EXECUTION,
        jit_compile=False,  # XLA would compile each shape of batch.
    )
    settings |= {"training corpus": data.digest(), "vocabulary": [source.words, target.words]}
    settings["slack"] = data.slack()
    callback, valid, last = options.resume(model, [data, examples], checkpoint, settings)
    for dataset in callback.until(last):
        model.fit(dataset, validation_data=valid, callbacks=[callback], shuffle=False, verbose=0)

    translator = translator_of(model, settings)
    if SHORTLIST.value and (is_gru or SHORTLIST.present or FREQUENT.present):
        some = data[:: len(data) // batches.PART_SIZE + 1]
        translator.lexicon = lexicon.likely_translations(some, len(source), SHORTLIST.value)
        translator.frequent = FREQUENT.value
    return translator, valid_pairs


def load() -> Translator:
    """From the checkpoint alone, which it only reads."""
    saved = (checkpoint := options.checkpoint_of("translate", trains=False)).saved
    if len(saved.get("vocabulary", [])) != 2:
        raise InputError(f"{checkpoint.folder} has no translator. See --train, --checkpoint_dir.")
    checkpoint.load(model := make_model(saved, *map(Vocabulary, saved["vocabulary"])))
    return translator_of(model, saved)


def main() -> None:
    if INPUT.value:
        refuse("with --input", TEST, EXPORT)
        for line in load().translate(list(read_sentences(INPUT.value))):
            print(line)
        return
    if not (options.TRAIN.value or TEST.value or EXPORT.value):
        raise InputError("Pass --train; or for a saved model, --input, --test or --export_dir.")
    if not isinstance(pairs := pairs_of(options.TRAIN, TRAIN_TARGET), Pairs):
        refuse("without --train", options.VALID)
    valid, test = list(pairs_of(options.VALID, VALID_TARGET)), list(pairs_of(TEST, TEST_TARGET))
    served = folders.claim(EXPORT.value) if EXPORT.value else None
    translator, valid = train(pairs, valid) if isinstance(pairs, Pairs) else (load(), [])
    if served:
        translator.export(served)
        print(f"Exported to {EXPORT.value}")
    if test or valid:
        translator.report("Test" if test else "Validation", test or valid, SAMPLES.value)


if __name__ == "__main__":
    flags.adopt_module_key_flags(options)
    for flag in (DROPOUT, LABEL_SMOOTHING):
        flags.register_validator(flag, lambda x: x >= 0, "must be a number")
    program.run(main)
