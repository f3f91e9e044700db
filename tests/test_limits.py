"""Sizes far past any real use are refused before anything of that size is allocated."""

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import make_batch

HUGE, BATCH = 10**12, make_batch()
REQUEST = ssl.SampleRequest(num_sampled=HUGE, vocab_size=3, labels=[0], seed=[1, 2])


def decode(**options):
    def step(ids, state):
        return tf.ones([len(ids), 3], tf.float64), state

    return ssl.decode(step, [0], None, BATCH.table, **{"max_length": 2} | options)


CALLS = [
    ("vocab_size", lambda: ssl.SampledSoftmax(HUGE)),
    ("vocab_size", lambda: ssl.LearnedUnigramSampler(HUGE)),
    ("vocab_size", lambda: ssl.count_labels(tf.data.Dataset.range(3), HUGE)),
    ("num_sampled", lambda: ssl.UniformSampler()(REQUEST)),
    ("num_sampled", lambda: ssl.InBatchSampler([1, 2, 3])(REQUEST)),
    ("max_tokens", lambda: ssl.full_softmax_loss(*BATCH.inputs, max_tokens=HUGE)),
    ("k", lambda: ssl.top_k(*BATCH.inputs[1:], k=HUGE)),
    ("top_k", lambda: decode(sample=True, top_k=HUGE)),
    *(
        (name, lambda name=name: decode(**{name: HUGE}))
        for name in ("max_length", "min_length", "beam_width", "no_repeat_ngram", "end_id")
    ),
]


@pytest.mark.parametrize(("name", "call"), CALLS, ids=[name for name, _ in CALLS])
def test_the_error_names_the_argument_and_the_value(name, call):
    with pytest.raises(ValueError, match=rf"`{name}` must be .*Received: {HUGE}"):
        call()


def test_a_sample_of_any_size_from_v_on_is_the_exact_loss():
    exact = ssl.full_softmax_loss(*BATCH.inputs)
    np.testing.assert_array_equal(ssl.sampled_softmax_loss(*BATCH.inputs, num_sampled=HUGE), exact)
