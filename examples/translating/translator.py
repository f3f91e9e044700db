"""A trained network with its vocabularies: it translates, is scored, and is exported."""

import collections
import dataclasses
import json
import pathlib
import unicodedata
from collections.abc import Sequence

import keras
import numpy as np
import sacrebleu
import tensorflow as tf

import sampled_seq_loss as seq
from common import batches, folders, program
from common.batches import Ids
from common.vocabulary import BOUNDARY, PAD, UNKNOWN, Vocabulary
from translating import corpus
from translating.pairs import Pair, Sentence
from translating.splitting import Splitter

_IDS = [tf.TensorSpec([None, None], tf.int32, "ids")]
_SENTENCES_PER_BATCH = 64
_WITHOUT_BLANKS = ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


@dataclasses.dataclass
class Translator:
    network: keras.Model
    splitter: Splitter
    source: Vocabulary
    target: Vocabulary
    slack: int  # A translation has at most twice its source's tokens, and this many more.
    beam_width: int
    max_length: int
    lexicon: Ids | None = None  # Each source id's likely translations, which limit the search.
    frequent: int = 0

    def __post_init__(self) -> None:
        self._search = tf.function(self.search, _IDS, autograph=False)

    def search(self, source: tf.Tensor) -> seq.Decoded:
        step, state, table, bias = self.network.start_search(source, self.beam_width)
        return seq.decode(
            step,
            tf.fill(tf.shape(source)[:1], BOUNDARY),
            state,
            table,
            bias,
            max_length=2 * tf.math.count_nonzero(source, 1, dtype=tf.int32) + self.slack,
            min_length=2,  # A beam likes the empty translation, which is never right.
            end_id=BOUNDARY,
            exclude=[PAD, UNKNOWN],
            beam_width=self.beam_width,
            length_penalty=1.0,
            shortlist=None if self.lexicon is None else tf.gather(self.lexicon, source),
            num_frequent=0 if self.lexicon is None else self.frequent,
        )

    def translate(self, sentences: Sequence[Sentence]) -> list[str]:
        """One line for each sentence. A blank one stays blank."""
        rows = [corpus.split(x, self.splitter, self.max_length) for x in sentences]
        waiting = [i for i, words in enumerate(rows) if words and sentences[i].text.strip()]
        waiting.sort(key=lambda i: len(rows[i]))
        outputs, cut = [""] * len(rows), []
        with program.progress_bar("Translating", len(waiting)) as bar:
            for start in range(0, len(waiting), _SENTENCES_PER_BATCH):
                places = waiting[start : start + _SENTENCES_PER_BATCH]
                found = self._search(*batches.pad([(self.source.encode(rows[i]),) for i in places]))
                for i, ids, ends in zip(places, found.ids.numpy(), found.finished, strict=True):
                    outputs[i] = self.splitter.join(self.target.decode(ids))
                    cut += [] if ends else [sentences[i].line]
                bar.update(len(places))
        if cut:
            lines = ", ".join(map(str, sorted(cut)[:10]))
            program.note(f"The length limit cut {len(cut):,} of the translations, in line {lines}.")
        return outputs

    def report(self, title: str, pairs: Sequence[Pair], samples: int) -> None:
        """Prints sacreBLEU's scores of the detokenised translations, and the first of those."""
        outputs, wanted = self.translate([x for x, _ in pairs]), [y.text for _, y in pairs]
        for metric in (
            sacrebleu.BLEU(tokenize=tokenizer_for(wanted), force=True),
            sacrebleu.CHRF(),
        ):
            result = metric.corpus_score(outputs, [wanted])
            print(f"{title} {result.name}: {result.score:.2f} ({metric.get_signature()})")
        if not self.splitter.pieces:
            one, other = ([" ".join(self.splitter.split(x)) for x in y] for y in (outputs, wanted))
            result = sacrebleu.BLEU(tokenize="none", force=True).corpus_score(one, [other])
            print(f"{title} BLEU, on tokens: {result.score:.2f}")
        for (source, target), output in zip(pairs[:samples], outputs, strict=False):
            print(f"\nsource:    {source.text}\nreference: {target.text}\nmodel:     {output}")

    def export(self, folder: pathlib.Path) -> None:
        """A SavedModel from SentencePiece's own ids to its ids, both filled up with -1."""
        inward, outward = (np.arange(len(x), dtype=np.int32) for x in (self.source, self.target))
        if pieces := self.splitter.pieces:
            inward = np.array(self.source.encode(pieces)[1:-1], np.int32)
            outward[self.target.encode(pieces)[1:-1]] = range(len(pieces))

        @tf.autograph.experimental.do_not_convert
        def translate(ids: tf.Tensor) -> tf.Tensor:
            rows = tf.gather(inward, tf.ragged.boolean_mask(ids, ids != -1))
            boundaries = tf.fill([tf.shape(ids)[0], 1], BOUNDARY)
            found = self.search(tf.concat([boundaries, rows, boundaries], 1).to_tensor(PAD)).ids
            real = (found > BOUNDARY) & (rows.row_lengths() > 0)[:, None]
            return tf.gather(outward, tf.ragged.boolean_mask(found, real)).to_tensor(-1)

        archive = keras.export.ExportArchive()
        archive.track(self.network)
        archive.add_endpoint("translate", translate, _IDS)
        with folders.publishing(folder) as new:
            plain = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            archive.write_out(str(new), plain, verbose=False)
            words = {"source": self.source.words, "target": self.target.words}
            content = self.splitter.model or json.dumps(words, ensure_ascii=False).encode()
            own, other = ["sentencepiece.model", "vocabulary.json"][:: 1 if pieces else -1]
            (new / own).write_bytes(content)
        (folder / other).unlink(missing_ok=True)  # It would belong to an earlier export.


def tokenizer_for(references: Sequence[str]) -> str:
    """sacreBLEU's default looks for blanks, which some scripts do not have."""
    letters = (c for c in "".join(references) if c.isalpha())
    scripts = collections.Counter(unicodedata.name(c, "?").split()[0] for c in letters)
    kana, han = scripts["HIRAGANA"] + scripts["KATAKANA"], scripts["CJK"]
    if 5 * (kana + han) > scripts.total():  # One such sign does the work of several Latin ones.
        return "ja-mecab" if 20 * kana > han else "zh"
    return "char" if 5 * sum(scripts[x] for x in _WITHOUT_BLANKS) > scripts.total() else "13a"
