"""The two ways to cut a sentence into tokens, and to join them again."""

import io
import pathlib
import re
import tempfile
from collections.abc import Iterable

import sentencepiece

from common import text
from common.program import InputError
from common.text import Words

_BLANK_AT_PUNCTUATION = re.compile(r" (?=[.,:;!?%)\]}'’-])|(?<=[(\[{¿¡'’-]) ")  # noqa: RUF001
# SentencePiece writes a blank as U+2581, so that character needs an escape, and so does the escape.
_ESCAPES = [("2581", "F8FF 31"), ("F8FF", "F8FF 32")]
_CHARACTERS_A_TIME, _BYTES = 1000, 256  # SentencePiece would skip a longer line.


class WholeWords:
    """Words and punctuation marks; or, if `tokenized`, whatever stands between blanks."""

    def __init__(self, tokenized: bool = False) -> None:
        self._tokenized, self.pieces, self.model = tokenized, Words(), b""

    def split(self, sentence: str) -> Words:
        return text.tokenize(sentence, self._tokenized)

    def join(self, words: Words) -> str:
        """Splitting lost the blanks, so this guesses them."""
        joined = " ".join(words)
        return joined if self._tokenized else _BLANK_AT_PUNCTUATION.sub("", joined)


class Subwords:
    """The pieces of a SentencePiece model. `pieces` lists them by their ids."""

    def __init__(self, model: bytes) -> None:
        self.model, self._processor = model, sentencepiece.SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(model)
        except RuntimeError as error:
            raise InputError(f"--sentencepiece must be a .model file: {error}") from None
        self.pieces: Words = self._processor.id_to_piece([*range(len(self._processor))])

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int) -> "Subwords":
        """They lose nothing: no text is normalised, and a rare character is spelt in bytes."""
        model, size = io.BytesIO(), _CHARACTERS_A_TIME
        with tempfile.TemporaryDirectory() as folder:
            rules = pathlib.Path(folder, "escape"), pathlib.Path(folder, "unescape")
            for path, order in zip(rules, (1, -1), strict=True):
                path.write_text("".join("\t".join(rule[::order]) + "\n" for rule in _ESCAPES))
            chunks = [x[i : i + size] for x in texts for i in range(0, len(x), size)]
            try:
                sentencepiece.SentencePieceTrainer.train(
                    sentence_iterator=iter(chunks),
                    model_writer=model,
                    model_type="bpe",
                    vocab_size=vocab_size + _BYTES,
                    hard_vocab_limit=False,
                    byte_fallback=True,
                    character_coverage=0.9999,
                    normalization_rule_tsv=rules[0],
                    denormalization_rule_tsv=rules[1],
                    remove_extra_whitespaces=False,
                    bos_id=-1,
                    eos_id=-1,
                    minloglevel=2,
                )
            except (RuntimeError, ValueError) as error:
                raise InputError(f"Cannot learn --vocab_size={vocab_size}: {error}") from None
        return cls(model.getvalue())

    def split(self, sentence: str) -> Words:
        return [self.pieces[i] for i in self._processor.encode(sentence)]

    def join(self, words: Words) -> str:
        """On one line, whatever bytes the pieces spell."""
        return self._processor.decode_pieces(words).replace("\n", " ") if words else ""


Splitter = WholeWords | Subwords
