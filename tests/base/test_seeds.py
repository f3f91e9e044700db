import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import MODES, make_batch, mirrored

BATCH = make_batch(vocab_size=1000)


def loss(seed):
    return ssl.sampled_softmax_loss(*BATCH.inputs, num_sampled=20, seed=seed)


def three_calls(mode, seed):
    function = tf.function(lambda: loss(seed), jit_compile=mode == "xla")
    return [float(loss(seed) if mode == "eager" else function()) for _ in range(3)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", [None, 7])
def test_none_or_an_int_draws_anew_and_is_reproducible_outside_xla(mode, seed):
    tf.random.set_seed(1)
    first = three_calls(mode, seed)
    assert len(set(first)) == 3
    if mode != "xla":
        tf.random.set_seed(1)
        assert three_calls(mode, seed) == first


@pytest.mark.parametrize("mode", MODES)
def test_a_generator_advances_and_is_the_same_everywhere(mode):
    values = three_calls(mode, keras.random.SeedGenerator(7))
    assert len(set(values)) == 3
    assert values == pytest.approx(three_calls("eager", keras.random.SeedGenerator(7)))


@pytest.mark.parametrize("mode", MODES)
def test_a_pair_is_a_pure_function(mode):
    assert three_calls(mode, tf.constant([1, 2])) == pytest.approx([float(loss([1, 2]))] * 3)
    assert len({float(loss(seed)) for seed in ([1, 2], [1, 3], [2, 2])}) == 3


@pytest.mark.parametrize("seed", [[1, 2], 7])
def test_each_replica_draws_its_own_negatives(seed):
    strategy = mirrored()
    losses = tf.function(lambda: strategy.run(lambda: loss(seed)))()
    first, second = strategy.experimental_local_results(losses)
    assert not np.isclose(first, second)
