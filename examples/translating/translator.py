"""A trained model with its vocabularies: from sentences to their translations."""

import functools
from collections.abc import Sequence
from typing import cast

import tensorflow as tf

from text_data import batching
from text_data.batching import Ids
from text_data.bitext import Languages
from text_data.errors import InputError
from text_data.pairs import Sentence
from text_data.vocabulary import Vocabulary
from text_models.recurrent import RecurrentTranslator
from text_models.search import Beam, search
from text_models.transformer import Transformer
from text_training import checkpoints, progress
from translating import choices

Network = Transformer | RecurrentTranslator

_SENTENCES_PER_BATCH = 64
_NO_TOKENS = 2  # The length of a sentence that has only its boundaries.


class Translator:
    """`lexicon` has each source id's likely translations, to which it limits the search."""

    def __init__(self, network: Network, languages: Languages, lexicon: Ids | None = None) -> None:
        self.network, self.languages, self._lexicon = network, languages, lexicon
        signature = [tf.TensorSpec([None, None], tf.int32)]
        self._traced = tf.function(self.search, signature, autograph=False)

    @classmethod
    def load(cls, directory: str) -> "Translator":
        """From the checkpoint alone, which it only reads."""
        saved = checkpoints.read_settings(directory)
        vocabularies = cast(list[list[str]], saved.get("vocabulary", []))
        if len(vocabularies) != 2:
            raise InputError(
                f"{directory} has no translation model. Train one, or pass its --checkpoint_dir."
            )
        source, target = map(Vocabulary.from_words, vocabularies)
        width = cast(int, saved["--hidden_size"])
        network: Network
        if saved["--model"] == "gru":
            network = RecurrentTranslator(len(source), target, width)
            variables = network.trainable_variables
        else:
            sizes = cast(int, saved["--layers"]), cast(float, saved["--dropout"])
            network = Transformer(len(source), len(target), width, *sizes)
            variables = network.variables
        checkpoints.Checkpoint(directory, lambda: variables, {}).restore()
        return cls(network, Languages(choices.saved_splitter(saved), source, target))

    def search(self, source: tf.Tensor) -> tf.Tensor:
        """From `[B, T]` ids to those of their translations."""
        network, beam = self.network, Beam(choices.BEAM_WIDTH.value)
        if self._lexicon is not None:
            beam = Beam(beam.width, tf.gather(self._lexicon, source), choices.FREQUENT.value)
        if isinstance(network, RecurrentTranslator):
            return network.translate(source, beam)
        step = functools.partial(network.step, source=network.encode(source))
        table, bias = tf.transpose(network.to_logits.kernel), network.to_logits.bias
        return search(step, network.empty_cache(tf.shape(source)[0]), table, bias, source, beam)

    def translate(self, sentences: Sequence[Sentence]) -> list[str]:
        """One line for each sentence. An empty one stays empty."""
        sources = self.languages.encode_sources(sentences, choices.MAX_LENGTH.value)
        waiting = [i for i, ids in enumerate(sources) if len(ids) > _NO_TOKENS]
        waiting.sort(key=lambda i: len(sources[i]))
        outputs = [""] * len(sources)
        with progress.progress_bar("Translating", len(waiting), delay=5) as bar:
            for start in range(0, len(waiting), _SENTENCES_PER_BATCH):
                places = waiting[start : start + _SENTENCES_PER_BATCH]
                found = self._traced(*batching.pad([(sources[i],) for i in places])).numpy()
                for place, ids in zip(places, found, strict=True):
                    outputs[place] = self.languages.decode(ids)
                bar.update(len(places))
        return outputs
