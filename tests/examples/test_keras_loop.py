import collections

import tensorflow as tf
from absl import flags
from absl.testing import flagsaver

import sampled_seq_loss as ssl
from text_data import batching
from text_data.vocabulary import Vocabulary
from text_training.keras_loop import KerasLoop


def test_each_step_is_traced_once_for_batches_of_any_shape(monkeypatch):
    calls = collections.Counter()

    def count(name):
        step = getattr(ssl.SequenceModel, name)

        def counted(model, data):
            calls[name, "eager" if tf.executing_eagerly() else "traced"] += 1
            return step(model, data)

        monkeypatch.setattr(ssl.SequenceModel, name, counted)

    count("train_step")
    count("test_step")
    vocabulary = Vocabulary([list("abcdef")])
    examples = [(vocabulary.encode(list("abcdef"[:length])),) for length in range(1, 6)]
    batches = [batching.pad(examples[start : start + 2]) for start in (0, 2, 4)]
    assert [ids.shape for (ids,) in batches] == [(2, 4), (2, 6), (1, 7)]

    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(hidden_size=4, num_sampled=3):
        loop = KerasLoop(examples, vocabulary, "sampled", max_tokens=8)
    before = loop.perplexity(batches)
    loop.take_steps(batches, lambda loss: False)
    assert loop.step == 3 and loop.perplexity(batches) < before
    assert calls == {("train_step", "traced"): 1, ("test_step", "traced"): 1}
