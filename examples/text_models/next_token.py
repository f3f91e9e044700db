"""A GRU that predicts the next word or item."""

import keras
import tensorflow as tf

import sampled_seq_loss
from text_data.batching import Ids
from text_data.vocabulary import PAD
from text_models.embedding import tied_embedding


def make_model(
    vocab_size: int,
    hidden_size: int,
    num_sampled: int | None,
    sampler: sampled_seq_loss.Sampler | None,
) -> sampled_seq_loss.SequenceModel:
    """One GRU layer, with the output table tied to the input embedding."""
    ids, embed = keras.Input([None], dtype="int32"), tied_embedding(vocab_size, hidden_size)
    # Padding comes last, so it reaches no real step and needs no mask.
    states = keras.layers.GRU(hidden_size, return_sequences=True)(embed(ids) * hidden_size**0.5)
    hidden = keras.layers.LayerNormalization()(keras.layers.Dense(hidden_size)(states))
    head = sampled_seq_loss.SampledSoftmax(
        vocab_size, num_sampled, sampler=sampler, tie_to=embed, ignore_class=PAD
    )
    return sampled_seq_loss.SequenceModel(keras.Model(ids, hidden), head)


def generate(
    model: sampled_seq_loss.SequenceModel,
    prompts: Ids,
    max_length: int,
    *,
    exclude: list[int],
    end_id: int | None = None,
    sample: bool = False,
    no_repeat: bool = False,
) -> Ids:
    """The `[B, T]` ids that follow `[B, P]` prompts. The other arguments are `decode`'s."""
    head, embed = model.head, model.head.tie_to
    *_, recur, project, normalize = model.body.layers

    def step(ids: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        state, _ = recur.cell(embed(ids) * recur.units**0.5, [state])
        return normalize(project(state[:, None])), state

    *earlier, last = tf.unstack(prompts, axis=1)
    state = tf.zeros([len(last), recur.units])
    for ids in earlier:
        _, state = step(ids, state)
    return head.decode(
        step,
        last,
        state,
        max_length=max_length,
        exclude=exclude,
        end_id=end_id,
        sample=sample,
        no_repeat=no_repeat,
    ).ids.numpy()
