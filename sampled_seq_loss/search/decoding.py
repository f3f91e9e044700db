"""Greedy decoding, sampling and beam search, in one loop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from sampled_seq_loss.base.checks import (
    as_tensor,
    as_whole_numbers,
    is_integer,
    is_number,
    poison,
    refuse,
    require_bool,
    require_number,
    require_size,
    reworded,
    size_of,
)
from sampled_seq_loss.base.seeds import next_seed, other_seed
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.batch.packing import read_hidden
from sampled_seq_loss.projection.logits import read_scoring
from sampled_seq_loss.projection.table import read_table
from sampled_seq_loss.sampling.mixing import EMPTY
from sampled_seq_loss.search import top_classes as _search
from sampled_seq_loss.search.beam import Beam, penalised
from sampled_seq_loss.search.choices import read_choices
from sampled_seq_loss.search.decoder_state import Carrier, read_state, take_rows

_MAX_LENGTH, _MAX_WIDTH, _MAX_NGRAM = 100_000, 4096, 100
_WORDING = {"`hidden`": "the `hidden` that `step` returns"}
# A draw takes a seed for each block, and no step has this many blocks.
_SEEDS_PER_STEP = 2**24


class Decoded(NamedTuple):
    """The best hypothesis of each row, and then all W of them, best first."""

    ids: tf.Tensor  # [B, T]
    lengths: tf.Tensor  # [B]
    scores: tf.Tensor  # [B]
    beam_ids: tf.Tensor  # [B, W, T]
    beam_lengths: tf.Tensor  # [B, W]
    beam_scores: tf.Tensor  # [B, W]


@without_autograph
def decode(
    step: Callable[[tf.Tensor, Any], tuple[Any, Any]],
    start_ids: Any,
    state: Any,
    embeddings: Any,
    bias: Any = None,
    *,
    max_length: Any,
    end_id: int | None = None,
    no_repeat: bool = False,
    no_repeat_ngram: int | None = None,
    beam_width: int = 1,
    length_penalty: float = 0.0,
    sample: bool = False,
    top_k: int | None = None,
    seed: Any = None,
    exclude: Any = None,
    shortlist: Any = None,
    num_frequent: int = 0,
    similarity: str = "dot",
    temperature: Any = 1.0,
) -> Decoded:
    """Generates a sequence for each start id: greedily, by sampling, or by beam search.

    Each step's probabilities are the softmax of `(similarity + bias) / temperature` over the ids
    that are allowed at that step. A sequence stops at `end_id`, at `max_length`, or when no id is
    left.

    Args:
        step: `step(ids, state)` returns `(hidden, state)`, for `[N]` int32 ids and with `[N, H]`
            states. N is B times `beam_width`, and the hypotheses of a row are neighbours.
        start_ids: `[B]`, the first input of `step`. They are not in the result, and may be V or
            more.
        state: The first state: any nested structure of tensors and None. For beam search, each
            tensor is a scalar or has the batch on its first axis.
        embeddings: `[V, H]`, as for the losses.
        bias: `[V]`, or None.
        max_length: T, the most ids in a sequence. An int or a scalar tensor.
        end_id: The id that ends a sequence. It is on every shortlist, and is never a repeat.
        no_repeat: No id comes twice in a sequence, the start id included.
        no_repeat_ngram: No run of this many ids comes twice.
        beam_width: W. Above 1, the search keeps that many hypotheses for each row.
        length_penalty: A score is the log-probability over `((5 + length) / 6) ** length_penalty`.
        sample: Draw each id, in place of taking the best.
        top_k: With `sample`, draw among this many of the best.
        seed: With `sample`, as for `sampled_softmax_loss`.
        exclude: `[K]` or `[B, K]` ids never to pick, ragged or filled up with -1.
        shortlist: `[K]`, `[B, K]` or `[B, J, K]` ids to choose from, in the same forms.
        num_frequent: The ids below this are on every shortlist, at less cost than listing them.
        similarity: `"dot"` or `"cosine"`.
        temperature: A positive number or scalar tensor that divides the logits.

    Returns:
        A named tuple, to be read by name, since later versions may add fields.
        `ids` is `[B, T]`, filled up with -1; `lengths` is `[B]`, and counts
        `end_id`; `scores` is `[B]`, without a gradient. `beam_ids`, `beam_lengths` and
        `beam_scores` have a second axis with all W hypotheses, best first. Where there are fewer,
        the rest have length 0 and a score of minus infinity.

    >>> table = tf.constant([[1.0], [2.0], [3.0]])
    >>> result = decode(lambda ids, state: (tf.ones([1, 1]), state), [1], None, table,
    ...                 max_length=4, no_repeat=True)
    >>> result.ids.numpy().tolist(), result.lengths.numpy().tolist()
    ([[2, 0, -1, -1]], [2])

    References: Jean et al. 2015, "On Using Very Large Target Vocabulary for Neural Machine
    Translation"; Wu et al. 2016, "Google's Neural Machine Translation System".
    """
    _check_search(beam_width, length_penalty, sample, top_k)
    ngram, width = _read_ngram(no_repeat, no_repeat_ngram), int(beam_width)
    start_ids, bad = _read_start(start_ids)
    max_length, bad_length = _read_max_length(max_length)
    batch_size, state = size_of(start_ids, 0), read_state(state)
    rows = tf.range(batch_size * width) // width
    beam = Beam.start(tf.gather(start_ids, rows), width, max_length)
    before = take_rows(state, rows, batch_size) if width > 1 else state

    # The first step is outside the loop: it may create variables, and shows how the state changes.
    hidden, state = _call(step, beam.last, before, batch_size, width)
    with reworded(_WORDING):
        table = read_table(embeddings, bias, hidden)
    if end_id is not None:
        _require_int("end_id", end_id, 0, table.vocab_size - 1)
        end_id = int(end_id)
    scoring = read_scoring(hidden.dtype, table.dtype, similarity, temperature)
    lists = {"exclude": exclude, "shortlist": shortlist, "num_frequent": num_frequent}
    choices = read_choices(table, scoring, hidden, always=end_id, **lists)
    first_seed = next_seed(seed) if sample else None
    top_k = top_k and min(int(top_k), table.vocab_size)

    def advance(time: Any, beam: Beam, bad: Any, hidden: Any, state: Any) -> tuple[Any, ...]:
        banned = beam.repeats(ngram, time) if ngram else None
        if banned is not None and end_id is not None:
            banned = tf.where(banned == end_id, EMPTY, banned)
        if sample:
            seed = other_seed(first_seed, tf.cast(time, tf.int64) * _SEEDS_PER_STEP)
            found = _search.drawn(choices, hidden, banned, top_k, seed)
        else:
            found = _search.best(choices, hidden, banned, width, with_total=True)
        broken = refuse(
            ~tf.math.is_finite(found.log_total) & ~beam.done,
            "The `hidden` that `step` returns, `embeddings` and `bias` must give finite logits. "
            "Received: a NaN or an infinity for row {row}, step {step}.",
            row=rows,
            step=time,
        )
        log_probs = tf.cast(found.logits - found.log_total[:, None], tf.float64)
        ids = tf.where(broken[:, None], EMPTY, found.ids)
        beam, parents = beam.extend(ids, log_probs, time, end_id, length_penalty)
        bad = tf.ensure_shape(bad | tf.reduce_any(tf.reshape(broken, [-1, width]), 1), bad.shape)
        state = take_rows(state, parents, batch_size * width) if width > 1 else state
        return beam, bad, state

    def goes_on(time: tf.Tensor, beam: Beam, *_: Any) -> tf.Tensor:
        return (time < max_length) & ~tf.reduce_all(beam.done)

    def body(time: tf.Tensor, beam: Beam, bad: tf.Tensor, tensors: Any) -> tuple[Any, ...]:
        outputs = _call(step, beam.last, carrier.restore(tensors), batch_size, width)
        beam, bad, state = advance(time, beam, bad, *outputs)
        return time + 1, beam, bad, carrier.flatten(state)

    carrier = Carrier(before, state)
    beam, bad, state = advance(tf.constant(0), beam, bad | bad_length | choices.bad, hidden, state)
    start = tf.constant(1), beam, bad, carrier.flatten(state)
    shapes = (*tf.nest.map_structure(lambda x: x.shape, start[:3]), carrier.shapes)
    _, beam, bad, _ = tf.while_loop(goes_on, body, start, shapes, parallel_iterations=1)

    log_probs = tf.stop_gradient(beam.log_probs)  # A tape must not reach the loop.
    is_empty = (log_probs == -math.inf) | tf.gather(bad, rows)
    scores = tf.cast(penalised(log_probs, beam.lengths, length_penalty), choices.dtype)
    shape = [batch_size, width]
    ids, lengths, scores = (
        tf.reshape(tf.where(is_empty[:, None], EMPTY, beam.history[:, 1:]), [*shape, max_length]),
        tf.reshape(tf.where(is_empty, 0, beam.lengths), shape),
        poison(tf.reshape(scores, shape), bad[:, None]),
    )
    return Decoded(ids[:, 0], lengths[:, 0], scores[:, 0], ids, lengths, scores)


def _call(step: Any, ids: tf.Tensor, state: Any, batch_size: Any, width: int) -> tuple[Any, Any]:
    """The `[B, W, H]` states of one step, and the new state."""
    if not callable(step):
        raise TypeError(f"`step` must be a function of (ids, state). Received: {step!r}.")
    result = step(ids, state)
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = (
            f"{len(result)} items" if isinstance(result, tuple | list) else type(result).__name__
        )
        raise TypeError(f"`step` must return (hidden, state). Received: {found}.")
    with reworded(_WORDING):
        hidden = read_hidden(as_tensor("hidden", result[0]))[0]
    rule, size = "The `hidden` that `step` returns must be [N, H]", batch_size * width
    if hidden.shape.rank == 3:
        if hidden.shape[1] != 1:
            raise ValueError(f"{rule}, for the last step alone. Received: shape {hidden.shape}.")
        hidden = hidden[:, 0]
    message = rule + ", with a row for each of its {size} ids. Received: {actual} rows."
    if width > 1:
        message += " Give what is not in `state` the beam's rows with tf.repeat(x, beam_width, 0)."
    with tf.control_dependencies([require_size(size_of(hidden, 0), [size], message, size=size)]):
        return tf.reshape(hidden, [batch_size, width, size_of(hidden, 1)]), read_state(result[1])


def _check_search(beam_width: Any, length_penalty: Any, sample: Any, top_k: Any) -> None:
    _require_int("beam_width", beam_width, 1, _MAX_WIDTH)
    require_number("length_penalty", length_penalty, "from -10 to 10", lambda x: abs(x) <= 10)
    require_bool("sample", sample)
    if sample and beam_width > 1:
        raise ValueError(
            f"With sample=True, `beam_width` must be 1. Received: {beam_width}. For several "
            "samples, repeat the rows."
        )
    if top_k is not None:
        _require_int("top_k", top_k, 1, tf.int32.max)
        if not sample:
            raise ValueError(f"`top_k` needs sample=True. Received: top_k={top_k} without it.")


def _read_ngram(no_repeat: Any, no_repeat_ngram: Any) -> int:
    """The length of the shortest run that must not repeat, or 0."""
    require_bool("no_repeat", no_repeat)
    if no_repeat_ngram is not None:
        _require_int("no_repeat_ngram", no_repeat_ngram, 1, _MAX_NGRAM)
        if no_repeat:
            raise ValueError("Pass either `no_repeat` or `no_repeat_ngram`. Received: both.")
    return 1 if no_repeat else int(no_repeat_ngram or 0)


def _read_start(start_ids: Any) -> tuple[tf.Tensor, tf.Tensor]:
    given = as_tensor("start_ids", start_ids)
    if given.shape.rank != 1:
        raise ValueError(
            f"`start_ids` must be [B]. Received: shape {given.shape}. To continue a prompt, pass "
            "its last id, with the state from the ids before it."
        )
    ids, invalid = as_whole_numbers("start_ids", given, tf.constant(tf.int32.max))
    message = "`start_ids` must be whole numbers, 0 or more. Received: {id} at row {row}."
    return ids, refuse(invalid, message, id=given)


def _read_max_length(max_length: Any) -> tuple[Any, Any]:
    if max_length is None or is_number(max_length):
        _require_int("max_length", max_length, 1, _MAX_LENGTH)
        return int(max_length), False
    given = as_tensor("max_length", max_length)
    rule = f"`max_length` must be an int or a scalar integer tensor, from 1 to {_MAX_LENGTH}."
    if given.shape.rank or not given.dtype.is_integer:
        raise ValueError(f"{rule} Received: {given.dtype.name} of shape {given.shape}.")
    wide = tf.cast(given, tf.int64)
    bad = refuse((wide < 1) | (wide > _MAX_LENGTH), rule + " Received: {value}.", value=wide)
    return tf.cast(tf.clip_by_value(wide, 1, _MAX_LENGTH), tf.int32), bad


def _require_int(name: str, value: Any, least: int, most: int) -> None:
    if not is_integer(value) or not least <= value <= most:
        raise ValueError(f"`{name}` must be an int from {least} to {most}. Received: {value!r}.")
