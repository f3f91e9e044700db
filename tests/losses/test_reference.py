"""Both implementations against `tf.nn.sampled_softmax_loss` itself."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from tests.support import LOSSES, assert_all_close, loss_and_gradients, make_batch, make_draw


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("negatives", ["batch", "sequence"])
@pytest.mark.parametrize("implementation", ["fused", "tf.nn"])
def test_same_candidates_give_the_loss_and_gradients_of_the_op(mode, negatives, implementation):
    batch = make_batch(dtype=np.float32)
    draw = ids, label_counts, counts = make_draw(batch, negatives, repeats=False)

    def op(labels, hidden, table, bias, weights):
        total = 0
        for row in range(len(labels)):
            which = row if negatives == "sequence" else ()
            values = ids[which], label_counts[row, :, None], counts[which]
            losses = tf.nn.sampled_softmax_loss(
                table, bias, labels[row, :, None], hidden[row], 6, 12, sampled_values=values
            )
            total += tf.reduce_sum(losses * weights[row])
        return total / tf.reduce_sum(weights)

    ours = functools.partial(
        ssl.sampled_softmax_loss,
        num_sampled=6,
        sampled_values=draw,
        negatives=negatives,
        implementation=implementation,
    )
    assert_all_close(
        loss_and_gradients(mode, ours, batch, weights=batch.weights),
        loss_and_gradients("eager", op, batch, weights=batch.weights),
        1e-5,
    )


@pytest.mark.parametrize("negatives", ["batch", "sequence"])
def test_implementations_agree_on_repeated_hits_and_on_a_sampler(negatives):
    batch = make_batch(dtype=np.float32, vocab_size=7)
    ids, label_counts, counts = make_draw(batch, negatives, num_sampled=5)
    ids[..., :3] = batch.labels[0, 0]
    for options in ({"sampled_values": (ids, label_counts, counts)}, {}):
        run = functools.partial(
            loss_and_gradients, "eager", LOSSES[negatives], batch, lengths=batch.lengths, **options
        )
        assert_all_close(run(implementation="tf.nn"), run(implementation="fused"), 1e-5)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("negatives", ["batch", "sequence"])
def test_nothing_but_padding(mode, negatives):
    batch = make_batch(dtype=np.float32)
    options = {"weights": 0 * batch.weights, "implementation": "tf.nn"}
    assert not any(x.any() for x in loss_and_gradients(mode, LOSSES[negatives], batch, **options))


@pytest.mark.parametrize(
    ("mode", "dtype", "options", "named"),
    [
        ("eager", np.float32, {"negatives": "token"}, "negatives='token'"),
        ("eager", np.float32, {"label_smoothing": 0.1}, "label_smoothing=0.1"),
        ("eager", np.float32, {"similarity": "cosine"}, "cosine"),
        ("eager", np.float32, {"temperature": 2.0}, "temperature"),
        ("eager", np.float32, {"exclude": []}, "exclude"),
        ("eager", np.float16, {}, "float16"),
        ("xla", np.float32, {}, "jit_compile"),
    ],
)
def test_options_that_the_op_lacks_are_named(mode, dtype, options, named):
    with pytest.raises(ValueError, match=f"Received: .*{named}.*Use implementation='fused'"):
        loss_and_gradients(
            mode, LOSSES["batch"], make_batch(dtype=dtype), implementation="tf.nn", **options
        )
