"""The translation example's own flags, and the model and vocabulary that they choose."""

import base64
from collections.abc import Sequence

from absl import flags

from text_data.errors import InputError
from text_data.pairs import Pair
from text_data.splitting import Splitter, Subwords, WholeWords
from text_models.transformer import HEADS
from text_training import options
from text_training.checkpoints import Settings

TRAIN_TARGET = flags.DEFINE_string("train_target", None, "The translations of --train's lines.")
VALID_TARGET = flags.DEFINE_string("valid_target", None, "The translations of --valid's lines.")
TEST = flags.DEFINE_string("test", None, "Pairs to score at the end, in place of --valid's.")
TEST_TARGET = flags.DEFINE_string("test_target", None, "The translations of --test's lines.")
QUOTED = flags.DEFINE_bool("quoted", None, "Whether columns are quoted as a spreadsheet does it.")
MAX_LENGTH = flags.DEFINE_integer("max_length", 256, "Refuse longer sentences.", lower_bound=1)

VOCABULARY = flags.DEFINE_enum(
    "vocabulary",
    None,
    ["subwords", "words"],
    "By default subwords, or words for the GRU and with --tokenized.",
)
VOCAB_SIZE = flags.DEFINE_integer(
    "vocab_size",
    32_000,
    "Subwords to learn from both languages, by BPE. A small corpus gets fewer.",
    8,
    1_000_000,
)
SENTENCEPIECE = flags.DEFINE_string(
    "sentencepiece", None, "A .model file with the subwords, in any order."
)

MODEL = flags.DEFINE_enum("model", None, ["transformer", "gru"], "The GRU if --batch_size is set.")
LAYERS = flags.DEFINE_integer(
    "layers", 2, "Blocks in the encoder, and in the decoder. Each has 4 heads.", 1, 48
)
DROPOUT = flags.DEFINE_float("dropout", 0.1, "The Transformer's rate of dropout.", 0, 0.9)
WARMUP_STEPS = flags.DEFINE_integer(
    "warmup_steps",
    400,
    "Steps to --learning_rate. It then falls as one over the step's square root.",
    lower_bound=1,
)
LABEL_SMOOTHING = flags.DEFINE_float("label_smoothing", 0.1, "For the Transformer.", 0, 0.9)

INPUT = flags.DEFINE_string("input", None, "Translate this file, or - for standard input.")
EXPORT = flags.DEFINE_string("export_dir", None, "A folder for a SavedModel that translates ids.")
SAMPLES = flags.DEFINE_integer("samples", 8, "Translations to show.", 0, 1000)
BEAM_WIDTH = flags.DEFINE_integer("beam_width", 4, "Hypotheses for each sentence.", 1, 64)
SHORTLIST = flags.DEFINE_integer(
    "shortlist",
    20,
    "Translations of a word; 0 for all. The Transformer has a shortlist only if you pass this or "
    "--frequent.",
    0,
    1000,
)
FREQUENT = flags.DEFINE_integer("frequent", 1000, "Words on every shortlist.", lower_bound=0)

for _rate in (DROPOUT, LABEL_SMOOTHING):
    flags.register_validator(_rate, lambda x: x >= 0, "must be a number")


def check_files() -> None:
    """Refuses flags that would otherwise be ignored."""
    if not (options.TRAIN.value or INPUT.value or TEST.value or EXPORT.value):
        raise InputError("Pass --train; or for a saved model, --input, --test or --export_dir.")
    sides = (options.TRAIN, TRAIN_TARGET), (options.VALID, VALID_TARGET), (TEST, TEST_TARGET)
    for needed, flag in [*sides, (options.TRAIN, options.VALID)]:
        if flag.value and not needed.value:
            raise InputError(f"--{flag.name} needs --{needed.name}.")
    if INPUT.value:
        _refuse("--input", TEST, EXPORT)


def choose_model(saved: Settings) -> str:
    """A run goes on with the model that it has."""
    new = "gru" if options.BATCH_SIZE.present else "transformer"
    name = MODEL.value or str(saved.get("--model", new))
    if name == "gru":
        _refuse("the GRU; add --model=transformer", LAYERS, DROPOUT, WARMUP_STEPS, LABEL_SMOOTHING)
    elif options.HIDDEN_SIZE.value % HEADS:
        raise InputError(
            f"The Transformer has {HEADS} heads, so --hidden_size must be a multiple of that. "
            f"Received: {options.HIDDEN_SIZE.value}. The GRU of --model=gru takes any."
        )
    return name


def choose_splitter(model: str, saved: Settings, train: Sequence[Pair]) -> Splitter:
    """Subwords are learned once, and after that come from the checkpoint."""
    usual = "words" if model == "gru" or options.TOKENIZED.value else "subwords"
    asked = "subwords" if SENTENCEPIECE.value or VOCAB_SIZE.present else None
    if (VOCABULARY.value or asked or saved.get("--vocabulary", usual)) == "words":
        _refuse("--vocabulary=words", SENTENCEPIECE, VOCAB_SIZE)
        return WholeWords(options.TOKENIZED.value)
    if SENTENCEPIECE.value:
        _refuse("--sentencepiece", VOCAB_SIZE)
        return Subwords.read(SENTENCEPIECE.value)
    if saved.get("--vocabulary") == "subwords":
        return saved_splitter(saved)
    return Subwords.learn((side.text for pair in train for side in pair), VOCAB_SIZE.value)


def saved_splitter(saved: Settings) -> Splitter:
    if saved["--vocabulary"] == "words":
        return WholeWords(bool(saved["--tokenized"]))
    return Subwords(base64.b64decode(str(saved["SentencePiece model"])))


def settings_of(model: str, splitter: Splitter) -> Settings:
    """What a checkpoint must hold to translate, and a resumed run must not change."""
    settings: dict[str, object] = {"--model": model, "--vocabulary": "words"}
    if model == "transformer":
        settings |= {"--layers": LAYERS.value, "--dropout": DROPOUT.value}
    if isinstance(splitter, Subwords):
        settings |= {"--vocabulary": "subwords", "--vocab_size": VOCAB_SIZE.value}
        settings["SentencePiece model"] = base64.b64encode(splitter.model).decode()
    return settings | {"--quoted": QUOTED.value}


def _refuse(other: str, *unusable: flags.FlagHolder) -> None:
    for flag in unusable:
        if flag.present:
            raise InputError(f"--{flag.name} does not go with {other}.")
