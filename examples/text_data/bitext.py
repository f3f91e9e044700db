"""Sentence pairs as ids, and the BLEU of their translations."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import sacrebleu

from text_data.batching import Ids
from text_data.files import Pair
from text_data.vocabulary import Vocabulary

_SENTENCES_PER_BATCH = 64


class Bitext:
    """Training and validation pairs, with the vocabularies of the former."""

    def __init__(self, train: Sequence[Pair], valid: Sequence[Pair]) -> None:
        self.source, self.target = (Vocabulary(side) for side in zip(*train, strict=True))
        self.train, self.valid = (
            [(self.source.encode(one), self.target.encode(other)) for one, other in pairs]
            for pairs in (train, valid)
        )
        self.valid_words = valid
        self._by_length = sorted(range(len(valid)), key=lambda i: len(valid[i][0]))

    def source_batches(self) -> list[Ids]:
        """The validation sources. A batch has one length, which sets that of its translations."""
        batches = []
        for _, group in itertools.groupby((self.valid[i][0] for i in self._by_length), len):
            sources = np.array(list(group), np.int32)
            batches += np.array_split(sources, (len(sources) - 1) // _SENTENCES_PER_BATCH + 1)
        return batches

    def as_text(self, batches: Sequence[npt.ArrayLike]) -> list[str]:
        """The ids that answer `source_batches`, as sentences in the order of the file."""
        texts = [self.target.decode(ids) for batch in batches for ids in np.asarray(batch)]
        return [texts[place] for place in np.argsort(self._by_length)]

    def bleu(self, outputs: Sequence[str]) -> float:
        """On our own tokens, so not comparable with published scores."""
        references = [" ".join(reference) for _, reference in self.valid_words]
        return sacrebleu.BLEU(tokenize="none", force=True).corpus_score(outputs, [references]).score
