"""A Keras model as the teacher of a converted one."""

import keras

from sampled_seq_loss.base.types import Nested
from sampled_seq_loss.layers import tying
from sampled_seq_loss.models.conversion.probing import probe
from sampled_seq_loss.models.distilling import Source
from sampled_seq_loss.models.model import SequenceModel
from sampled_seq_loss.models.model_inputs import pad_ragged
from sampled_seq_loss.projection.teachers import Teacher


def as_teacher(model: keras.Model, student: SequenceModel, example: Nested) -> Source:
    """Validates the model against the student, and finds its states and output layer."""
    if not (isinstance(model, keras.Model) and model.built):
        found = (
            "one that is not built"
            if isinstance(model, keras.Model)
            else f"a {type(model).__name__}"
        )
        raise TypeError(f"`teacher` must be a built Keras model. Received: {found}.")
    vocab_size, trained = student.head.vocab_size, {id(x) for x in student.weights if x.trainable}
    if shared := [x.path for x in model.weights if id(x) in trained]:
        raise ValueError(
            "`teacher` must share no variable that the student trains. Received: one with "
            f"{shared[0]!r}. Copy it with keras.models.clone_model and `set_weights`."
        )
    if isinstance(model, SequenceModel):
        _check_size(model.head.vocab_size, vocab_size)
        return Source(
            model.body, lambda x: model.head.as_teacher(model(x, training=False, logits=False))
        )
    try:
        trunk, options = probe(model, None, example, None, replace_loss=True)
    except ValueError as error:
        raise ValueError(
            f"In `teacher`: {error} For `output` or `projection`, pass from_model(teacher, ...)."
        ) from None
    final = trunk.final
    _check_size(final.vocab_size, vocab_size)

    def run(inputs: Nested) -> Teacher:
        final.check()  # It may have been quantised since.
        table = tying.as_table(final.matrix) if final.is_transposed else final.matrix
        return Teacher(
            trunk(pad_ragged(inputs, trunk), training=False), table, trunk.bias, **options
        )

    return Source(trunk, run)


def _check_size(size: int, vocab_size: int) -> None:
    if size != vocab_size:
        raise ValueError(
            f"`teacher` must have the student's V={vocab_size} classes. Received: one of {size}."
        )
