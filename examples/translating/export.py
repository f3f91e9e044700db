"""A SavedModel with the whole beam search, which needs only TensorFlow."""

import json
import pathlib

import keras
import numpy as np
import tensorflow as tf

from text_data.splitting import Subwords
from text_data.vocabulary import BOUNDARY, PAD
from translating.translator import Translator

_FILLING = -1


def export(translator: Translator, directory: str) -> None:
    """`translate` maps `[B, T]` ids to ids, both filled up with -1 and without boundaries.

    The ids are SentencePiece's own. For whole words they are positions in `vocabulary.json`.
    """
    languages, folder = translator.languages, pathlib.Path(directory).expanduser()
    splitter, source, target = languages.splitter, languages.source, languages.target
    inward, outward = np.arange(len(source)), np.arange(len(target))
    if isinstance(splitter, Subwords):
        inward = np.array(source.encode(list(splitter.pieces))[1:-1])
        outward[target.encode(list(splitter.pieces))[1:-1]] = np.arange(len(splitter.pieces))

    def translate(ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(inward.astype(np.int32), tf.ragged.boolean_mask(ids, ids != _FILLING))
        boundaries = tf.fill([tf.shape(ids)[0], 1], BOUNDARY)
        found = translator.search(tf.concat([boundaries, rows, boundaries], 1).to_tensor(PAD))
        real = (found > BOUNDARY) & (rows.row_lengths() > 0)[:, None]
        answer = tf.gather(outward.astype(np.int32), tf.ragged.boolean_mask(found, real))
        return answer.to_tensor(_FILLING)

    archive = keras.export.ExportArchive()
    archive.track(translator.network)
    signature = [tf.TensorSpec([None, None], tf.int32, "ids")]
    archive.add_endpoint(
        "translate", tf.autograph.experimental.do_not_convert(translate), signature
    )
    archive.write_out(
        str(folder), tf.saved_model.SaveOptions(experimental_custom_gradients=False), verbose=False
    )
    if isinstance(splitter, Subwords):
        (folder / "sentencepiece.model").write_bytes(splitter.model)
    else:
        words = {"source": source.words, "target": target.words}
        (folder / "vocabulary.json").write_text(json.dumps(words, ensure_ascii=False), "utf-8")
