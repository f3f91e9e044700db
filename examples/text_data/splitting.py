"""The two ways to cut a sentence into tokens, and to join them again."""

import io
import pathlib
import re
from collections.abc import Iterable, Sequence

import sentencepiece

from text_data import files
from text_data.errors import InputError
from text_data.files import Words

_BLANK_AT_PUNCTUATION = re.compile(r" (?=[.,:;!?%)\]}'’-])|(?<=[(\[{¿¡'’-]) ")  # noqa: RUF001
_MOST_SENTENCES = 2_000_000  # To learn subwords from. More cost memory, and change little.


class WholeWords:
    """Words and punctuation marks; or, if `tokenized`, whatever stands between blanks."""

    pieces: Sequence[str] = ()

    def __init__(self, tokenized: bool = False) -> None:
        self._tokenized = tokenized

    def split(self, text: str) -> Words:
        return files.tokenize(text, self._tokenized)

    def join(self, words: Words) -> str:
        """Splitting lost the blanks, so this guesses them."""
        text = " ".join(words)
        return text if self._tokenized else _BLANK_AT_PUNCTUATION.sub("", text)


class Subwords:
    """The pieces of a SentencePiece model. `pieces` lists them by their ids."""

    def __init__(self, model: bytes) -> None:
        self.model, self._processor = model, sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)
        self.pieces: Sequence[str] = self._processor.id_to_piece([*range(len(self._processor))])

    @classmethod
    def read(cls, path: str) -> "Subwords":
        try:
            return cls(pathlib.Path(path).expanduser().read_bytes())
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot read {path} as a SentencePiece .model file: {error}"
            ) from None

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int) -> "Subwords":
        """A small corpus gets fewer than `vocab_size` pieces."""
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                bos_id=-1,
                eos_id=-1,
                hard_vocab_limit=False,
                character_coverage=1.0,
                input_sentence_size=_MOST_SENTENCES,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise InputError(f"Cannot learn --vocab_size={vocab_size} subwords: {error}") from None
        return cls(model.getvalue())

    def split(self, text: str) -> Words:
        return [self.pieces[i] for i in self._processor.encode(text)]

    def join(self, words: Words) -> str:
        """On one line, whatever bytes the pieces spell."""
        return " ".join(self._processor.decode_pieces(words).split()) if words else ""


Splitter = WholeWords | Subwords
