"""Properties that hold for any batch, on seeded random ones."""

import numpy as np
import pytest

import sampled_seq_loss as ssl
from tests import reference
from tests.support import (
    LOSSES,
    NEGATIVES,
    assert_all_close,
    loss_and_gradients,
    make_batch,
    make_draw,
)

pytestmark = pytest.mark.parametrize("seed", range(8))


def random_batch(seed):
    """Random sizes, with padding in the middle of sequences too."""
    rng = np.random.default_rng(seed)
    lengths = [*rng.integers(0, 8, rng.integers(1, 7)), rng.integers(1, 20)]
    batch = make_batch(seed, lengths, rng.integers(7, 40), rng.integers(1, 6))
    batch.weights *= rng.random(batch.weights.shape) < 0.8
    batch.weights[-1, 0] = 1
    return batch, rng


def test_padding_is_inert(seed):
    batch, rng = random_batch(seed)
    dirty = batch.replace(
        labels=np.where(batch.real, batch.labels, rng.choice([-100, 10**12], batch.labels.shape)),
        hidden=np.where(batch.real[..., None], batch.hidden, rng.choice([np.nan, np.inf, -1e300])),
    )
    for loss in LOSSES.values():
        assert_all_close(
            loss_and_gradients("eager", loss, dirty, weights=batch.weights),
            loss_and_gradients("eager", loss, batch, weights=batch.weights),
        )


def test_masking_equals_deleting(seed):
    batch, _ = random_batch(seed)
    flat = batch.replace(labels=batch.labels[batch.real], hidden=batch.hidden[batch.real])
    for name in ("full", "batch", "token"):
        masked = loss_and_gradients("eager", LOSSES[name], batch, weights=batch.weights)
        masked[1] = masked[1][batch.real]
        weights = batch.weights[batch.real]
        assert_all_close(masked, loss_and_gradients("eager", LOSSES[name], flat, weights=weights))


def test_batch_order_is_irrelevant(seed):
    batch, rng = random_batch(seed)
    order = rng.permutation(len(batch.labels))
    shuffled = batch.replace(labels=batch.labels[order], hidden=batch.hidden[order])
    for name, loss in LOSSES.items():
        options, shuffled_options = {}, {}
        if name in ("sequence", "token"):  # A row's own draw must move with it.
            draw = make_draw(batch, name, num_sampled=5)
            options["sampled_values"] = draw
            shuffled_options["sampled_values"] = [part[order] for part in draw]
        elif name != "full":  # The default sampler picks its scouts by their places.
            options = shuffled_options = {"sampler": ssl.LogUniformSampler()}
        expected = loss_and_gradients("eager", loss, batch, weights=batch.weights, **options)
        expected[1] = expected[1][order]
        weights = batch.weights[order]
        actual = loss_and_gradients("eager", loss, shuffled, weights=weights, **shuffled_options)
        assert_all_close(actual, expected)


def test_losses_match_numpy(seed):
    batch, rng = random_batch(seed)
    options = {"weights": batch.weights, "label_smoothing": rng.choice([0.0, 0.3])}
    assert_all_close(
        [ssl.full_softmax_loss(*batch.inputs, reduction="none", **options)],
        [reference.full(*batch.inputs, **options)],
    )
    for negatives in NEGATIVES:
        options |= {"negatives": negatives, "sampled_values": make_draw(batch, negatives)}
        assert_all_close(
            [ssl.sampled_softmax_loss(*batch.inputs, num_sampled=6, reduction="none", **options)],
            [reference.sampled(*batch.inputs, **options)],
        )


def test_a_shift_of_all_logits_leaves_the_loss_alone(seed):
    batch, _ = random_batch(seed)
    shifted = batch.replace(bias=batch.bias + 1000)
    for loss in LOSSES.values():
        assert_all_close(
            [loss(*shifted.inputs, label_smoothing=0.1)], [loss(*batch.inputs, label_smoothing=0.1)]
        )
